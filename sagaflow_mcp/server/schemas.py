"""Widening a write tool's schemas to admit the added arguments, receipts and proposals."""

import re
from typing import Any

RECEIPT_FIELD = "sagaflow"
ADDED_ARGUMENTS = {
    "saga_run_id": "Joins the saga opened by saga_begin.",
    "idempotency_key": "Optional. Keep it the same when retrying.",
    "saga_repeat_of": "Id of an identical earlier step, only to do it again on purpose.",
}
_RECEIPT_ALONE = {"required": [RECEIPT_FIELD], "maxProperties": 1}
_KEPT_AT_ROOT = ("$schema", "$id", "$defs", "definitions", "title", "description")
_PLAIN_OBJECT = {*_KEPT_AT_ROOT, "type", "properties", "required", "additionalProperties"}


def with_added_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    properties = dict(schema.get("properties", {}))
    for name, description in ADDED_ARGUMENTS.items():
        properties.setdefault(name, {"type": "string", "description": description})
    return {**schema, "properties": properties}


def with_receipt(schema: dict[str, Any]) -> dict[str, Any]:
    """A result is either the tool's own with a receipt, or a receipt alone, as for a proposal."""
    properties = schema.get("properties", {})
    if schema.get("type") == "object" and schema.keys() <= _PLAIN_OBJECT and RECEIPT_FIELD not in properties:
        widened = {**schema, "properties": {RECEIPT_FIELD: {"type": "object"}, **properties}}
        if required := widened.pop("required", None):
            widened["anyOf"] = [{"required": required}, _RECEIPT_ALONE]
        return widened
    root = {name: _moved(schema[name]) for name in _KEPT_AT_ROOT if name in schema}
    own = _moved({name: value for name, value in schema.items() if name not in root})
    kind = {"type": "object"} if schema.get("type") == "object" else {}
    return {**root, **kind, "anyOf": [own, {"type": "object", "required": [RECEIPT_FIELD]}]}


def _moved(node: Any) -> Any:
    """Point references at the place that the schema's body has moved to."""
    if isinstance(node, list):
        return [_moved(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {name: _moved(value) for name, value in node.items()}
    target = node.get("$ref")
    if isinstance(target, str) and re.match(r"#($|/(?!\$defs/|definitions/))", target):
        moved["$ref"] = f"#/anyOf/0{target[1:]}"
    return moved
