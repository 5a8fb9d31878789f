"""The configuration files of MCP clients: where they are, and changing them without harm."""
