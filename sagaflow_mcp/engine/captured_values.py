"""The values that a durable body gives a `step()` through its closures. They stand for a tool's arguments."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from pydantic import BaseModel

from sagaflow_mcp.engine.captures import Function, assigned_by, captured
from sagaflow_mcp.engine.jsonable import to_json
from sagaflow_mcp.engine.vault import Vault
from sagaflow_mcp.model.masking import is_credential_name
from sagaflow_mcp.model.values import canonical, excess

_BYTES_MAX = 4096


def marks(vault: Vault, run: Function, undo: Function | None) -> dict[str, str]:
    """A hash of each plain value, by its variable. Clients and credentials may well differ after a restart."""
    found, own = {}, _variables_of_the_body() - assigned_by(run) - assigned_by(undo)
    for name, value in chain(_given_to(undo, own), _given_to(run, own)):
        secrets: set[str] = set()
        with suppress(Exception):  # it is not JSON
            if not is_credential_name(name) and _is_small_data(value):
                text = canonical(to_json(value, secrets))
                if not secrets:
                    found[name] = vault.hash(text)[:12]
    return found


def _variables_of_the_body() -> set[str]:
    """Those of the functions that led to this `step()`, as against what lies around the saga."""
    names: set[str] = set()
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    while frame is not None and not str(frame.f_globals.get("__package__")).startswith(("sagaflow_mcp.", "asyncio")):
        names.update(frame.f_code.co_cellvars)
        frame = frame.f_back
    return names


def _given_to(function: Function | None, own: set[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(function, partial):
        yield from ((f"argument {at}", value) for at, value in enumerate(function.args, 1))
        yield from function.keywords.items()
    elif inspect.isfunction(function) and "<" in function.__qualname__:
        code = function.__code__
        yield from zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        yield from ((name, one.value) for name, one in captured(function, frozenset()).items() if name in own)


def _is_small_data(value: Any) -> bool:
    if isinstance(value, BaseModel):
        value = vars(value)
    elif (options := getattr(value, "__dataclass_params__", None)) and not options.frozen:
        return False  # it may be a client, with a state of its own
    return excess(value, max_bytes=_BYTES_MAX, max_depth=8) is None
