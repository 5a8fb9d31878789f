"""Noticing a tool or a hook that calls an async function and drops the coroutine, which has then done nothing."""

import asyncio
import warnings
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache
from typing import Any

from sagaflow_mcp.engine import current

# Python calls this for each such coroutine. Its warning would not do: filters hide it, and it comes only once.
_HOOK = "_warn_unawaited_coroutine"


class _Strays:
    """Coroutines that were dropped outside any task, as one that a thread returned is."""

    count = 0
    latest = ""


@cache
def listen() -> None:
    """Once for each process. The program gets the same warning as before."""
    warn = getattr(warnings, _HOOK, None)

    def note(coroutine: Any) -> None:
        name = coroutine.__qualname__
        if isinstance(here := current.frame.get(), current.StepContext):
            here.dropped = name
        elif not _in_a_task():
            _Strays.count, _Strays.latest = _Strays.count + 1, name
        if warn is not None and coroutine.cr_origin is not None:
            warn(coroutine)
        else:  # Python's own would now name this line, not the program's
            warnings.warn(f"coroutine '{name}' was never awaited", RuntimeWarning, stacklevel=2, source=coroutine)

    setattr(warnings, _HOOK, note)


def _in_a_task() -> bool:
    with suppress(RuntimeError):
        return asyncio.current_task() is not None
    return False


async def with_strays(work: Awaitable[None]) -> None:
    """Count a stray against the step too: `await to_thread(an_async_function)` drops its coroutine a turn later."""
    before = _Strays.count
    await work
    await asyncio.sleep(0)
    if _Strays.count != before:
        current.current_step().dropped = _Strays.latest
