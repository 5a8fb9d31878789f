"""The values that a durable body gives a `step()` through its closures. They stand for a tool's arguments."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import chain, islice
from pathlib import PurePath
from string.templatelib import Template
from typing import Any
from uuid import UUID

from sagaflow_mcp.engine.captures import assigned_by, captured
from sagaflow_mcp.engine.declaring import Function
from sagaflow_mcp.engine.vault import Vault
from sagaflow_mcp.model import masking

Named = Iterator[tuple[str, Any]]
_WORDS = (str, bytes, UUID, PurePath, Enum)
SIMPLE = (*_WORDS, int, float, Decimal, date)
_VALUES_MAX = 16  # of each variable
_DEPTH_MAX = 3
_CHARACTERS_MAX = 1000


def marks(vault: Vault, run: Function, undo: Function | None) -> dict[str, str]:
    """A hash of each simple value, under its variable's name and a hash of where it lies in that variable."""
    found, own = {}, variables_of_the_body() - assigned_by(run) - assigned_by(undo)
    for variable, whole in chain(given_to(undo, own), given_to(run, own)):
        for place, value in islice(_simple_values(variable, whole, own, _DEPTH_MAX), _VALUES_MAX):
            text = str(value)[:_CHARACTERS_MAX]
            if masking.mask_text(text) == text:  # a credential may be rotated while a run sleeps
                found[f"{variable}:{vault.hash(place)[:6]}"] = vault.hash(text)[:10]
    return found


def variables_of_the_body() -> set[str]:
    """Those of the functions that led to this `step()`, as against what lies around the saga."""
    names: set[str] = set()
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    while frame is not None and not str(frame.f_globals.get("__package__")).startswith(("sagaflow_mcp.", "asyncio")):
        names.update(frame.f_code.co_cellvars)
        frame = frame.f_back
    return names


def given_to(function: Function | None, own: set[str]) -> Named:
    if isinstance(function, partial):
        yield from ((f"argument {at}", value) for at, value in enumerate(function.args, 1))
        yield from function.keywords.items()
    elif inspect.ismethod(function):
        yield "self", function.__self__
    elif inspect.isfunction(function) and "<" in function.__qualname__:
        code, assigned = function.__code__, assigned_by(function)
        yield from zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        yield from ((name, one.value) for name, one in captured(function, assigned).items() if name in own)


def _simple_values(name: str, value: Any, own: set[str], depth: int) -> Named:
    if masking.is_credential_name(name):
        return
    if isinstance(value, SIMPLE):
        yield name, value
    elif depth:
        for part, item in islice(_parts(value, own), _VALUES_MAX):
            yield from ((f"{name}/{place}", one) for place, one in _simple_values(part, item, own, depth - 1))


def _parts(value: Any, own: set[str]) -> Named:
    """A step does not run again at a replay, so what it may have changed in passing must not count."""
    if isinstance(value, dict | frozendict):
        yield from ((str(key), item) for key, item in value.items())
    elif isinstance(value, tuple) or (isinstance(value, list) and len(value) == 1):  # a longer one may get sorted
        yield from ((str(at), item) for at, item in enumerate(value))
    elif isinstance(value, Template):
        yield from _parts(value.values, own)
    elif inspect.isroutine(value) or isinstance(value, partial):
        yield from given_to(value, own)
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        for name, item in attributes_of(value).items():  # its other numbers may be a client's counters
            if not name.startswith("_") and (isinstance(item, _WORDS) or name.endswith(("id", "number"))):
                yield name, item


def attributes_of(value: Any) -> dict[str, Any]:
    """Its stored attributes, read without its `__getattr__`, which may do anything."""
    found: dict[str, Any] = {}
    for name in ("__dict__", *getattr(type(value), "__slots__", ())):
        with suppress(AttributeError):
            one = object.__getattribute__(value, name)
            found.update(one if name == "__dict__" else {name: one})
    return found
