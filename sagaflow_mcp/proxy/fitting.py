"""Whether a rule fits the upstream's schemas: its tools, their arguments and their results."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from mcp.types import Tool

from sagaflow_mcp.proxy import expressions
from sagaflow_mcp.proxy.policy import LITERALS, Call, Files, Rule, nearest

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


def _parameters(tool: Tool) -> Collection[str] | None:
    """None if the schema does not list them plainly."""
    schema = tool.input_schema
    composed = not {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}.isdisjoint(schema)
    return None if composed or "properties" not in schema else schema["properties"].keys()


def misfits(tool: Tool, rule: Rule, kind: str, tools: Mapping[str, Tool], files: Files | None) -> Iterator[str]:
    """What is wrong with a rule. Each starts with the rule's key."""
    calls: list[tuple[str, Call]] = [
        (key, call) for key in ("undo", "state", "undo_needs") for call in getattr(rule, key)
    ]
    templates = [(key, getattr(rule, key)) for key in ("read_when", "approve", "happened", "resource", "key")]
    templates += [(key, [c.args, getattr(c, "select", None), getattr(c, "when", None)]) for key, c in calls]
    named = [("paths", name) for name in filter(None, [*rule.path_arguments, rule.content])]
    for key, template in templates:
        for root, *rest in sorted(expressions.references(template)):
            if root == "args" and rest:
                named.append((key, rest[0]))
            elif root in ("before", "now") and not rule.state:
                yield f"{key}: it reads `{root}`, but the rule has no `state`."
        yield from (f"{key}: {said}" for said in mistyped_comparisons(template, tool.input_schema))
    for key, call in calls:
        source = tool if key == "undo" else tools.get(call.tool)
        read = [call.args, getattr(call, "select", None), getattr(call, "when", None)]
        for said in unknown_paths(read, "result", source.output_schema if source else None):
            yield f"{key}: {said}"
    own = _parameters(tool)
    for key, name in named:
        if own is not None and name not in own:
            yield f"{key}: {tool.name} has no argument {name!r}. {nearest(name, own)}"
    if kind == "step" and not (rule.undo or rule.path_arguments):
        yield 'kind: a step needs `undo` or `paths`. If it cannot be taken back, write kind = "irreversible".'
    if kind == "step" and rule.path_arguments and (rule.undo or rule.state):
        yield "undo: files named by `paths` are restored by the proxy, so the rule takes no `undo` or `state`."
    if rule.path_arguments and files is None:
        yield "paths: say which folders the upstream serves, in a [files] table."
    elif rule.path_arguments and files is not None:
        calls += [("paths", files.folders_from)] if files.folders_from else []
        calls += [("paths", Call(tool=files.probe.tool, args={files.probe.argument: 0}))] if files.probe else []
    for key, call in calls:
        yield from (f"{key}: {problem}" for problem in _call_misfits(call, tools))
        hints = tools[call.tool].annotations if call.tool in tools else None
        if key != "undo" and (call.tool == tool.name or (hints is not None and hints.read_only_hint is False)):
            yield f"{key}: {call.tool} writes, so it cannot be used to look."


def _call_misfits(call: Call, tools: Mapping[str, Tool]) -> Iterator[str]:
    if call.tool not in tools:
        yield f"there is no tool {call.tool!r}. {nearest(call.tool, tools)}"
        return
    taken = _parameters(tools[call.tool])
    for name in call.args:
        if taken is not None and name not in taken:
            yield f"{call.tool} has no argument {name!r}. {nearest(name, taken)}"
    for name in tools[call.tool].input_schema.get("required", ()):
        if name not in call.args:
            yield f"{call.tool} needs the argument {name!r}."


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
