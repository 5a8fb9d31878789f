"""The JMESPath expressions in a policy, and the few functions that it adds to the language."""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

import jmespath
from jmespath import functions
from jmespath.parser import ParsedResult
from jmespath.visitor import TreeInterpreter

from sagaflow_mcp.model.errors import CannotUndo
from sagaflow_mcp.model.values import canonical

Scope = Mapping[str, Any]
# In these nodes only the first child sees the scope; the others see what it selects.
_CHAINS = {"subexpression", "index_expression", "projection", "value_projection", "filter_projection", "pipe"}
_OVER_LISTS = {"projection", "filter_projection", "flatten"}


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
        wanted = set(map(canonical, values))
        return [item for item in items if any(canonical(item.get(field)) in wanted for field in fields)]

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


class _Watching(TreeInterpreter):
    """Notes each step of a path that finds nothing in any of the values that it is tried on."""

    def __init__(self, arguments: Any, optional: Collection[str]) -> None:
        super().__init__(_OPTIONS)
        self._arguments, self._optional = arguments, optional
        self._found: set[int] = set()
        self._missed: dict[int, str] = {}

    def lack(self) -> str | None:
        return next((said for node, said in self._missed.items() if node not in self._found), None)

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        kind, children, (value,) = node["type"], node["children"], args
        if kind == "or_expression" or (kind == "function_expression" and node["value"] == "not_null"):
            # All but the last choice are said to be optional.
            self._found.update(id(inner) for child in children[:-1] for inner in _nodes(child))
        elif kind == "field" and value is not None:
            self._look_up(node, value)
        elif kind in ("index", "slice", "value_projection", *_OVER_LISTS):
            holder = value if kind in ("index", "slice") else self.visit(children[0], value)
            wanted, word = (dict, "an object") if kind == "value_projection" else (list, "a list")
            if isinstance(holder, wanted):
                self._found.add(id(node))
            elif holder is not None:
                self._missed[id(node)] = f"it takes for {word} what is not one"
        return super().visit(node, value)

    def _look_up(self, node: Any, value: Any) -> None:
        name, keys = node["value"], value if isinstance(value, dict) else {}
        if name in keys or (value is self._arguments and name in self._optional):
            self._found.add(id(node))
        elif id(node) not in self._missed:
            close = difflib.get_close_matches(name, keys, 1)
            self._missed[id(node)] = f"there is no key {name!r}" + (f" (there is {close[0]!r})" if close else "")


def evaluate_strictly(template: Any, scope: Scope, optional: Collection[str] = ()) -> Any:
    """Raises CannotUndo for a path that is not in the data, which JMESPath would read as null.

    `optional` names the arguments that a call may leave out.
    """
    for text in texts_in(template):
        watcher = _Watching(scope.get("args"), optional)
        try:
            watcher.visit(compiled(text).parsed, scope)
        finally:  # the null may have upset a function, and the path is the better thing to report
            if lack := watcher.lack():
                raise CannotUndo(f"the policy reads {' '.join(text.split())}, but {lack}")
    return evaluate(template, scope)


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
    if names := _path(node)[0]:
        yield names
    elif kind not in ("expref", "slice"):
        for child in children[:1] if kind in _CHAINS else children:
            yield from _references(child)


def _path(node: Any) -> tuple[tuple[str, ...], bool]:
    """The plain names that it starts with, and whether they are all of it."""
    kind, names = node["type"], tuple[str, ...]()
    if kind == "field":
        return (node["value"],), True
    if kind != "subexpression":
        return _path(node["children"][0])[0] if kind in _CHAINS | _OVER_LISTS else (), False
    for more, whole in map(_path, node["children"]):
        names += more
        if not whole:
            return names, False
    return names, True


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    for child in node["children"]:
        if isinstance(child, dict):
            yield from _nodes(child)


def functions_called(expression: str) -> Iterator[str]:
    return (node["value"] for node in _nodes(compiled(expression).parsed) if node["type"] == "function_expression")


def comparisons(template: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each plain path that is compared with a fixed value, and that value."""
    for text in texts_in(template):
        for pair in (node["children"] for node in _nodes(compiled(text).parsed) if node["type"] == "comparator"):
            for one, other in (pair, pair[::-1]):
                names, whole = _path(one)
                if whole and other["type"] == "literal":
                    yield names, other["value"]
