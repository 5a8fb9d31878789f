"""Noticing a dict, list or object that a `step()` gives to both its functions, and that is then changed in place."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.captured_values import SIMPLE, given_to, variables_of_the_body
from sagaflow_mcp.engine.code_words import words_in
from sagaflow_mcp.engine.declaring import Function
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import Refused

Path = tuple[Any, ...]  # a variable's name, then keys and attributes
Contents = dict[Path, Any]
_VALUES_MAX = 64  # of each variable
_FIXED = (*SIMPLE, FunctionType, BuiltinFunctionType, ModuleType, type)
_KEYS, _GONE = object(), object()


class _Series:
    """Steps made by one piece of code from the very same objects, so that only a change in place sets them apart."""

    def __init__(self, given: list[Any]) -> None:
        self.given = given  # kept, so that their ids stay theirs
        self.left: Contents | None = None
        self.varied: set[Path] = set()

    def begin(self, found: Contents) -> None:
        self.varied.update(path for path, was in (self.left or {}).items() if found.get(path, _GONE) != was)


class CapturedContents:
    """For one saga's body."""

    def __init__(self) -> None:
        self._series: dict[tuple[Any, ...], _Series] = {}

    def watch(self, action: Action, run: Function, undo: Function | None) -> None:
        """Make the undo refuse if it would act on other contents than `run` did."""
        if undo is None or action.undo is None or inspect.ismethod(undo):  # a service's attributes are its own affair
            return
        own = variables_of_the_body()
        for_run, for_undo = [value for _, value in given_to(run, own)], dict(given_to(undo, own))
        both = ((name, one) for name, one in for_undo.items() if id(one) in map(id, for_run))
        if shared := {name: one for name, one in both if _can_change(one) and not masking.is_credential_name(name)}:
            given = [getattr(undo, "__code__", getattr(undo, "func", None)), *for_run, *for_undo.values()]
            series = self._series.setdefault(tuple(map(id, given)), _Series(given))
            watch = _Watch(shared, _words_of(run) & _words_of(undo), series)
            action.run, action.undo = watch.around_run(action.run), watch.around_undo(action.undo)


class _Watch:
    def __init__(self, shared: dict[str, Any], named: set[Any], series: _Series) -> None:
        self._shared, self._named, self._series = shared, named, series
        self._inputs = self._look()  # all that a replayed step has to go by
        series.begin(self._inputs)
        series.left = self._inputs

    def _look(self) -> Contents:
        return dict(pair for name, value in self._shared.items() for pair in _leaves((name,), value, _VALUES_MAX))

    def around_run(self, run: Callable[[Arguments], Awaitable[Any]]) -> Callable[[Arguments], Awaitable[Any]]:
        async def noting(arguments: Arguments) -> Any:
            found = self._look()
            try:
                return await run(arguments)
            finally:  # what a step changes is its effect, not its input
                left = self._series.left = self._look()
                self._inputs = {path: was for path, was in found.items() if left.get(path, _GONE) == was}

        return noting

    def around_undo(self, undo: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
        async def checked(result: Any) -> Any:
            contents = self._look()
            for path, was in self._inputs.items():
                now = contents.get(path, _GONE)
                if now != was and self._matters(path, now) and not (isinstance(result, SIMPLE) and now == result):
                    raise Refused(
                        f"its undo reads {path[0]}, whose contents have changed since the step ran. "
                        "Give each step its own copy, or let the undo take the step's result"
                    )
            return await undo(result)

        return checked

    def _matters(self, path: Path, now: Any) -> bool:
        """A record may well get a new status while the step stands, so not every change counts."""
        is_emptied = path[1:] == (_KEYS,) and now == (0, frozenset())
        return is_emptied or path in self._series.varied or self._named.issuperset(path[1:])


def _can_change(value: Any) -> bool:
    return not (value is None or isinstance(value, _FIXED))


def _words_of(function: Function) -> set[Any]:
    """The keys and attributes that a function's own text names."""
    return set(words_in(function.__code__)) if inspect.isfunction(function) else set()


def _leaves(path: Path, value: Any, room: int) -> Iterator[tuple[Path, Any]]:
    """A container's items share its `room`, so that a step costs the same however large the value is."""
    if not _can_change(value):
        yield path, value
    elif room > 1 and isinstance(value, list | tuple | set | frozenset | deque):
        items = list(value) if len(value) < room else []  # sorting changes which items of a longer one come first
        yield path, (len(value), frozenset(frozenset(_leaves((), item, room // (len(items) + 1))) for item in items))
    elif room > 1:
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        items = list(islice(parts.items(), room))
        yield (*path, _KEYS), (len(parts), frozenset(key for key, _ in items))
        for key, item in items:
            if not masking.is_credential_name(str(key)):  # it may be rotated
                yield from _leaves((*path, key), item, room // (len(items) + 1))
