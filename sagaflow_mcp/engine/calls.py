"""A guarded call from start to answer: claim, journal the intent, run, journal the outcome."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sagaflow_mcp.engine import answers, effects, intents, reads, runs, sagas, settling, telling
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.answers import CallResult
from sagaflow_mcp.engine.claims import Claim, Claimed, Options
from sagaflow_mcp.engine.core import Engine, Patience
from sagaflow_mcp.engine.inline import InlineSaga
from sagaflow_mcp.engine.turns import TakeTurn, wait_out
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model.errors import JournalError, NeedsInput, SagaFlowError, receipt_of
from sagaflow_mcp.model.records import IN_FLIGHT, PENDING, Closed, Run, Step
from sagaflow_mcp.model.values import excess

_OPTION_CHARACTERS_MAX = 512


def parse(engine: Engine, action: Action, given: dict[str, Any], *, from_client: bool = False) -> Arguments:
    """Validate a tool's own arguments."""
    limits = engine.limits
    if problem := excess(given, max_bytes=limits.argument_bytes, max_depth=limits.nesting):
        raise SagaFlowError("too_large", f"the arguments of {action.name} are {problem}. Nothing was done.")
    if from_client and action.unquote and (unquoted := action.unquote(given)) is not given:
        return parse(engine, action, unquoted)
    return action.parse(given)


def prepare(engine: Engine, action: Action, given: dict[str, Any]) -> tuple[Arguments, Options]:
    """Split a write's three added arguments from its own, as a client sent them, and validate both."""
    options = Options()
    if action.kind != "read" and not {"saga_run_id", "saga_repeat_of", "idempotency_key"}.isdisjoint(given):
        given = dict(given)
        options.run_id = option("saga_run_id", given.pop("saga_run_id", None))
        options.repeat_of = option("saga_repeat_of", given.pop("saga_repeat_of", None))
        key = given.get("idempotency_key") if action.own_key else given.pop("idempotency_key", None)
        options.key = option("idempotency_key", key)
        if options.run_id is not None and action.kind == "saga":
            raise SagaFlowError("invalid_arguments", f"{action.name} is a saga of its own: leave out saga_run_id.")
    return parse(engine, action, given, from_client=True), options


def option(name: str, value: Any) -> str | None:
    if value is None:
        return None
    text = str(value) if type(value) is int else value
    if not (isinstance(text, str) and text.strip() and len(text) <= _OPTION_CHARACTERS_MAX and text.isprintable()):
        raise SagaFlowError(
            "invalid_arguments",
            f"{name} must be 1 to {_OPTION_CHARACTERS_MAX} printable characters, or left out. Nothing was done.",
        )
    return text


async def call(
    engine: Engine,
    action: Action,
    arguments: Arguments,
    options: Options,
    on_start: Callable[[str], None] | None = None,
) -> CallResult:
    """Raises SagaFlowError. The caller's cancellation never separates an effect from its record."""
    work = Work(engine, action, arguments, *engine.caller())
    if action.kind == "read":
        value = await reads.read(work)
        return CallResult({**receipt_of(None), "status": "completed"}, value, has_value=True)
    try:
        await engine.ready()
    except JournalError as error:
        raise _not_run(action, error) from error
    serving = _Call(work, options, on_start)
    engine.spawn(serving.serve())
    return await serving.reply.future


def _not_run(action: Action, error: JournalError) -> JournalError:
    return JournalError(f"{action.name} did not run, because it could not be recorded first: {error.message}")


class _Call:
    def __init__(self, work: Work, options: Options, on_start: Callable[[str], None] | None) -> None:
        self.work, self.engine, self.options, self.on_start = work, work.engine, options, on_start
        self.reply, self.patience = telling.Reply(), Patience(work.engine)

    async def serve(self) -> Closed | None:
        """Answer the call. For an inline saga, this task goes on to drive its run."""
        try:
            answer = await self._decide_and_act()
        except asyncio.CancelledError:
            self.reply.future.cancel()
            raise
        except Exception as error:
            self.reply.give(error)
            return None
        if isinstance(answer, tuple):
            return await InlineSaga(self.work, self.reply, *answer, is_compared=self.options.compare).drive()
        if answer is not None:
            self.reply.give(answer)
        return None

    async def _decide_and_act(self) -> CallResult | tuple[Step, Run] | None:
        """The answer; or an inline saga's own step and its run, just opened; or nothing, if nobody is waiting."""
        work, engine = self.work, self.engine
        action, context = work.action, work.context
        business_key = await work.ask("key", action.key) if action.key and not self.options.replaying else None
        intent = intents.Intent(work, action.name)
        if action.resource or action.approve:
            await intent.ask_hooks()
        claim = Claim(intent, self.options, business_key)
        resource, holder = action.turn_for(intent.resource), f"{action.name}, called by {context.actor}"
        tried_to_settle: set[str] = set()
        while True:
            look = (lambda: self._look_before_waiting(claim)) if resource else None
            async with TakeTurn(engine, resource, context.tenant, holder, self.patience, look) as turn:
                if action.state is not None:
                    await work.take_before()
                if self.reply.future.cancelled():
                    return None
                verdict, step, run = await self._claim(claim)
                if run is not None and verdict == "run" and action.kind != "saga":
                    outcome, step, run = await self._carry_out(step, turn)
            if run is not None and verdict == "propose":
                return answers.pending(step, run.kind, replayed=False)
            if run is not None:
                return await (self._start_saga(step, run) if action.kind == "saga" else self._tell(outcome, step, run))
            if verdict == "wait":
                if (answer := await self._wait_for(step)) is not None:
                    return answer
                # A saga that was undone because its process died gave no answer to share.
                cut_off = step.kind == "saga" and "crashes" in (await engine.run(step.run_id)).detail
                if step.status == "started" and not cut_off:
                    claim.overlapped.add(step.id)
            elif verdict == "settle" and step.id not in tried_to_settle and step.status == "unknown":
                tried_to_settle.add(step.id)
                self.reply.acted_on = step
                on_late = self.reply.give_unrecorded
                step = await settling.settle(engine, step, asked=True, patience=self.patience, on_late=on_late)
                self.reply.acted_on = None if step.status == "failed" else step
                if step.status == "completed":
                    claim.overlapped.add(step.id)
                else:  # if it did not happen, this call is the one that does it
                    claim.overlapped.discard(step.id)
                    claim.waited = False
            else:
                return await self._answer_from(verdict, step)

    async def _look_before_waiting(self, claim: Claim) -> None:
        """Whatever identical call ends while this one waits for its turn was in flight beside it."""
        key = await self.engine.journal.read(queries.key(claim.identity)) if claim.identity else None
        step = await self.engine.journal.read(queries.step(key.step_id)) if key else None
        if not claim.waited:
            claim.waited, claim.seen_up_to = True, step.position if step else 0
        if step is not None and step.status == "started":
            claim.overlapped.add(step.id)

    async def _claim(self, claim: Claim) -> Claimed:
        action = self.work.action
        try:  # an inline saga's opening is synced with its first intent
            return await claim.intent.record(claim.decide, sync=action.kind != "saga" or action.durable)
        except JournalError as error:
            raise _not_run(action, error) from error

    async def _carry_out(self, step: Step, turn: TakeTurn) -> tuple[effects.Outcome, Step, Run]:
        work, self.reply.acted_on = self.work, step
        work.bind(step)
        if work.action.timeout is not None:
            work.on_overdue = lambda: self.reply.give(answers.overdue(step))
        outcome = await effects.perform(work, step)
        told, on_late = self.reply.is_awaited(), self.reply.give_unrecorded
        return outcome, *await effects.record(work, step, outcome, turn, told=told, on_late=on_late)

    async def _tell(self, outcome: effects.Outcome, step: Step, run: Run) -> CallResult:
        if step.status == "completed":
            return answers.done(step, outcome.value, has_value=True, replayed=False)
        if isinstance(outcome.error, NeedsInput) and step.status == "withdrawn":
            raise outcome.error
        if run.is_open and not run.goes_forward:
            with suppress(JournalError):  # then it is told as still being undone
                run = await runs.finished(self.engine, run.id)
                step = await self.engine.step(step.id) if step.status != "unknown" else step
        raise answers.unsuccessful(step, run) from outcome.error

    async def _wait_for(self, step: Step) -> CallResult | None:
        engine = self.engine
        if step.kind == "saga":
            run = await sagas.past_its_body(engine, step.run_id, self.patience)
            if run.goes_forward and (run.kind == "durable" or run.phase == "committed"):
                return await telling.saga_so_far(engine, self.work.action, step, replayed=True)
            await runs.finished(engine, run.id, seconds=max(self.patience.left, 0))
        step = await wait_out(engine, step, self.patience)
        if step.status in IN_FLIGHT and self.patience.left <= 0:
            raise answers.in_progress(step)
        return None

    async def _answer_from(self, verdict: str, step: Step) -> CallResult:
        """Answer with an earlier step."""
        engine, from_python = self.engine, not self.options.compare
        if verdict == "rejected":
            raise answers.rejected(step, from_python=from_python)
        if verdict == "possible_duplicate":
            # Python has no saga_repeat_of, and its `except SagaError` must meet a retry as it met the first call.
            if from_python and step.status == "undo_failed" and (await engine.run(step.run_id)).status != "completed":
                raise await telling.saga_error(engine, step.run_id, replayed=True)
            raise answers.possible_duplicate(step, other_target=not engine.is_mine(step), from_python=from_python)
        if step.status == "completed":
            value, has_value = await telling.stored_result(engine, self.work.action, step)
            return answers.done(step, value, has_value=has_value, replayed=True)
        run = await engine.run(step.run_id)
        if step.status in PENDING:
            return answers.pending(step, run.kind, replayed=True)
        if step.kind == "saga":
            raise await telling.saga_error(engine, run.id, replayed=True)
        raise answers.unsuccessful(step, run, replayed=step.status == "failed")

    async def _start_saga(self, head: Step, run: Run) -> CallResult | tuple[Step, Run]:
        self.reply.acted_on = head
        if self.on_start is not None:
            self.on_start(run.id)
        if run.kind == "durable":
            await self.engine.wake(run)
            return answers.saga_waiting(head, [], None, replayed=False)
        return head, run
