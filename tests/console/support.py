import asyncio
import re
from contextlib import asynccontextmanager, nullcontext

import httpx2

from sagaflow_mcp.console import hosting
from sagaflow_mcp.console.local import LocalConsole
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.journal.location import driver_for


@asynccontextmanager
async def serving(app):
    """The port of a real server on loopback."""
    server = hosting.web_server(app)
    server.capture_signals = nullcontext
    server.config.timeout_graceful_shutdown = 1
    with hosting.listen("127.0.0.1", 0) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await task


@asynccontextmanager
async def local_console(journal, **config):
    """The sign-in link of a console that has no tools, as the command's has none."""
    engine = Engine(driver_for(journal), Config(**config))
    await engine.open()
    try:
        console = LocalConsole(engine)
        async with serving(console.app) as port:
            yield console.link(port)
    finally:
        await engine.close()


def http_client(**options):
    return httpx2.AsyncClient(trust_env=False, timeout=90, **options)


def field(page, name):
    return re.search(rf'name="{name}" value="([^"]*)"', page.text)[1]


def hidden_fields(page):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text))
