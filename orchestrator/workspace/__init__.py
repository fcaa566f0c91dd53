"""A folder that an agent works in: its tools, and the boundary that they keep to."""
