"""What running code can ask about its surroundings: who is calling, and which step it is in."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

lazy import anyio.to_thread

from sagaflow_mcp.model.errors import UsageError


class Scope(NamedTuple):
    tenant: str | None = None
    actor: str | None = None
    bindings: Mapping[str, Any] = frozendict()

    def within(self, tenant: str | None, actor: str | None, bindings: Mapping[str, Any]) -> Scope:
        for what, name in (("tenant", tenant), ("actor", actor)):
            if name is not None and not (isinstance(name, str) and name.isprintable() and 0 < len(name) < 256):
                raise UsageError(f"The {what} must be 1 to 255 printable characters, not {name!r:.80}.")
        return Scope(tenant or self.tenant, actor or self.actor, {**self.bindings, **bindings})


class Bindings(dict[str, Any]):
    """A scope's bindings over the lifespan's value. Both can be reached by key or by attribute."""

    def __init__(self, lifespan: Any, bindings: Mapping[str, Any]) -> None:
        super().__init__({**lifespan, **bindings} if isinstance(lifespan, Mapping) else bindings)
        self._lifespan = lifespan

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else getattr(self.__dict__.get("_lifespan"), name)


@dataclass(slots=True)
class StepContext:
    """What `current_step()` returns. The ids are empty in a hook that runs before the step is recorded."""

    args: Mapping[str, Any]
    tenant: str
    actor: str
    context: Any
    id: str = ""
    run_id: str = ""
    idempotency_key: str = ""
    before: Any = None
    cause: str | None = None
    attempt: int = 1
    approved: bool = False
    in_thread: bool = field(default=False, repr=False)
    dropped: str | None = field(default=None, repr=False)  # an async function that it called and never awaited


scope: ContextVar[Scope] = ContextVar("sagaflow_scope", default=Scope())  # noqa: B039 (it is frozen)
# A StepContext inside a tool or a hook, a saga's `Place` inside its body, else None.
frame: ContextVar[object] = ContextVar("sagaflow_frame", default=None)


def current_step() -> StepContext:
    """The step that the calling tool or hook belongs to."""
    here = frame.get()
    if not isinstance(here, StepContext):
        raise UsageError(
            "current_step() works only in a tool or a hook that is running as a step. A decorated function "
            "called directly is the plain function: use `await flow.call(name, args)` for the guarded call."
        )
    return here


def as_async(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """The function itself if it is `async def`; else one that runs it in a thread."""
    return function if inspect.iscoroutinefunction(function) else partial(_in_thread, function)


async def _in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    here = frame.get()
    step = here if isinstance(here, StepContext) else None

    def run() -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            if step:
                step.in_thread = False

    if step:
        step.in_thread = True
    result = await anyio.to_thread.run_sync(run)
    return await result if inspect.isawaitable(result) else result
