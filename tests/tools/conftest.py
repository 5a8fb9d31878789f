import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from sagaflow_mcp import SagaFlow
from tests.tools.kit import Desk, Provider, add_tools


@pytest.fixture
def provider():
    return Provider()


@pytest.fixture
async def connect(provider):
    """Connects a client to a flow. Close desks latest first; whatever is left is closed after the test."""
    async with AsyncExitStack() as everything:

        async def connect(flow, **options):
            stack = await everything.enter_async_context(AsyncExitStack())
            return Desk(flow, await stack.enter_async_context(Client(flow.server, **options)), stack.aclose)

        yield connect
        for gate in provider.gates:
            gate.opened.set()


@pytest.fixture
def open_desk(connect, provider, journal, clock):
    async def open_desk(name="desk", *, charge=None, address=None, email=None, client=None, **options):
        flow = SagaFlow(name, **{"journal": journal, "clock": clock, **options})
        add_tools(flow, provider, charge, address, email)
        return await connect(flow, **client or {})

    return open_desk


@pytest.fixture
async def desk(open_desk):
    return await open_desk()


class Served:
    """How to start served_desk.py, and what it has done."""

    def __init__(self, journal, folder):
        self.journal, self._ledger = journal, folder / "ledger"
        self._ledger.touch()
        self.command = [sys.executable, str(Path(__file__).with_name("served_desk.py")), journal, str(self._ledger)]

    @property
    def ledger(self):
        return self._ledger.read_text().splitlines()

    def crash(self, moment):
        self._ledger.with_name(moment).touch()

    def client(self, **options):
        return Client(StdioServerParameters(command=self.command[0], args=self.command[1:]), **options)


@pytest.fixture
def served(journal, tmp_path):
    return Served(journal, tmp_path)
