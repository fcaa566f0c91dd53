"""Pure functions from messages and settings to the bytes of a request, one module for each protocol."""
