"""Dispatch actors: one for each request, from its first byte to its ending."""
