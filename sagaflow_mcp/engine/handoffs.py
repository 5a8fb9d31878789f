"""Noticing a saga's body that hands a `def` tool to a thread, where it would run with no record and no approval."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from sagaflow_mcp.engine.captures import captured
from sagaflow_mcp.engine.code_uses import words_in
from sagaflow_mcp.engine.hooks import global_in
from sagaflow_mcp.model.errors import UsageError

# These do not pass on the context variable by which a tool knows that it is in a body.
_STARTERS = frozenset(
    {"run_in_executor", "submit", "Thread", "Timer", "start_new_thread"}
    | {"map", "map_async", "imap", "imap_unordered", "starmap", "starmap_async", "apply", "apply_async"}
)
_IN_THIS_THREAD = ("map(", "starmap(", "itertools.starmap(")


def refuse(body: Callable[..., Any]) -> None:
    """Call it once the names in the body are bound. It sees only what the body itself says."""
    body = inspect.unwrap(body)
    if not inspect.isfunction(body) or _STARTERS.isdisjoint(words_in(body.__code__)):
        return
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(body)))
    except OSError, SyntaxError:  # it was typed at a prompt
        return
    known = {name: global_in(body.__globals__, name) for name in words_in(body.__code__)}
    known |= {name: one.value for name, one in captured(body, frozenset()).items()}
    names = (one for one in ast.walk(tree) if isinstance(one, ast.Name))
    shadowed = {one.id for one in names if isinstance(one.ctx, ast.Store)}
    tools = {
        name: name
        for name, value in known.items()
        if inspect.isfunction(value) and getattr(value, "is_def_write", False) and name not in shadowed
    }
    for variable, source in _bindings(tree.body[0]):  # as in `job = partial(send, "all")`
        if tool := next(filter(None, map(tools.get, _not_yet_called(source))), None):
            tools[variable] = tool
    for starter, variable in _handed_over(tree.body[0]):
        if name := tools.get(variable, ""):
            raise UsageError(
                f"The saga {body.__name__} gives {name} to {starter}(), where it would run with no record, undo or "
                f"approval. Write `await {name}(...)`: a `def` tool then runs in a thread."
            )


def _bindings(body: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each name that the body binds, with what it is made from."""
    for node in ast.walk(body):
        if isinstance(node, ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.For | ast.comprehension):
            target, source = (node.targets[0], node.value) if isinstance(node, ast.Assign) else (node.target, node.iter)
            yield from ((name, source) for name in _not_yet_called(target))


def _handed_over(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each call that starts a thread, with each name in its arguments. An inner function may be a step's own."""
    for child in ast.iter_child_nodes(node):
        called = getattr(child.func, "attr", getattr(child.func, "id", "")) if isinstance(child, ast.Call) else ""
        # What is awaited is an async helper, unless it is the loop's own way to a thread.
        is_async = isinstance(node, ast.Await) and called != "run_in_executor"
        if called in _STARTERS and not is_async and not ast.unparse(child).startswith(_IN_THIS_THREAD):
            yield from ((called, name) for name in _not_yet_called(child))
        elif not isinstance(child, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _handed_over(child)


def _not_yet_called(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name | ast.Lambda | ast.FunctionDef):
        yield from (one.id for one in ast.walk(node) if isinstance(one, ast.Name))
    elif not isinstance(node, ast.Await | ast.Attribute):
        for child in [*node.args, *node.keywords] if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
            yield from _not_yet_called(child)
