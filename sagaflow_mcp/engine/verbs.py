"""What a saga's body calls: `step`, `sleep`, `wait_for_event`, and decorated functions."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Unpack

from sagaflow_mcp.engine import ad_hoc, calls, captured_values, current, declaring
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.body import Place
from sagaflow_mcp.engine.declaring import Function, StepOptions
from sagaflow_mcp.engine.jsonable import signature_of
from sagaflow_mcp.model.errors import UsageError

ByName = Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]


def _place(verb: str) -> Place:
    here = current.frame.get()
    if not isinstance(here, Place):
        raise UsageError(f"{verb}() works only in the body of a @flow.saga function, and not inside a step.")
    return here


@dataclass(frozen=True)
class RunContext:
    id: str
    tenant: str
    actor: str
    context: Any


def current_run() -> RunContext:
    """The run that the calling saga body belongs to."""
    body = _place("current_run").body
    return RunContext(body.run.id, body.run.tenant, body.run.actor, body.engine.context())


def step(
    name: str,
    run: Function,
    undo: Function | None = None,
    *,
    read: bool = False,
    returns: Any = None,
    **options: Unpack[StepOptions],
) -> Coroutine[Any, Any, Any]:
    """Record and run `run()`. With no `undo` it stands if the saga unwinds, unless it is a `read`."""
    body, prefix = _place("step")
    if not callable(run):
        getattr(run, "close", lambda: None)()
        raise UsageError(f"step({name!r}) takes a function to call, such as `lambda: book(city)`, not its result.")
    if inspect.isgeneratorfunction(run) or inspect.isasyncgenfunction(run):
        raise UsageError(f"step({name!r}) was given a generator, so calling it would do nothing.")
    event_types = body.engine.config.event_types
    action = ad_hoc.declare(
        body.hide(declaring.check_name(name, "step")),
        run,
        undo,
        options,
        read=read,
        returns=returns,
        event_types=event_types,
    )
    body.captured_contents.watch(action, run, undo)
    body.captures.check(action, run, undo)
    if body.durable:
        action.captured = captured_values.marks(body.engine.vault, run, undo)
    take = functools.partial(body.step, action, Arguments({}, {}), prefix)
    return body.expect(name, body.captures.follow, action, take)


def _seconds(span: float | timedelta) -> float:
    seconds = span.total_seconds() if isinstance(span, timedelta) else span
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e11:
        raise UsageError(f"A wait is a timedelta or a number of seconds of 0 or more, not {span!r:.80}.")
    return seconds


def sleep(name: str, seconds: float | timedelta) -> Coroutine[Any, Any, None]:
    """Wait in a durable saga, holding no task and no memory."""
    body, prefix = _place("sleep")
    label, span = prefix + body.hide(declaring.check_name(name, "sleep")), _seconds(seconds)
    return body.expect(name, body.wait, label, span, None)


def wait_for_event(name: str, *, timeout: float | timedelta | None = None) -> Coroutine[Any, Any, Any]:
    """The payload of `flow.signal(run_id, name, payload)`. Raises TimeoutError if none comes in time."""
    body, prefix = _place("wait_for_event")
    label = prefix + body.hide(declaring.check_name(name, "event"))
    return body.expect(name, body.wait, label, None if timeout is None else _seconds(timeout), name)


def by_name(function: Function, names: Mapping[str, str]) -> ByName:
    """Turns a Python call's arguments into a tool call's. `names` maps parameters to argument names."""
    signature = signature_of(function)
    order = [name for name, one in signature.parameters.items() if one.kind is not one.KEYWORD_ONLY]
    known = set(signature.parameters)
    named_alike = all(names.get(name) == name for name in known)

    def convert(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(order, args), **kwargs)  # noqa: B905 (a keyword makes zip slow)
        if len(given) != len(args) + len(kwargs) or not known.issuperset(kwargs):
            signature.bind(*args, **kwargs)  # raises Python's own TypeError
        elif named_alike:
            return given
        return {names[name]: value for name, value in given.items() if name in names}

    return convert


class _Noticed(functools.partial[Any]):
    """An async function whose calls in a saga's body must be awaited. As a partial, it still inspects as async."""

    as_step: Callable[..., Awaitable[Any]]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(here := current.frame.get(), Place):
            return here.body.expect(self.func.__name__, self.as_step, here, args, kwargs)
        return self.func(*args, **kwargs)


def guard(function: Function, action: Action, convert: ByName) -> Function:
    """The function as it is called from Python: a step in a saga's body, and elsewhere itself."""

    def as_step(place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        body, prefix = place
        return body.step(action, calls.parse(body.engine, action, convert(args, kwargs)), prefix)

    def approval(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Coroutine[Any, Any, None] | None:
        here = current.frame.get()
        if action.approve is None or not isinstance(here, current.StepContext) or here.approved:
            return None
        return _refuse_if_held(action, action.parse(convert(args, kwargs)))

    if inspect.iscoroutinefunction(function):

        @functools.wraps(function)
        async def guarded_async(*args: Any, **kwargs: Any) -> Any:
            if isinstance(here := current.frame.get(), Place):
                return await as_step(here, args, kwargs)
            if check := approval(args, kwargs):
                await check
            return await function(*args, **kwargs)

        noticed = _Noticed(guarded_async)
        functools.update_wrapper(noticed, guarded_async)
        noticed.as_step = as_step
        return noticed

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if isinstance(here := current.frame.get(), Place):
            return here.body.expect(action.name, as_step, here, args, kwargs)
        if check := approval(args, kwargs):
            _finish_now(action, check)
        return function(*args, **kwargs)

    return guarded


async def _refuse_if_held(action: Action, arguments: Arguments) -> None:
    if action.approve is not None and await action.approve(arguments):
        raise _needs_approval(action)


def _needs_approval(action: Action) -> UsageError:
    return UsageError(
        f"{action.name} needs a person's approval, so it cannot be called from inside another step. Call it from "
        "a saga's body, or give the enclosing tool approve=True."
    )


def _finish_now(action: Action, check: Coroutine[Any, Any, None]) -> None:
    """A `def` tool cannot wait for an `approve` hook that suspends, so that counts as needing approval."""
    try:
        check.send(None)
    except StopIteration:
        return
    check.close()
    raise _needs_approval(action)
