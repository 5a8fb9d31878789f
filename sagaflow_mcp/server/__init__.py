"""The MCP side: tools as clients see them."""
