"""A saga as Python code calls it: awaited, attempted, or started and followed by a handle."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from sagaflow_mcp.engine import answers, calls, current, decisions, runs, telling
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.answers import CallResult
from sagaflow_mcp.engine.body import Place
from sagaflow_mcp.engine.claims import Options
from sagaflow_mcp.engine.core import Engine, not_found
from sagaflow_mcp.engine.verbs import ByName
from sagaflow_mcp.model.errors import JournalError, SagaFlowError, UsageError
from sagaflow_mcp.model.records import step_id

_STARTED_TOGETHER = 500


@dataclass(frozen=True)
class Attempted[T]:
    ok: bool
    value: T | None
    error: SagaFlowError | None
    run_id: str | None
    deduplicated: bool


@dataclass(frozen=True)
class Handle[T]:
    engine: Engine
    run_id: str
    deduplicated: bool = False
    asked_for: tuple[str, str] | None = None  # the tenant and saga that a run id from outside must belong to

    async def result(self, timeout: float | None = None) -> T:
        """The saga's value once it has completed. Raises SagaError if it did not, or TimeoutError."""
        try:
            return await self._result(timeout)
        except JournalError as fault:
            raise answers.out_of_sight(self.run_id, fault) from fault

    async def _result(self, timeout: float | None) -> T:
        engine = self.engine
        await engine.ready()
        if self.asked_for is not None:
            run = await engine.run(self.run_id)
            if (run.tenant, run.name) != self.asked_for or run.server != engine.server:
                raise not_found(self.run_id)
        run = await runs.finished(engine, self.run_id, seconds=float("inf") if timeout is None else timeout)
        if run.is_open:
            raise TimeoutError(f"run {run.id} is still running" + (f": {run.flag}" if run.flag else ""))
        if run.status != "completed":
            raise await telling.saga_error(engine, run.id)
        head = await engine.step(step_id(run.id, 0))
        return cast(T, (await telling.stored_result(engine, engine.actions[run.name], head))[0])


class Saga[**P, T]:
    """What `@flow.saga` returns. Its calls also take `idempotency_key=`."""

    def __init__(self, engine: Engine, action: Action, function: Callable[..., Any], convert: ByName) -> None:
        self._engine, self._action, self._convert = engine, action, convert
        functools.update_wrapper(self, function, updated=())

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Options]:
        key = None if self._action.own_key else kwargs.pop("idempotency_key", None)
        given = self._convert(args, kwargs)
        key, arguments = given.get("idempotency_key", key), calls.parse(self._engine, self._action, given)
        here = current.frame.get()
        parent_id = here.run_id or None if isinstance(here, current.StepContext) else None
        return arguments, Options(program_key=calls.option("idempotency_key", key), compare=False, parent_id=parent_id)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        if isinstance(here := current.frame.get(), Place):
            body, prefix = here
            return body.expect(
                self._action.name, lambda: body.nest(self._action, self._prepare(args, kwargs)[0], prefix)
            )
        return self._to_the_end(args, kwargs)

    async def _to_the_end(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        answer = await self._call(*self._prepare(args, kwargs))
        return cast(T, await self._handle(answer).result() if self._action.durable else answer.value)

    async def _call(self, arguments: Arguments, options: Options) -> CallResult:
        engine, gave_up = self._engine, False
        started: list[str] = []

        def on_start(run_id: str) -> None:
            started.append(run_id)
            if gave_up:
                engine.spawn(decisions.cancel(engine, run_id))

        try:
            return await calls.call(engine, self._action, arguments, options, on_start)
        except asyncio.CancelledError:
            # The caller will think that it did not happen, so make that true.
            gave_up = not self._action.durable
            if gave_up and started and started[0] in engine.driving:
                with suppress(JournalError):  # it is shutting down, and the next process unwinds the run
                    engine.spawn(decisions.cancel(engine, started[0]))
            raise

    def _handle(self, answer: CallResult) -> Handle[T]:
        return Handle(self._engine, answer.run_id or "", answer.replayed)

    async def attempt(self, *args: P.args, **kwargs: P.kwargs) -> Attempted[T]:
        """The same as calling it, with a failure returned rather than raised."""
        _refuse_in_body("attempt")
        try:
            answer = await self._call(*self._prepare(args, kwargs))
            value = await self._handle(answer).result() if self._action.durable else answer.value
        except SagaFlowError as error:
            return Attempted(False, None, error, error.receipt["run_id"], error.replayed)
        return Attempted(True, value, None, answer.run_id, answer.replayed)

    async def start(self, *args: P.args, **kwargs: P.kwargs) -> Handle[T]:
        """Start a durable saga. It is on disk when this returns."""
        self._require_durable()
        return self._handle(await self._call(*self._prepare(args, kwargs)))

    async def start_all(self, inputs: Iterable[Mapping[str, Any]]) -> list[Handle[T]]:
        """Start one run for each mapping of arguments. If any is invalid, none starts."""
        self._require_durable()
        prepared = [self._prepare((), dict(one)) for one in inputs]
        handles: list[Handle[T]] = []
        for at in range(0, len(prepared), _STARTED_TOGETHER):
            answers = await asyncio.gather(*(self._call(*one) for one in prepared[at : at + _STARTED_TOGETHER]))
            handles += map(self._handle, answers)
        return handles

    def handle(self, run_id: str) -> Handle[T]:
        """The handle of a run that was started earlier, perhaps by another process."""
        return Handle(self._engine, run_id, asked_for=(self._engine.caller()[0], self._action.name))

    def _require_durable(self) -> None:
        _refuse_in_body("start")
        if not self._action.durable:
            raise UsageError(f"Only a durable saga can be started. Await {self._action.name}, or use durable=True.")


def _refuse_in_body(method: str) -> None:
    if isinstance(current.frame.get(), Place):
        raise UsageError(f"{method}() opens a run of its own, so in a saga's body call it inside a step().")


async def replay(engine: Engine, run_id: str) -> Handle[Any]:
    """Run a saga again on the same input, as a new run linked to the old. Asking twice gives one replay."""
    await engine.ready()
    run = await engine.run(run_id)
    if run.tenant != engine.caller()[0]:
        raise not_found(run_id)
    action = engine.actions.get(run.name)
    if run.kind != "durable" or action is None or not engine.is_mine(run):
        raise SagaFlowError(
            "invalid_arguments", f"run {run_id} is not a durable saga of this flow, so it has no replay."
        )
    if run.is_open:
        raise SagaFlowError("in_progress", f"run {run_id} is still running. Let it end, or cancel it, first.")
    head = await engine.step(step_id(run_id, 0))
    arguments = action.parse(await engine.value(head.detail.get("given", head.args)))
    options = Options(program_key=f"replay of {run_id}", compare=False, parent_id=run_id, replaying=True)
    answer = await calls.call(engine, action, arguments, options)
    return Handle(engine, answer.run_id or "", answer.replayed)
