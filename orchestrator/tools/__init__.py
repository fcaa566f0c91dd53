"""What a tool is, and how a typed function becomes one."""
