"""The proxy that gets killed, put together as `sagaflow-mcp wrap` does it."""

import asyncio
import sys
from pathlib import Path

from sagaflow_mcp.proxy import serving
from sagaflow_mcp.proxy.server import Proxy
from sagaflow_mcp.proxy.setup import prepare
from tests.crash.desk import Points
from tests.crash.ledger import Ledger

HERE = Path(__file__).parent


def serve(folder):
    setup = prepare([sys.executable, "-S", str(HERE / "upstream.py"), str(folder)], policy=HERE / "policy.toml")
    proxy = Proxy(setup, journal=folder / "journal.db")
    proxy.engine.config.observers = [Points(Ledger(folder))]
    serving.BACKGROUND_DELAY_SECONDS = 0
    asyncio.run(serving.over_stdio(proxy))
