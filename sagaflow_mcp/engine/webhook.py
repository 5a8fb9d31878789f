"""A sink that posts each event as a signed message in the Standard Webhooks format."""

import base64
import hmac
import logging
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import httpx2

from sagaflow_mcp.engine.outbox import SinkFailed
from sagaflow_mcp.model.errors import UsageError
from sagaflow_mcp.model.records import Event
from sagaflow_mcp.model.values import encode, timestamp

_SECRET_BYTES_MIN = 24
# The HTTP client logs each URL, and a webhook's URL often holds a token.
_posting = ContextVar("sagaflow_posting", default=False)
logging.getLogger("httpx2").addFilter(lambda record: not _posting.get())


class Webhook:
    """`secret` is `whsec_` and base64. Give several while a receiver changes from one to the next."""

    def __init__(self, url: str, secret: str | Sequence[str], *, timeout: float = 15.0) -> None:
        try:
            self._url = httpx2.URL(url)
        except httpx2.InvalidURL, TypeError:
            self._url = httpx2.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise UsageError("A Webhook needs a whole URL that starts with https:// or http://.")
        self._keys = [_key(one) for one in ([secret] if isinstance(secret, str) or not secret else secret)]
        self._timeout = timeout
        self._tls = httpx2.create_ssl_context()
        # By tenant: what a batch that failed half way got through, so that its next try goes on from there.
        self._accepted: dict[str, set[str]] = {}

    def __repr__(self) -> str:
        return f"Webhook({self._url.host})"

    async def __call__(self, events: Sequence[Event]) -> None:
        token = _posting.set(True)
        try:
            async with httpx2.AsyncClient(verify=self._tls, timeout=self._timeout) as client:
                for event in events:
                    accepted = self._accepted.setdefault(event.tenant, set())
                    if event.id not in accepted:
                        await self._post(client, event)
                        accepted.add(event.id)
        except httpx2.HTTPError as error:
            raise SinkFailed(f"{self._url.host} could not be reached ({type(error).__name__})") from None
        finally:
            _posting.reset(token)
        for event in events:
            self._accepted.pop(event.tenant, None)

    async def _post(self, client: httpx2.AsyncClient, event: Event) -> None:
        about = {name: getattr(event, name) for name in ("id", "server", "run_id", "tenant", "actor")}
        body = encode({"type": event.type, "timestamp": timestamp(event.at), "data": event.data, **about})
        message_id, now = event.id.replace(".", "_"), str(int(time.time()))  # a full stop separates signed parts
        signed = f"{message_id}.{now}.{body}".encode()
        signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in self._keys)
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
        }
        response = await client.post(self._url, content=body, headers=headers)
        if not response.is_success:
            raise SinkFailed(f"{self._url.host} answered {response.status_code}")


def _key(secret: Any) -> bytes:
    try:
        key = base64.b64decode(secret.strip().removeprefix("whsec_"), validate=True)
    except ValueError, AttributeError, TypeError:
        key = b""
    if len(key) < _SECRET_BYTES_MIN:
        raise UsageError(
            f"A Webhook's secret is whsec_ and the base64 of at least {_SECRET_BYTES_MIN} random bytes. Make one "
            'with: "whsec_" + base64.b64encode(os.urandom(32)).decode()'
        )
    return key
