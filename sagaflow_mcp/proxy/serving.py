"""Serving a proxy until its client leaves or it is stopped."""

import asyncio
import os
from typing import Any

from mcp.server.stdio import stdio_server

from sagaflow_mcp.journal.location import STARTED_FOR_WORK
from sagaflow_mcp.proxy.server import Proxy
from sagaflow_mcp.server import desktop
from sagaflow_mcp.server.guarded import BACKGROUND_DELAY_SECONDS


async def over_stdio(proxy: Proxy) -> None:
    proxy.remember_launch()
    desktop.notify_of_proposals(proxy.engine)
    async with proxy:
        delay = 0 if os.environ.get(STARTED_FOR_WORK) else BACKGROUND_DELAY_SECONDS
        timer = asyncio.get_running_loop().call_later(delay, proxy.worker.start)
        try:
            async with stdio_server() as (incoming, outgoing):
                await proxy.server.run(incoming, outgoing, proxy.server.create_initialization_options())
        finally:
            timer.cancel()


async def over_http(proxy: Proxy, **options: Any) -> None:
    from sagaflow_mcp.server import http  # a stdio server starts sooner without it

    proxy.remember_launch()
    async with proxy:
        await proxy.worker.begin()
        await http.serve_async(proxy.server, proxy.engine, **options)
