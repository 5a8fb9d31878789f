"""Wrapping MCP servers that we did not write."""
