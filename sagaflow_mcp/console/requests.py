"""Reading what a browser or a script sent, and the HTTP status of each coded error."""

from typing import Any

from starlette.datastructures import QueryParams
from starlette.requests import Request

from sagaflow_mcp.engine import history
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.model.errors import Code, SagaFlowError
from sagaflow_mcp.model.identity import Identity
from sagaflow_mcp.model.search import Search

FILTERS = ("query", "status", "tool", "server", "actor", "since", "until")
PAGE_STEPS = 50
_STATUSES: dict[Code, int] = {"invalid_arguments": 400, "not_found": 404, "too_large": 413, "not_recorded": 503}


def status_of(error: SagaFlowError) -> int:
    return _STATUSES.get(error.code, 409)


async def body_of(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise SagaFlowError("too_large", f"the request is over the limit of {max_bytes:,} bytes.")
    return bytes(body)


def search_of(engine: Engine, who: Identity, params: QueryParams) -> Search:
    given: dict[str, Any] = {name: params.get(name, "").strip() or None for name in (*FILTERS, "cursor")}
    if not all(value.isprintable() for name, value in given.items() if value and name != "query"):
        raise SagaFlowError("invalid_arguments", "a filter must be printable text.")
    return history.search_for(engine, tenant=who.tenant, limit=PAGE_STEPS, **given)
