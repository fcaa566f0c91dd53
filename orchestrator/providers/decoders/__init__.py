"""From the bytes of a response to an ending, with no I/O, one module for each protocol."""
