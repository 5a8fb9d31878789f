"""Listening on a port and serving an ASGI app there."""

import ipaddress
import socket

import uvicorn
from starlette.types import ASGIApp

from sagaflow_mcp.console.draining import DrainingServer, Requests
from sagaflow_mcp.model.errors import UsageError

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_SHUTDOWN_SECONDS = 5


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {in_url(host)}:{port}: {error}. Choose another host or port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does this only for sockets that it made
    return listener


def web_server(app: ASGIApp, *, drain_seconds: float = _SHUTDOWN_SECONDS) -> uvicorn.Server:
    """It keeps no access log, because a sign-in link holds a token."""
    requests = Requests(app)
    config = uvicorn.Config(
        requests, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    return DrainingServer(config, requests, drain_seconds)
