"""Finding the hooks of a recorded step, in this process or a later one."""

from collections.abc import Callable
from contextlib import suppress
from types import LazyImportType
from typing import Any

from sagaflow_mcp.engine.action import Action
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.values import canonical
lazy from sagaflow_mcp.engine import ad_hoc

_RUNS_REMEMBERED = 1000
NO_VALUE = sentinel("NO_VALUE")


def remember(engine: Engine, step: Step, action: Action, value: Any = NO_VALUE, rebuilt: Any = NO_VALUE) -> None:
    """Keep the hooks of a step that is not a registered tool, for the latest runs.

    `value` is its result. If other code has that too, `rebuilt` is a copy, by which a change is noticed.
    """
    if step.run_id not in engine.closures:
        engine.closures[step.run_id] = {}
        if len(engine.closures) > _RUNS_REMEMBERED + len(engine.driving):
            del engine.closures[next(run_id for run_id in engine.closures if run_id not in engine.driving)]
    engine.closures[step.run_id][step.id] = (action, value, rebuilt)


def live_result(engine: Engine, step: Step) -> Any:
    """The very object that a step returned, for its undo. NO_VALUE if it is gone, or was changed since."""
    action, live, rebuilt = engine.closures.get(step.run_id, {}).get(step.id, (None, NO_VALUE, NO_VALUE))
    if action is None or rebuilt is NO_VALUE:
        return live
    if type(live) is not type(rebuilt) and not isinstance(live, dict | list | tuple | set):
        return live  # no annotation says how to rebuild it
    with suppress(Exception):  # it may hold anything by now
        if canonical(action.results.dump(live, set())) == canonical(action.results.dump(rebuilt, set())):
            return live
    return NO_VALUE


def action_of(engine: Engine, step: Step) -> Action | None:
    if not engine.is_mine(step):
        return None
    origin = step.detail.get("origin")
    if origin is None:
        return engine.actions.get(step.tool) or _after_lazy_imports(engine, step.tool)
    if remembered := engine.closures.get(step.run_id, {}).get(step.id):
        return remembered[0]
    saga = engine.actions.get(origin.get("saga", ""))
    if saga is None or "hooks" not in origin:
        return None
    found = {name: _follow(saga.namespace, path) for name, path in origin["hooks"].items()}
    return ad_hoc.recovered(step.tool, found, origin["options"]) if all(found.values()) else None


def _after_lazy_imports(engine: Engine, tool: str) -> Action | None:
    """A tool is declared when its module is imported, which a saga's module may have put off. Each is tried once."""
    for saga in [one for one in list(engine.actions.values()) if one.kind == "saga" and not one.has_imported]:
        saga.has_imported = True
        for name in list(saga.namespace):
            global_in(saga.namespace, name)
    return engine.actions.get(tool)


def path_to(function: Callable[..., Any], namespace: dict[str, Any]) -> str | None:
    """How a module's globals lead to a function: `cancel`, or `hotels.cancel`. None for a closure."""
    name = getattr(function, "__name__", "<")
    if name.startswith("<"):
        return None
    if namespace.get(name) is function:
        return str(name)
    holder, module = getattr(function, "__self__", None), getattr(function, "__module__", None)
    for key, value in list(namespace.items()):  # another thread may be adding a global
        if value is function:
            return key
        holds = value is holder if holder is not None else type(value).__name__ == "module"
        if holds and (holder is not None or value.__name__ == module) and getattr(value, name, None) == function:
            return f"{key}.{name}"
    return None


def _follow(namespace: dict[str, Any], path: str) -> Any:
    first, _, attribute = path.partition(".")
    found = global_in(namespace, first)
    return getattr(found, attribute, None) if attribute else found


def global_in(namespace: dict[str, Any], name: str) -> Any:
    """A module's global, or None. A `lazy import` that this process has not used yet is only a placeholder."""
    found = namespace.get(name)
    try:
        return found.resolve() if type(found) is LazyImportType else found
    except Exception:  # importing runs the user's code
        return None
