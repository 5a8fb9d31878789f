from contextlib import AsyncExitStack

import pytest

from tests.console.shop import Shop
from tests.console.support import serving


@pytest.fixture
def shop(tmp_path, journal):
    return Shop(tmp_path, journal)


@pytest.fixture
async def serve(shop):
    """Serves the shop with the given options, and gives its address."""
    async with AsyncExitStack() as stack:

        async def serve(**options):
            return f"http://127.0.0.1:{await stack.enter_async_context(serving(shop.flow.http_app(**options)))}"

        yield serve
