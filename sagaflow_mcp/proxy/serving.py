"""Serving a proxy until its client leaves or it is stopped."""

import asyncio
import json
import os
from contextlib import suppress
from typing import Any

from mcp import types

from sagaflow_mcp.journal.location import STARTED_FOR_WORK
from sagaflow_mcp.proxy.server import Proxy
from sagaflow_mcp.proxy.upstream import ALL_CAPABILITIES
from sagaflow_mcp.server import desktop
from sagaflow_mcp.server.guarded import BACKGROUND_DELAY_SECONDS
from sagaflow_mcp.server.stdio import Stdio
lazy from sagaflow_mcp.server import http  # a stdio server starts sooner without it

_OPENING_SECONDS = 1.0
_DECLARED = types.CLIENT_CAPABILITIES_META_KEY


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
    for_work = bool(os.environ.get(STARTED_FOR_WORK))
    async with Stdio() as stdio:
        if not for_work:
            proxy.offers = _capabilities(await stdio.peek(_OPENING_SECONDS))
        async with proxy:
            delay = 0 if for_work else BACKGROUND_DELAY_SECONDS
            timer = asyncio.get_running_loop().call_later(delay, proxy.worker.start)
            try:
                await stdio.serve(proxy.server)
            finally:
                timer.cancel()


async def over_http(proxy: Proxy, **options: Any) -> None:
    proxy.remember_launch()
    async with proxy:
        await proxy.worker.begin()
        await http.serve_async(proxy.server, proxy.engine, **options)
