"""Importing a file without letting an ordinary MCP server in it start, and wait for a client for ever."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from mcp.server import MCPServer, stdio


class PlainServerStarted(BaseException):
    """Not an Exception, so that the file's own handlers let it through."""


@contextmanager
def refusing_to_serve() -> Iterator[None]:
    ways_in = [(MCPServer, name) for name in vars(MCPServer) if name == "run" or name.startswith("run_")]
    serve_stdio = stdio.stdio_server
    loading = True

    # The file and its imports may keep this name, so it has to work again afterwards.
    def stdio_server(*args: object, **kwargs: object) -> object:
        if loading:
            raise PlainServerStarted
        return serve_stdio(*args, **kwargs)  # type: ignore[arg-type]

    with ExitStack() as stack:
        stack.enter_context(patch.object(stdio, "stdio_server", stdio_server))
        for owner, name in ways_in:
            stack.enter_context(patch.object(owner, name, side_effect=PlainServerStarted))
        try:
            yield
        finally:
            loading = False
