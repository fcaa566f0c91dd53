"""The same agent in each library. `ready(url, turns)` yields a function that runs one and counts its text."""
