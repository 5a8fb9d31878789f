"""Stopping a `step()`'s undo that would read other contents from the body's dicts, lists and objects than it should.

A record may well get a new status while a step stands, so only three kinds of change count: a record that a loop
refills, a batch that loses items, and what a step filled in that a replay has not.
"""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, KeysView
from itertools import islice
from typing import Any

from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.captured_values import SIMPLE, attributes_of, given_to, variables_of_the_body
from sagaflow_mcp.engine.code_uses import Path, Uses, uses_in
from sagaflow_mcp.engine.declaring import Function, undo_takes_result
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import Refused

_ITEMS_MAX = 100
_BATCHES = (list, set, deque, KeysView)
_RECORDS = (dict, frozendict)
_OWN_COPY = "Give each step its own copy"


class CapturedContents:
    """For one saga's body."""

    def __init__(self) -> None:
        self._latest: dict[object, _Watch] = {}  # by the undo's code

    def watch(self, action: Action, run: Function, undo: Function | None) -> None:
        if undo is None or action.undo is None or inspect.ismethod(undo):  # a service's attributes are its own affair
            return
        watch = _Watch(run, undo)
        if watch.paths:
            code = getattr(undo, "__code__", None) or id(getattr(undo, "func", undo))
            if earlier := self._latest.get(code):
                earlier.meet_next_turn(watch)
            self._latest[code] = watch
            action.run, action.undo = watch.around_run(action.run), watch.around_undo(action.undo)


class _Watch:
    """One step. `paths` are what its undo reads of the body's variables, and does not itself change."""

    def __init__(self, run: Function, undo: Function) -> None:
        self._undo, self._own, self._has_run = undo, variables_of_the_body(), False
        self._given = dict(given_to(undo, self._own))
        self._by_run, by_undo = _uses(run, self._own), _uses(undo, self._own)
        self.paths = [path for path in by_undo.reads if path[0] in self._given and not by_undo.changes(path)]
        self._shared = {path for path in self.paths if self._by_run.sees(path) and not self._by_run.changes(path)}
        self._found = self._look(self.paths)
        self._must_stay: dict[Path, Any] = {}

    def _look(self, paths: Iterable[Path]) -> dict[Path, Any]:
        return {path: _mark(_at(self._given, path)) for path in paths}

    def meet_next_turn(self, later: _Watch) -> None:
        """Two undos with the very same variables and no result make one call twice, whatever their steps did."""
        same = {name for name, value in self._given.items() if later._given.get(name) is value}
        varied = [path for path in self.paths if path[0] in same and self._found[path] != later._found.get(path)]
        if not varied:
            return
        are_alike = len(same) == len(self._given) and not undo_takes_result(self._undo)
        for path in varied:
            was, now = self._found[path], later._found.get(path)
            if path not in self._shared:
                if are_alike and len(path) > 1:  # it was filled in after this step, as with its result
                    self._must_stay[path] = now
            elif are_alike or (isinstance(was, SIMPLE) and not masking.is_credential_name(str(path[-1]))):
                self._must_stay[path] = was

    def around_run(self, run: Callable[[Arguments], Awaitable[Any]]) -> Callable[[Arguments], Awaitable[Any]]:
        async def noting(arguments: Arguments) -> Any:
            self._has_run, before = True, self._look(self._shared)
            try:
                return await run(arguments)
            finally:  # what a step changes is its effect, not its input
                after = self._look(before)
                self._shared = {path for path in before if after[path] == before[path]}

        return noting

    def around_undo(self, undo: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
        async def checked(result: Any) -> Any:
            given = dict(given_to(self._undo, self._own))
            for path in self.paths:
                if mistake := self._mistake(path, _at(given, path)):
                    raise Refused(f"its undo reads {path[0]}, {mistake}, or let the undo take the step's result")
            return await undo(result)

        return checked

    def _mistake(self, path: Path, value: Any) -> str | None:
        if not self._has_run and self._by_run.changes(path) and _is_blank(value):
            return "which the step filled in, and a replayed step does not run again. Return that value from the step"
        if path in self._must_stay and _mark(value) != self._must_stay[path]:
            return f"which its saga has since refilled for another step. {_OWN_COPY}"
        if path in self._shared and _has_lost_contents(self._found[path], value):
            return f"which has lost contents since the step ran. {_OWN_COPY}"
        return None


class _Batch:
    """Which items a collection began with, whatever has become of their fields."""

    def __init__(self, items: Any) -> None:
        self._size, self._items = len(items), list(islice(items, _ITEMS_MAX))  # kept, so that their ids stay theirs
        self._names = set(map(_name_of, self._items))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Batch) and (self._size, self._names) == (other._size, other._names)

    def has_lost(self, items: Any) -> bool:
        return len(items) < self._size or not self._names.issubset(map(_name_of, list(items)))


def _has_lost_contents(mark: Any, value: Any) -> bool:
    if value is None or isinstance(value, _RECORDS):  # a record can do without some of its fields
        return bool(mark) and not value
    return isinstance(mark, _Batch) and isinstance(value, _BATCHES) and mark.has_lost(value)


def _name_of(item: Any) -> object:
    return item if isinstance(item, SIMPLE) else (id(item),)


def _uses(function: Function, own: set[str]) -> Uses:
    if inspect.isfunction(function):
        return uses_in(function.__code__)
    return Uses(frozenset((name,) for name, _ in given_to(function, own)), frozenset())  # as a partial does


def _at(given: dict[str, Any], path: Path) -> Any:
    """None if there is nothing there. No property runs, nor any `__getattr__`."""
    value = given.get(path[0])
    for key in path[1:]:
        if not isinstance(value, _RECORDS):
            value = attributes_of(value).get(key)
        else:
            value = value.get(key, value.keys() if key in ("items", "keys", "values") else None)
    return value


def _mark(value: Any) -> Any:
    """What a value is compared by: itself, its items, or its simple fields."""
    if value is None or isinstance(value, SIMPLE):
        return value
    if isinstance(value, _BATCHES):
        return _Batch(value)
    fields = value if isinstance(value, _RECORDS) else attributes_of(value)
    simple = {key: one for key, one in list(islice(fields.items(), _ITEMS_MAX)) if isinstance(one, SIMPLE)}
    return {key: one for key, one in simple.items() if not masking.is_credential_name(str(key))}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, (*SIMPLE, *_BATCHES, *_RECORDS, tuple)) and not value)
