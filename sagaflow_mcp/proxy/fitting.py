"""Whether a policy's expressions fit what a tool's schemas say of its arguments and its result."""

from collections.abc import Iterator, Sequence
from typing import Any

from sagaflow_mcp.proxy import expressions
from sagaflow_mcp.proxy.policy import LITERALS, nearest

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def _shapes(schema: Any, whole: dict[str, Any], depth: int = 8) -> list[dict[str, Any]]:
    """What a value may be, null aside. An empty schema stands for whatever cannot be told."""
    if not isinstance(schema, dict) or not depth or "allOf" in schema:
        return [{}]
    if "$ref" in schema:
        section, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
        return _shapes(whole.get(section, {}).get(name), whole, depth - 1)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        if "properties" in schema:
            return [{}]
        return [shape for option in options for shape in _shapes(option, whole, depth - 1)]
    return [] if schema.get("type") == "null" else [schema]


def _at(whole: dict[str, Any], names: Sequence[str]) -> list[dict[str, Any]]:
    shapes = _shapes(whole, whole)
    for name in names:
        shapes = [inner for shape in shapes for inner in _shapes(shape.get("properties", {}).get(name), whole)]
    return shapes


def _is_closed(shape: dict[str, Any]) -> bool:
    if shape.get("type") in ("string", "number", "integer", "boolean", "array"):
        return True
    return bool(shape.get("properties")) and not (shape.get("additionalProperties") or "patternProperties" in shape)


def unknown_paths(template: Any, root: str, schema: dict[str, Any] | None) -> Iterator[str]:
    """The paths under `root` that its schema rules out."""
    for first, *names in sorted(expressions.references(template)):
        for depth, name in enumerate(names if first == root and schema else ()):
            shapes = _at(schema or {}, names[:depth])
            known = {key for shape in shapes for key in shape.get("properties", ())}
            if shapes and name not in known and all(map(_is_closed, shapes)):
                yield f"there is no {'.'.join([root, *names[: depth + 1]])}. {nearest(name, known)}"
                break


def mistyped_comparisons(template: Any, schema: dict[str, Any]) -> Iterator[str]:
    """An argument compared with a fixed value of another type, which would fail or never match."""
    for (root, *names), value in expressions.comparisons(template):
        types = [shape.get("type", "") for shape in _at(schema, names)]
        if root == "args" and types and all(types) and (given := _TYPES.get(type(value))):
            listed = {one for some in types for one in (some if isinstance(some, list) else [some])}
            if given not in {"number" if one == "integer" else one for one in listed}:
                kinds = " or ".join(sorted(listed))
                yield f"args.{'.'.join(names)} is of type {kinds}, but is compared with a {given}. {LITERALS}"
