"""Decoders, which turn a response's bytes into an ending with no I/O. There is one module for each protocol."""
