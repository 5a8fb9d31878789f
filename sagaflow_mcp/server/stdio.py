"""Standard input and output for the SDK's transport, whose own streams wait for a thread three times in each call."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any, BinaryIO, Self, cast

import anyio
from mcp.server import Server
from mcp.server.stdio import _claim_fd, _open_stdin_diversion, _open_stdout_diversion, stdio_server

_LAST_LINES_SECONDS = 2.0
# What a message on its way through the SDK meets when the server is interrupted. It would hide the interrupt.
_CUT_SHORT = (anyio.BrokenResourceError, asyncio.InvalidStateError)


def run(server: Server[Any]) -> None:
    """Serve until the client leaves."""

    async def serve() -> None:
        async with Stdio() as stdio:
            await stdio.serve(server)

    anyio.run(serve)


class Stdio:
    """It takes both streams as the SDK does, so that a stray `print` or a child cannot touch the protocol."""

    async def __aenter__(self) -> Self:
        self._incoming: asyncio.Queue[bytes] = asyncio.Queue()
        self._outgoing: SimpleQueue[str] = SimpleQueue()
        self._peeked: list[bytes] = []
        with ExitStack() as self._claims:
            stdin = self._hold(*_claim_fd(0, sys.stdin, "rb", _open_stdin_diversion))
            stdout = self._hold(*_claim_fd(1, sys.stdout, "wb", _open_stdout_diversion))
            self._claims = self._claims.pop_all()
        threading.Thread(target=self._read, args=(stdin, asyncio.get_running_loop()), daemon=True).start()
        self._writer = threading.Thread(target=self._write, args=(stdout,), daemon=True)
        self._writer.start()
        return self

    def _hold(self, stream: BinaryIO, release: Callable[[], None] | None) -> BinaryIO:
        if release is not None:
            self._claims.callback(release)
        return stream

    async def __aexit__(self, kind: object, *_: object) -> None:
        """A client that has closed its end may still be reading, however slowly."""
        with self._claims:
            self._outgoing.put("")
            if kind is not None:
                return self._writer.join(_LAST_LINES_SECONDS)
            while self._writer.is_alive():  # polled, because Python waits at exit for a worker thread that joins
                await asyncio.sleep(0.005)

    def _read(self, stdin: BinaryIO, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(OSError):
                for line in stdin:
                    loop.call_soon_threadsafe(self._incoming.put_nowait, line)
            loop.call_soon_threadsafe(self._incoming.put_nowait, b"")

    def _write(self, stdout: BinaryIO) -> None:
        with suppress(OSError):
            while line := self._outgoing.get():
                stdout.write(line.encode())
                stdout.flush()

    async def peek(self, seconds: float) -> str:
        """The client's first message, before there is a server to give it to. Empty if none comes in time."""
        with anyio.move_on_after(seconds):
            self._peeked.append(await self._incoming.get())
        return b"".join(self._peeked).decode(errors="replace")

    async def serve(self, server: Server[Any]) -> None:
        try:
            async with stdio_server(cast(Any, self), cast(Any, self)) as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())
        except ExceptionGroup as errors:
            task, others = asyncio.current_task(), errors.split(_CUT_SHORT)[1]
            if task is not None and task.cancelling() and others is None:
                raise asyncio.CancelledError from None
            raise

    async def __aiter__(self) -> AsyncIterator[str]:
        while line := self._peeked.pop() if self._peeked else await self._incoming.get():
            yield line.decode(errors="replace")

    async def write(self, line: str) -> None:
        self._outgoing.put(line)

    async def flush(self) -> None:
        """Each line is flushed as it is written."""
