"""Serving a guarded server over HTTP: MCP, a health check, and for approvers the console and its JSON API."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from mcp.server import MCPServer, Server
from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend
from mcp.server.auth.provider import TokenVerifier
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from pydantic import AnyHttpUrl
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute, Route

from sagaflow_mcp.console import hosting, pages
from sagaflow_mcp.console.access import Access
from sagaflow_mcp.console.api import Api
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model.errors import SagaFlowError, UsageError
from sagaflow_mcp.model.identity import Identity
from sagaflow_mcp.server.auth import Auth
from sagaflow_mcp.server.callers import identity_of

AuthOption = Auth | str | os.PathLike[str] | None
_HEALTH_SECONDS = 5
_ANSWER_SECONDS = 1  # for a call that has waited as long as it may to say so


def serve(
    server: MCPServer[Any] | Server[Any], engine: Engine, *, host: str = "127.0.0.1", port: int = 8000, **options: Any
) -> None:
    """Serve until interrupted. `options` are those of `http_app`."""
    with suppress(KeyboardInterrupt):
        anyio.run(partial(serve_async, server, engine, host=host, port=port, **options))


async def serve_async(
    server: MCPServer[Any] | Server[Any], engine: Engine, *, host: str = "127.0.0.1", port: int = 8000, **options: Any
) -> None:
    app = http_app(server, engine, host=host, **options)
    web = hosting.web_server(app, drain_seconds=engine.limits.wait + _ANSWER_SECONDS)
    with hosting.listen(host, port) as listener:
        address = f"http://{hosting.in_url(host)}:{listener.getsockname()[1]}"
        print(f"Serving {engine.server} at {address}{options.get('streamable_http_path', '/mcp')}", file=sys.stderr)
        await web.serve([listener])
    if not web.started:
        raise SystemExit(f"{engine.server} could not start.")


def http_app(
    server: MCPServer[Any] | Server[Any],
    engine: Engine,
    *,
    host: str = "127.0.0.1",
    auth: AuthOption = None,
    console: bool = True,
    routes: Sequence[BaseRoute] = (),
    **options: Any,
) -> Starlette:
    """The ASGI app for a server that will listen on `host`. `options` are the SDK's, such as `stateless_http`."""
    auth = auth if auth is None or isinstance(auth, Auth) else Auth.load(auth)
    verifier: TokenVerifier | None = auth
    settings = _settings(auth, options.get("streamable_http_path", "/mcp")) if auth else None
    if isinstance(server, MCPServer) and server._token_verifier is not None:
        if auth is not None:
            raise UsageError("This MCPServer has a token verifier of its own. Use that or auth=, not both.")
        verifier, settings = server._token_verifier, server.settings.auth
        options["auth_server_provider"] = server._auth_server_provider
    if verifier is None and not hosting.is_loopback(host):
        raise UsageError(
            f"Serving on {host!r} without authentication would let anyone who can reach it call every tool. "
            "Give auth= (or --auth FILE), or serve on 127.0.0.1."
        )
    url = auth.url if auth else settings.resource_server_url if settings else None
    origin = "/".join(str(url).split("/")[:3]) if url else None
    hosts = _hosts(host, origin)
    options.setdefault("transport_security", _security(hosts, origin))
    options.setdefault("max_request_body_size", 2 * engine.limits.argument_bytes)
    low = server._lowlevel_server if isinstance(server, MCPServer) else server
    own = server._custom_starlette_routes if isinstance(server, MCPServer) else None
    app = low.streamable_http_app(
        host=host, auth=settings, token_verifier=verifier, custom_starlette_routes=own, **options
    )
    app.router.routes += [*routes, Route("/health", partial(_health, engine))]
    if console and verifier is not None and settings is not None:
        access = Access(identify=partial(_identify, engine, verifier, settings), hosts=hosts, origin=origin)
        app.router.routes += [pages.mount("/console", engine, access), Api(engine, access).mount("/api")]
    return app


def _settings(auth: Auth, path: str) -> AuthSettings:
    """Clients are pointed to the issuer only when there is one and this server knows its own address."""
    issuer = auth.jwt.issuer if auth.jwt and auth.jwt.issuer.startswith(("https://", "http://")) else None
    resource = AnyHttpUrl(str(auth.url).rstrip("/") + path) if issuer and auth.url else None
    # The audience is checked with the signature.
    return AuthSettings.model_validate(
        {"issuer_url": issuer or "http://localhost", "resource_server_url": resource, "validate_token_resource": False}
    )


def _hosts(host: str, origin: str | None) -> list[str] | None:
    """The names that this server answers to; None if it cannot know them."""
    if origin is None and not hosting.is_loopback(host):
        return None
    public = [AnyHttpUrl(origin).host or ""] if origin else []
    return [*hosting.LOOPBACK_NAMES, hosting.in_url(host), *public]


def _security(hosts: list[str] | None, origin: str | None) -> TransportSecuritySettings:
    return TransportSecuritySettings(
        validate_host=hosts is not None,
        allowed_hosts=[name + port for name in hosts or () for port in ("", ":*")],
        allowed_origins=[*(f"http://{name}:*" for name in hosting.LOOPBACK_NAMES), *filter(None, [origin])],
    )


async def _identify(engine: Engine, verifier: TokenVerifier, settings: AuthSettings, token: str) -> Identity | None:
    """The checks that the SDK makes of an MCP request's token: expiry, resource and scopes."""
    resource = settings.resource_server_url if settings.validate_token_resource else None
    request = Request({"type": "http", "headers": [(b"authorization", f"Bearer {token}".encode(errors="replace"))]})
    found = await BearerAuthBackend(verifier, resource_server_url=resource).authenticate(request)
    if found is None or not set(settings.required_scopes or ()) <= set(found[0].scopes):
        return None
    return identity_of(found[1].access_token, engine.config.tenant)


async def _health(engine: Engine, _: Request) -> JSONResponse:
    """Needs no token, so it says no more than whether the journal answers."""
    try:
        with anyio.fail_after(_HEALTH_SECONDS):
            await engine.ready()
            await engine.journal.read(queries.last_position())
    except SagaFlowError, TimeoutError:
        return JSONResponse({"status": "journal_unavailable"}, 503)
    return JSONResponse({"status": "ok"})
