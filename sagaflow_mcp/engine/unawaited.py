"""Noticing an undo that calls an async function and drops the coroutine, which has then undone nothing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from sagaflow_mcp.model.errors import UsageError

# Python calls this for each such coroutine. Its warning would not do: filters hide it, and it comes only once.
_HOOK = "_warn_unawaited_coroutine"
_warn = getattr(warnings, _HOOK, None)
_dropped: ContextVar[list[str] | None] = ContextVar("sagaflow_dropped", default=None)
_watching: set[int] = set()


def _note(coroutine: Any) -> None:
    if (dropped := _dropped.get()) is not None:
        dropped.append(coroutine.__qualname__)
    elif _warn is not None:
        _warn(coroutine)


@contextmanager
def refused() -> Iterator[None]:
    """Raises if the code inside returns having dropped a coroutine that never started."""
    dropped: list[str] = []
    token = _dropped.set(dropped)
    _watching.add(id(dropped))
    setattr(warnings, _HOOK, _note)
    try:
        yield
    finally:
        _dropped.reset(token)
        _watching.discard(id(dropped))
        if not _watching:
            setattr(warnings, _HOOK, _warn)
    if dropped:
        raise UsageError(f"the undo called {dropped[0]}() and never awaited it")
