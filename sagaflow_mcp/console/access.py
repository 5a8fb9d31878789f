"""Who gets in: the Host and Origin checks, the token, and the secret that ties a form to its page."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from sagaflow_mcp.model.identity import Identity


@dataclass(frozen=True, kw_only=True)
class Access:
    identify: Callable[[str], Awaitable[Identity | None]]
    hosts: Sequence[str] | None  # the names that it answers to; None for any
    origin: str | None = None  # its public address, if a proxy stands in front
    from_link: Callable[[str], str] | None = None  # the token for a sign-in link's; None if links do not sign in

    def check_source(self, request: Request) -> None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        name, _, port = host.rpartition(":")
        if self.hosts is not None and (name if port.isdigit() else host) not in map(str.lower, self.hosts):
            raise HTTPException(421, "This server does not answer to that host name.")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", self.origin):
            raise HTTPException(403, "This request came from another site, so nothing was done.")

    async def approver(self, token: str | None) -> Identity:
        who = await self.identify(token) if token else None
        if who is None:
            raise HTTPException(401, "This needs a valid approver's token.", {"WWW-Authenticate": "Bearer"})
        if who.role != "approver":
            raise HTTPException(403, "This is an agent's token. Only an approver's token can look and decide here.")
        return who

    def is_https(self, request: Request) -> bool:
        return urlsplit(request.headers.get("origin", "")).scheme == "https" or request.url.scheme == "https"


def bearer(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


def form_secret(token: str) -> str:
    """Derived from the token, so that every replica agrees on it and no other site can know it."""
    return hmac.new(token.encode(errors="replace"), b"sagaflow console form", hashlib.sha256).hexdigest()


def same(one: str, other: str) -> bool:
    return hmac.compare_digest(one.encode(errors="replace"), other.encode(errors="replace"))
