"""Serving a proxy until its client leaves or it is stopped."""

import asyncio
import json
import os
import queue
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, cast

import anyio
from mcp import types
from mcp.server.stdio import stdio_server

from sagaflow_mcp.journal.location import STARTED_FOR_WORK
from sagaflow_mcp.proxy.server import Proxy
from sagaflow_mcp.proxy.upstream import ALL_CAPABILITIES
from sagaflow_mcp.server import desktop
from sagaflow_mcp.server.guarded import BACKGROUND_DELAY_SECONDS

_OPENING_SECONDS = 1.0
_LAST_LINES_SECONDS = 2.0
_DECLARED = types.CLIENT_CAPABILITIES_META_KEY


class _Stdin:
    """Standard input's lines, the first of which can be looked at before there is a server to give it to."""

    def __init__(self) -> None:
        self._lines: asyncio.Queue[str] = asyncio.Queue()
        self._first: list[str] = []
        threading.Thread(target=self._read, args=(asyncio.get_running_loop(),), daemon=True).start()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(OSError), open(os.dup(0), encoding="utf-8", errors="replace") as stdin:
                for line in stdin:
                    loop.call_soon_threadsafe(self._lines.put_nowait, line)
            loop.call_soon_threadsafe(self._lines.put_nowait, "")

    async def peek(self, seconds: float) -> str:
        with anyio.move_on_after(seconds):
            self._first.append(await self._lines.get())
        return "".join(self._first)

    async def __aiter__(self) -> AsyncIterator[str]:
        while line := self._first.pop() if self._first else await self._lines.get():
            yield line


class _Stdout:
    """Standard output, written by a thread that nobody waits for. The SDK's own waits twice for each message."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def _write(self) -> None:
        with suppress(OSError), open(os.dup(1), "wb") as stdout:
            while line := self._lines.get():
                stdout.write(line.encode())
                stdout.flush()

    async def write(self, line: str) -> None:
        self._lines.put(line)

    async def flush(self) -> None:
        """Each line is flushed as it is written."""

    def close(self) -> None:
        self._lines.put("")
        self._thread.join(_LAST_LINES_SECONDS)


def _capabilities(opening: str) -> frozenset[str]:
    """A legacy upstream is told only once what its client can do, so it starts after the client has said."""
    with suppress(ValueError, LookupError, TypeError):
        params = json.loads(opening)["params"]
        declared = params["capabilities"] if "capabilities" in params else params["_meta"][_DECLARED]
        return ALL_CAPABILITIES.intersection(declared)
    return ALL_CAPABILITIES


async def over_stdio(proxy: Proxy) -> None:
    proxy.remember_launch()
    desktop.notify_of_proposals(proxy.engine)
    stdin, stdout, for_work = _Stdin(), _Stdout(), bool(os.environ.get(STARTED_FOR_WORK))
    if not for_work:
        proxy.offers = _capabilities(await stdin.peek(_OPENING_SECONDS))
    async with proxy:
        timer = asyncio.get_running_loop().call_later(0 if for_work else BACKGROUND_DELAY_SECONDS, proxy.worker.start)
        try:
            async with stdio_server(cast(Any, stdin), cast(Any, stdout)) as (incoming, outgoing):
                await proxy.server.run(incoming, outgoing, proxy.server.create_initialization_options())
        finally:
            timer.cancel()
            stdout.close()


async def over_http(proxy: Proxy, **options: Any) -> None:
    from sagaflow_mcp.server import http  # a stdio server starts sooner without it

    proxy.remember_launch()
    async with proxy:
        await proxy.worker.begin()
        await http.serve_async(proxy.server, proxy.engine, **options)
