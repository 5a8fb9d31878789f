"""A real MCP client, for the parts of the package that do not speak MCP themselves."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from mcp import Client, MCPError, StdioServerParameters
from mcp.types import TextContent

from sagaflow_mcp.server.replies import RECEIPT_META


class NoAnswer(Exception):
    """The server went away, or answered with a protocol error."""


@dataclass(frozen=True)
class ToolReply:
    text: str
    data: dict[str, Any]
    receipt: dict[str, Any]


class Connection:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def call(self, tool: str, /, **arguments: Any) -> ToolReply:
        try:
            result = await self._client.call_tool(tool, arguments)
        except MCPError as error:
            raise NoAnswer(str(error)) from error
        text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
        return ToolReply(text, result.structured_content or {}, (result.meta or {}).get(RECEIPT_META, {}))


@asynccontextmanager
async def connect(command: Sequence[str]) -> AsyncIterator[Connection]:
    """Start a server with this process's environment, and talk to it over stdio."""
    server = StdioServerParameters(command=command[0], args=list(command[1:]), env=dict(os.environ))
    async with Client(server) as client:
        yield Connection(client)
