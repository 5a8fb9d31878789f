import pytest

from tests.console.shop import Shop
from tests.console.support import http_client, local_console


@pytest.fixture
async def shop(tmp_path, journal):
    shop = Shop(tmp_path, journal)
    async with shop.flow:
        yield shop


@pytest.fixture
async def link(journal):
    async with local_console(journal) as link:
        yield link


@pytest.fixture
async def web(link):
    """A client that has signed in."""
    async with http_client(base_url=link.partition("?")[0], follow_redirects=True) as web:
        await web.get(link)
        yield web
