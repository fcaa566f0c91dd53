"""Paths, globs, walking and reading, for workspaces, sources and MCP servers."""
