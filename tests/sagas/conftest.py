import pytest

from sagaflow_mcp import SagaFlow
from sagaflow_mcp.testing import MemorySink
from tests.sagas.kit import Shop


@pytest.fixture
def make_flow(journal, clock):
    """Every flow of these tests comes from here. A second call is the same server after a restart."""
    return lambda **options: SagaFlow("shop", **{"journal": journal, "clock": clock, **options})


@pytest.fixture
def sink():
    return MemorySink()


@pytest.fixture
async def flow(make_flow, sink):
    async with make_flow(sink=sink) as running:
        yield running


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def put(flow, shop):
    return shop.tool(flow)
