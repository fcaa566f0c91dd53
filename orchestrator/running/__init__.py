"""Sessions and their runs: the agent loop, model calls, tool calls, fan-outs and delegation."""
