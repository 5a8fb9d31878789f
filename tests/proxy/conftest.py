from contextlib import asynccontextmanager

import pytest
from mcp import Client
from mcp.client._memory import InMemoryTransport

from sagaflow_mcp.proxy.server import Proxy
from sagaflow_mcp.proxy.setup import prepare
from tests.proxy.support import Agent, Ledger


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.jsonl")


@pytest.fixture
def wrap(journal, tmp_path):
    """A client of a proxy in this process, in front of real upstream processes."""

    @asynccontextmanager
    async def wrapped(command=(), policy=None, *, url=None, headers=(), proxy_options=None, **client_options):
        path = None
        if policy is not None:
            path = tmp_path / "sagaflow.toml"
            path.write_text(policy, encoding="utf-8")
        setup = prepare(command, url=url, headers=headers, policy=path)
        async with (
            Proxy(setup, journal=journal, **(proxy_options or {})) as proxy,
            Client(InMemoryTransport(proxy.server), cache=None, **client_options) as client,
        ):
            yield Agent(client, proxy)

    return wrapped
