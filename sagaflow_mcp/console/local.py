"""The console of the person at this machine: every tenant, under a token that lives as long as the process."""

import secrets

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from sagaflow_mcp.console import hosting, pages
from sagaflow_mcp.console.access import Access, same
from sagaflow_mcp.engine.core import Engine, os_user
from sagaflow_mcp.engine.launching import Variables
from sagaflow_mcp.model.identity import Identity


class LocalConsole:
    def __init__(self, engine: Engine, spare: Variables = tuple) -> None:
        """`spare` is what a Launcher takes: values for the variables of a server that has to be started."""
        self._token = secrets.token_urlsafe(32)
        self._tickets: dict[str, str] = {}
        # Browsers send a cookie to every port of a host. Under a path that nobody can guess, it stays here.
        self.path = f"/{secrets.token_hex(8)}"
        access = Access(identify=self._identify, hosts=hosting.LOOPBACK_NAMES, from_link=self._redeem)
        elsewhere = PlainTextResponse("Open the link that sagaflow-mcp console gave you.", 401)
        self.app = Starlette(routes=[pages.mount(self.path, engine, access, spare), Route("/", elsewhere)])

    def link(self, port: int, *, once: bool = False) -> str:
        """A link that works only `once` is for a browser's command line, which other users can read."""
        token = self._token
        if once:
            self._tickets[token := secrets.token_urlsafe(32)] = self._token
        return f"http://127.0.0.1:{port}{self.path}/?token={token}"

    def _redeem(self, token: str) -> str:
        return self._tickets.pop(token, token)

    async def _identify(self, token: str) -> Identity | None:
        return Identity(None, os_user(), "approver") if same(token, self._token) else None
