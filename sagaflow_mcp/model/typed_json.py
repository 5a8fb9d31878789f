"""JSON that a person typed. What could be read in two ways, or could not be stored, is refused."""

import json
from typing import Any

from sagaflow_mcp.model.errors import SagaFlowError


def parse(text: str | bytes, what: str) -> Any:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise SagaFlowError("invalid_arguments", f"{what} must be JSON: {error}. Nothing was changed.") from None
    return value


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    if not isinstance(value := parse(text, what), dict):
        raise SagaFlowError("invalid_arguments", f"{what} must be a JSON object. Nothing was changed.")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a name is given twice")
    return fields
