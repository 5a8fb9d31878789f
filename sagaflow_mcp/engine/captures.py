"""Noticing a `step()` whose functions read a variable that the body then changes, as a loop does."""

import dis
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from types import CellType, CodeType
from typing import Any, NamedTuple

from sagaflow_mcp.engine.action import Action
from sagaflow_mcp.engine.declaring import Function
from sagaflow_mcp.model.errors import Refused, UsageError

_UNBOUND = sentinel("_UNBOUND")


class _Capture(NamedTuple):
    cell: CellType
    value: Any


class Captures:
    """For one saga's body: by their code, the variables that its steps' functions read, and those steps."""

    def __init__(self) -> None:
        self._readers: dict[tuple[str, CodeType], tuple[dict[str, _Capture], set[Action]]] = {}
        self._sets_of: dict[Action, dict[str, set[Action]]] = {}

    def check(self, action: Action, run: Function, undo: Function | None) -> None:
        """Raises if earlier steps would act on this one's values. They then do nothing more."""
        changed_on_purpose = assigned_by(run) | assigned_by(undo)
        read = {"run": captured(run, changed_on_purpose), "undo": captured(undo, changed_on_purpose)}
        mistake = None
        for role, function in (("run", run), ("undo", undo)):
            if function is None or not (now := read[role]):
                continue
            then, steps = self._readers.get((role, function.__code__), ({}, set()))
            # Each call of a helper function has variables of its own, and those do not count.
            if steps and (name := _rebound({one: was for one, was in then.items() if _same_cell(was, now.get(one))})):
                mistake = _mistake(role, name)
                for earlier in steps:
                    setattr(earlier, role, _refusing(mistake))
            self._readers[role, function.__code__] = now, steps
            self._sets_of.setdefault(action, {})[role] = steps
            steps.add(action)
        if mistake is not None:
            raise UsageError(f"{action.name} did not run: {mistake}.")
        if action.undo and (both := {name: one for name, one in read["undo"].items() if name in read["run"]}):
            action.undo = _unless_rebound(action.undo, both)

    async def follow(self, action: Action, take: Callable[[], Awaitable[Any]]) -> Any:
        """A step that has been taken will not run again, and one that failed will not be undone."""
        sets = self._sets_of.pop(action, {})
        try:
            return await take()
        except Exception:
            sets.get("undo", set()).discard(action)
            raise
        finally:
            sets.get("run", set()).discard(action)


def assigned_by(function: Function | None) -> frozenset[str]:
    return _nonlocals(function.__code__) if function and getattr(function, "__closure__", None) else frozenset()


@lru_cache(maxsize=1024)
def _nonlocals(code: CodeType) -> frozenset[str]:
    return frozenset(one.argval for one in dis.get_instructions(code) if one.opname == "STORE_DEREF")


def captured(function: Function | None, but: frozenset[str]) -> dict[str, _Capture]:
    if function is None or not (cells := getattr(function, "__closure__", None)):
        return {}
    named = zip(function.__code__.co_freevars, cells, strict=True)
    return {name: _Capture(cell, _contents(cell)) for name, cell in named if name not in but}


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _same_cell(one: _Capture, other: _Capture | None) -> bool:
    return other is not None and one.cell is other.cell


def _rebound(variables: dict[str, _Capture], *harmless: Any) -> str | None:
    """A variable that no longer holds what it did, nor anything `harmless`."""
    changed = (name for name, (cell, value) in variables.items() if not _is_among(_contents(cell), (value, *harmless)))
    return next(changed, None)


def _is_among(value: Any, others: tuple[Any, ...]) -> bool:
    with suppress(Exception):  # a user's type may refuse to be compared
        return any(value is other for other in others) or value in others
    return False


def _mistake(role: str, name: str) -> str:
    return (
        f"a step's {role} reads the variable {name}, which its saga has since changed. "
        f"Bind it, as in `lambda {name}={name}: ...`, or let the undo take the step's result"
    )


def _refusing(why: str) -> Callable[[Any], Awaitable[None]]:
    async def refuse(_: Any) -> None:
        raise Refused(why)

    return refuse


def _unless_rebound(undo: Callable[[Any], Awaitable[Any]], variables: dict[str, _Capture]) -> Function:
    def checked(result: Any) -> Awaitable[Any]:
        name = _rebound(variables, result)  # as in `order = await step(..., undo=lambda: cancel(order))`
        return (undo if name is None else _refusing(_mistake("undo", name)))(result)

    return checked
