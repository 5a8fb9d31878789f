from contextlib import asynccontextmanager

from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from sagaflow_mcp.server.auth import Auth, Token
from tests.console.support import http_client

ERAS = ["auto", "legacy"]


def token(tenant, role):
    return f"{tenant}-{role}-0123456789abcdef"


# Both tenants use the same names, so that only the tenant tells their callers apart.
AUTH = Auth(
    tokens=[
        Token(token=token(tenant, role), tenant=tenant, actor=actor, role=role)
        for tenant in ("north", "south")
        for actor, role in (("assistant", "agent"), ("reviewer", "approver"))
    ]
)


def caller(url, bearer=None, **options):
    return http_client(base_url=url, headers={"Authorization": f"Bearer {bearer}"} if bearer else {}, **options)


@asynccontextmanager
async def agent(url, bearer=None, **options):
    async with (
        caller(url, bearer) as web,
        Client(streamable_http_client(f"{url}/mcp", http_client=web), **options) as one,
    ):
        yield one


def receipt(result):
    return result.meta["sagaflow/receipt"]
