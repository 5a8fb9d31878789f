"""Results as clients get them. Clients differ in what they show a model, so a receipt stands in three places."""

import json
from typing import Any

from mcp.types import CallToolResult, TextContent

from sagaflow_mcp.engine.answers import CallResult
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.values import encode, storable
from sagaflow_mcp.server.schemas import RECEIPT_FIELD

RECEIPT_META = "sagaflow/receipt"
KEY_META = "sagaflow/idempotency-key"


def _text(text: str) -> TextContent:
    return TextContent(type="text", text=text)


def with_receipt(own: CallToolResult | None, answer: CallResult, *, has_schema: bool) -> CallToolResult:
    """The tool's own result, unchanged, and the receipt. `own` is None when there is no result to give."""
    receipt, message = answer.receipt, storable(answer.message)
    structured = own.structured_content if own else {} if has_schema else None
    if isinstance(structured, dict):
        structured = {**structured}
        structured.setdefault(RECEIPT_FIELD, {**receipt, "message": message} if message else receipt)
    last = _text(f"{message} sagaflow: {encode(receipt)}".lstrip())
    fields: dict[str, Any] = {} if structured is None else {"structured_content": structured}
    meta = {**((own.meta or {}) if own else {}), RECEIPT_META: receipt}
    return CallToolResult(content=[*(own.content if own else ()), last], _meta=meta, **fields)


def error(failure: SagaFlowError) -> CallToolResult:
    """Text only: some clients reject structure on an error, and others show nothing else."""
    return CallToolResult(content=[_text(storable(str(failure)))], is_error=True, _meta={RECEIPT_META: failure.receipt})


def _as_json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode(errors="replace").decode()


def sendable(result: CallToolResult) -> CallToolResult:
    """A lone surrogate, as in a file name that is not UTF-8, would stop the SDK's transport. It becomes `?`."""
    if not any(block.type == "text" and not _is_unicode(block.text) for block in result.content):
        return result
    return CallToolResult.model_validate_json(_as_json(result.model_dump(by_alias=True, exclude_unset=True)))


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def record(data: dict[str, Any]) -> CallToolResult:
    text = _as_json(data)
    return CallToolResult(content=[_text(text)], structured_content=json.loads(text))
