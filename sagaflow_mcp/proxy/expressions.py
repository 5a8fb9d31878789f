"""The JMESPath expressions in a policy, and the few functions that it adds to the language."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import jmespath
from jmespath import functions
from jmespath.parser import ParsedResult

from sagaflow_mcp.model.values import canonical

Scope = Mapping[str, Any]
# In these nodes only the first child sees the scope; the others see what it selects.
_CHAINS = {"subexpression", "index_expression", "projection", "value_projection", "filter_projection", "pipe"}


def unordered(value: Any) -> Any:
    """The value with every list sorted."""
    if isinstance(value, list):
        return sorted(map(unordered, value), key=canonical)
    return {key: unordered(item) for key, item in value.items()} if isinstance(value, dict) else value


def _among(items: list[Any], others: list[Any], *, wanted: bool) -> list[Any]:
    known = {canonical(unordered(other)) for other in others}
    return [item for item in items if (canonical(unordered(item)) in known) == wanted]


class _Functions(functions.Functions):
    @functions.signature({"types": ["array"]}, {"types": ["array"]})
    def _func_difference(self, items: list[Any], others: list[Any]) -> list[Any]:
        return _among(items, others, wanted=False)

    @functions.signature({"types": ["array"]}, {"types": ["array"]})
    def _func_intersection(self, items: list[Any], others: list[Any]) -> list[Any]:
        return _among(items, others, wanted=True)

    @functions.signature({"types": ["array"]}, {"types": ["array-string"]}, {"types": ["array"]})
    def _func_having(self, items: list[Any], fields: list[str], values: list[Any]) -> list[Any]:
        return [item for item in items if any(item.get(field) in values for field in fields)]

    @functions.signature({"types": ["string"]}, {"types": ["string"]})
    def _func_find_all(self, text: str, pattern: str) -> list[Any]:
        return re.findall(pattern, text, re.MULTILINE)

    @functions.signature({"types": ["string"]})
    def _func_from_json(self, text: str) -> Any:
        return json.loads(text)


_OPTIONS = jmespath.Options(custom_functions=_Functions())
FUNCTIONS = sorted(_Functions.FUNCTION_TABLE)


@cache
def compiled(expression: str) -> ParsedResult:
    return jmespath.compile(expression)


def evaluate(template: Any, scope: Scope) -> Any:
    """Text is an expression; tables and lists are filled in; anything else stands for itself."""
    if isinstance(template, str):
        return compiled(template).search(scope, _OPTIONS)
    if isinstance(template, dict):
        return {key: value for key, item in template.items() if (value := evaluate(item, scope)) is not None}
    return [evaluate(item, scope) for item in template] if isinstance(template, list) else template


def is_true(value: Any) -> bool:
    """As JMESPath has it: zero is true."""
    return not (value is None or value is False or value in ("", [], {}))


def texts_in(template: Any) -> Iterator[str]:
    if isinstance(template, str):
        yield template
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from texts_in(item)


def references(template: Any) -> set[tuple[str, ...]]:
    """What it reads of the scope: ("args", "path") for `args.path`, ("before",) for `before`."""
    return {found for text in texts_in(template) for found in _references(compiled(text).parsed)}


def _references(node: Any) -> Iterator[tuple[str, ...]]:
    kind, children = node["type"], node["children"]
    if kind == "field":
        yield (node["value"],)
    elif kind == "subexpression" and children[0]["type"] == children[1]["type"] == "field":
        yield (children[0]["value"], children[1]["value"])
    elif kind not in ("expref", "slice"):
        for child in children[:1] if kind in _CHAINS else children:
            yield from _references(child)


def functions_called(expression: str) -> Iterator[str]:
    nodes: list[Any] = [compiled(expression).parsed]
    for node in nodes:
        if node["type"] == "function_expression":
            yield node["value"]
        nodes += [child for child in node["children"] if isinstance(child, dict)]
