"""Reaching an upstream: a child process that cannot outlive us, or a URL."""

import os
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mcp import StdioServerParameters, stdio_client
lazy from mcp.client.streamable_http import streamable_http_client
lazy from mcp.shared._httpx_utils import create_mcp_http_client

from sagaflow_mcp.model import masking
from sagaflow_mcp.proxy.policy import UpstreamSpec

_TAIL_LINES = 15
_CREDENTIAL_CHARACTERS_MIN = 8
_LINE_BYTES_MAX = 2000


class Stderr:
    """Passes a child's stderr on to ours, and remembers how it ended."""

    def __init__(self, *, echo: bool) -> None:
        self._echo = echo
        self._lines: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._thread: threading.Thread | None = None

    def follow(self, descriptor: int) -> None:
        self._thread = threading.Thread(target=self._copy, args=(descriptor,), daemon=True)
        self._thread.start()

    def _copy(self, descriptor: int) -> None:
        with open(descriptor, "rb") as pipe:
            while line := pipe.readline(_LINE_BYTES_MAX):
                self._lines.append(line)
                if self._echo:
                    with suppress(OSError):
                        os.write(2, line)

    def tail(self) -> str:
        if self._thread is not None:
            self._thread.join(1)
        return b"".join(self._lines.copy()).decode(errors="replace").strip()


def environment_of(spec: UpstreamSpec) -> dict[str, str]:
    """Ours, without the journal's key and settings, and with the policy's `env` laid over it."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SAGAFLOW_")} | spec.env


def credentials_of(spec: UpstreamSpec) -> frozenset[str]:
    """What the upstream was given to prove who it is, and may echo in an error."""
    found = masking.find_secrets([environment_of(spec), spec.headers, spec.url or "", spec.command], ())
    return frozenset(one for one in found if len(one) >= _CREDENTIAL_CHARACTERS_MIN and not os.path.exists(one))


@asynccontextmanager
async def child(spec: UpstreamSpec, stderr: Stderr) -> AsyncIterator[Any]:
    command = spec.command
    if sys.platform != "win32":
        psutil = find_spec("psutil")
        assert psutil is not None and psutil.origin is not None
        keeper = [str(Path(__file__).with_name("keeper.py")), str(Path(psutil.origin).parents[1]), str(os.getpid())]
        command = [sys.executable, "-I", "-S", *keeper, *command]
    parameters = StdioServerParameters(command=command[0], args=command[1:], env=environment_of(spec), cwd=spec.cwd)
    read_end, write_end = os.pipe()
    stderr.follow(read_end)
    with open(write_end, "w") as errors:
        async with stdio_client(parameters, errors) as streams:
            errors.close()
            yield streams


@asynccontextmanager
async def remote(spec: UpstreamSpec) -> AsyncIterator[Any]:
    assert spec.url is not None
    async with (
        create_mcp_http_client(headers=spec.headers) as http,
        streamable_http_client(spec.url, http_client=http, max_sse_event_size=None) as streams,
    ):
        yield streams
