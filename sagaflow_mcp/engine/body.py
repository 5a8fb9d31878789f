"""A Python saga's body while it runs: each step that it takes goes through here."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

from sagaflow_mcp.engine import current, effects, hooks, intents, reads
from sagaflow_mcp.engine.action import Action, Announcement, Arguments
from sagaflow_mcp.engine.captured_contents import CapturedContents
from sagaflow_mcp.engine.captures import Captures
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.turns import TakeTurn
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import Refused, SagaFlowError, UsageError
from sagaflow_mcp.model.records import Origin, Run, Step

Rest = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Proposed:
    """What an irreversible call returns in an inline saga. It runs after the body, once approved."""

    step_id: str
    tool: str


class Place(NamedTuple):
    """Where in a run the calling code is: `prefix` names the nested sagas around it."""

    body: Body
    prefix: str


class Slot(NamedTuple):
    seq: int
    name: str
    reply: asyncio.Future[Any]


class Body:
    durable = False

    def __init__(self, engine: Engine, run: Run, saga: Action) -> None:
        self.engine, self.run, self.saga = engine, run, saga
        self.started = 0
        self.going: dict[int, Slot] = {}
        self.never_awaited: dict[object, str] = {}
        self.never_finished: list[str] = []
        self.announcing: list[Step] = []
        self.nested_announcements: list[Announcement] = []
        self.secrets: set[str] = set()  # one set for the whole run: its steps hand secrets to each other
        self.is_compared = True  # whether the repeat table may meet the saga's own call again
        self.has_proposals = False
        self.ended = False
        # Once set, the run cannot complete, whatever the body catches.
        self.doom: Exception | None = None
        self.failed_step: str | None = None
        self.on_journal_away: Callable[[], None] | None = None
        self.has_caller: Callable[[], bool] = lambda: False
        self._raised: list[tuple[Exception, str]] = []
        self._nested_writes: dict[int, str] = {}  # by `seq`, while they are going: the prefix of each
        self._written_under: set[str] = set()  # the prefixes of nested sagas with a completed write
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._names: dict[str, int] = {}

    @cached_property
    def captures(self) -> Captures:
        return Captures()

    @cached_property
    def captured_contents(self) -> CapturedContents:
        return CapturedContents()

    def hide(self, name: str) -> str:
        """A name that the body made up may hold one of its secrets."""
        return masking.mask_text(name, self.secrets) if self.secrets else name

    def label(self, name: str) -> str:
        count = self._names[name] = self._names.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"

    def expect(self, name: str, call: Callable[..., Awaitable[Any]], *args: Any) -> Coroutine[Any, Any, Any]:
        """Wrap a call made by a plain function, so that forgetting to await it fails the run by name."""
        token = object()
        self.never_awaited[token] = name
        return self._awaited(token, call, args)

    async def _awaited(self, token: object, call: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> Any:
        del self.never_awaited[token]
        return await call(*args)

    def next_slot(self, name: str) -> Slot:
        if self.ended:
            raise UsageError(f"{name} was called after its saga's body had ended, so it did not run.")
        if self.doom is not None:
            raise self.doom
        self.started += 1
        slot = Slot(self.started, self.label(name), asyncio.get_running_loop().create_future())
        self.going[slot.seq] = slot
        return slot

    def _work(self, action: Action, arguments: Arguments) -> Work:
        self.secrets |= arguments.secrets
        arguments.secrets = self.secrets
        return Work(self.engine, action, arguments, self.run.tenant, self.run.actor)

    def step(self, action: Action, arguments: Arguments, prefix: str) -> Awaitable[Any]:
        work = self._work(action, arguments)
        if action.kind == "read" and not self.durable and action.origin is None:
            return reads.read(work, self.run.id)
        slot = self.next_slot(prefix + action.name)
        if prefix and action.kind != "read":
            self._nested_writes[slot.seq] = prefix
        return self.carry(slot, partial(self.take, slot, work))

    def carry(self, slot: Slot, take: Rest) -> asyncio.Future[Any]:
        """In a task of its own, so that a sibling's failure cannot cancel an effect half way."""
        self._tasks[slot.seq] = self.engine.spawn(self._guarded(slot, take))
        return slot.reply

    async def _guarded(self, slot: Slot, take: Rest) -> None:
        try:
            await take()
        except Exception as error:
            self.fail(slot, error, fatal=True)
        self.engine.forget(self._tasks.pop(slot.seq))

    def answer(self, slot: Slot, value: Any) -> None:
        self.going.pop(slot.seq, None)
        if self._nested_writes and (prefix := self._nested_writes.pop(slot.seq, None)):
            self._written_under.update(accumulate(f"{name}/" for name in prefix.split("/")[:-1]))
        if not slot.reply.done():
            slot.reply.set_result(value)

    def fail(self, slot: Slot, error: Exception, *, fatal: bool) -> None:
        self.going.pop(slot.seq, None)
        self._nested_writes.pop(slot.seq, None)
        self._raised.append((error, slot.name))
        if fatal and self.doom is None:
            self.doom = error
        if not slot.reply.done():
            slot.reply.set_exception(error)
            slot.reply.exception()  # the body may have stopped waiting

    def blame(self, raised: BaseException) -> BaseException:
        """The error that ends the run. `failed_step` is set only if a step is behind it."""
        leaves = _leaves(self.doom or raised)
        for leaf in leaves:
            for error, name in self._raised:
                if error is leaf or error is leaf.__cause__:
                    self.failed_step = name
                    return leaf
        return leaves[0]

    def record[T](
        self,
        function: Callable[[Transaction], T],
        *,
        sync: bool,
        then: Callable[[asyncio.Future[T]], None] | None = None,
    ) -> asyncio.Future[T]:
        return self.engine.write(function, sync=sync, keep=True, on_late=self.on_journal_away, then=then)

    async def take(self, slot: Slot, work: Work) -> None:
        action, intent = work.action, intents.Intent(work, slot.name)
        try:
            if action.resource or action.approve:
                await intent.ask_hooks()
            if (place := action.turn_for(intent.resource)) is None:
                rest = await self._carry_out(slot, intent, None)
            else:
                holder = f"step {slot.name} of run {self.run.id}"
                async with TakeTurn(self.engine, place, self.run.tenant, holder) as turn:
                    await work.take_before()
                    rest = await self._carry_out(slot, intent, turn)
            if rest is not None:
                await rest()
        except SagaFlowError as error:
            if error.code != "refused":
                raise
            await self.refused_by_hook(slot, work, Refused(error.message))

    async def refused_by_hook(self, slot: Slot, work: Work, error: Refused) -> None:
        self.fail(slot, error, fatal=False)

    async def _carry_out(self, slot: Slot, intent: intents.Intent, turn: TakeTurn | None) -> Rest | None:
        """Record the step, run it, and record its outcome. Returns what is left to do once its turn is over."""
        engine, work, action = self.engine, intent.work, intent.work.action
        registered = engine.actions.get(action.name) is action
        if not registered:
            found = action.origin(self.saga.namespace) if action.origin else {}
            intent.detail["origin"] = Origin(saga=self.saga.name, **found)  # type: ignore[typeddict-item]
            if action.captured:
                intent.detail["captured"] = action.captured
        step = await intent.record(partial(self._add, slot, intent))
        if not registered:
            hooks.remember(engine, step, action)
        if step.status == "proposed":
            return partial(self.proposed, slot, work, step)
        work.bind(step)
        if action.timeout is not None:
            late = SagaFlowError("outcome_unknown", f"{slot.name} is past its timeout.", step)
            work.on_overdue = partial(self.fail, slot, late, fatal=True)
        outcome = await effects.perform(work, step)
        if not registered and outcome.status == "completed" and not self.durable:
            hooks.remember(engine, step, action, outcome.value, outcome.rebuilt)
        if turn is not None:
            turn.ended = True
        return self.deliver(slot, work, outcome, partial(_write_outcome, step, outcome, turn))

    def _add(self, slot: Slot, intent: intents.Intent, tx: Transaction) -> Step:
        self.require_forward(tx)
        why = intents.why_hold(tx, intent, self.run, slot.seq)
        if why and intent.work.action.kind == "step" and not self.durable:
            raise UsageError(
                f"{slot.name} needs approval ({why}), and an inline saga cannot wait for a person. "
                "Declare the saga with durable=True."
            )
        return intents.add(tx, intent, self.run, slot.seq, why)

    def require_forward(self, tx: Transaction) -> None:
        if not tx.read(queries.goes_forward(self.run.id, self.engine.owner.id)):
            raise SagaFlowError("run_closed", f"run {self.run.id} was stopped, so it takes no more steps.")

    async def proposed(self, slot: Slot, work: Work, step: Step) -> None:
        self.has_proposals = True
        self.answer(slot, Proposed(step.id, step.tool))

    def deliver(
        self, slot: Slot, work: Work, outcome: effects.Outcome, write: Callable[[Transaction], Step]
    ) -> Rest | None:
        """An outcome is written before the body goes on, and synced with the next intent or with the close."""
        if outcome.status == "completed" and not outcome.detail and self.engine.journal.send_ahead(write):
            self.answer(slot, outcome.value)
        else:
            self.record(write, sync=False, then=partial(self._written, slot, outcome))
        return None

    def _written(self, slot: Slot, outcome: effects.Outcome, writing: asyncio.Future[Step]) -> None:
        try:
            step = writing.result()
        except Exception as error:
            return self.fail(slot, error, fatal=True)
        if outcome.fault is not None:
            self.fail(slot, UsageError(f"{slot.name} happened, but {outcome.fault}."), fatal=True)
        elif step.status == "completed":
            if "announce" in outcome.detail:
                self.announcing.append(step)
            self.answer(slot, outcome.value)
        else:
            why = outcome.error or SagaFlowError("outcome_unknown", f"{slot.name} is {step.status}.", step)
            self.fail(slot, why, fatal=step.status != "failed")

    async def wait(self, name: str, seconds: float | None, event: str | None) -> Any:
        verb = "sleep" if event is None else "wait_for_event"
        self.doom = UsageError(f"{verb}({name!r}) needs a saga that can wait. Declare it with durable=True.")
        raise self.doom

    async def nest(self, saga: Action, arguments: Arguments, prefix: str) -> Any:
        """A saga called from a saga: its steps join this run, under its name."""
        if saga.durable and not self.durable:
            raise UsageError(f"The durable saga {saga.name} cannot be part of an inline one. Use start().")
        inside = f"{self.label(prefix + saga.name)}/"
        token = current.frame.set(Place(self, inside))
        try:
            saga.vet()
            work = self._work(saga, arguments)
            outcome = await self.outcome_of(work, await saga.run(arguments))
        except (Exception, asyncio.CancelledError) as error:
            # Half a saga must not stand in a run that completes, whatever the body around it catches.
            going = (slot.name for slot in self.going.values())
            if self.doom is None and (inside in self._written_under or any(one.startswith(inside) for one in going)):
                self._half_done(inside[:-1], error)
            raise
        finally:
            current.frame.reset(token)
        self.nested_announcements += outcome.detail.get("announce", ())
        return outcome.value

    def _half_done(self, name: str, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.doom = error
        else:  # most often cancelled by a sibling's failure, which is then the one to report
            self.never_finished.append(name)

    async def outcome_of(self, work: Work, value: Any) -> effects.Outcome:
        """What a saga returned, checked against its declared type."""
        outcome, results = effects.Outcome("completed", value), work.action.results
        await effects.finish(work, outcome)
        if outcome.fault is not None:
            hint = " An irreversible call gives Proposed here, not its result." if self.has_proposals else ""
            raise UsageError(f"{work.action.name} finished, but {outcome.fault}.{hint}")
        if (data := results.dump(outcome.value, work.secrets)) == outcome.value:  # plain JSON becomes the declared type
            outcome.value = results.load(data)
            shaped = results.dump(outcome.value, work.secrets)
            if shaped != data and results.load(shaped) == outcome.value:
                outcome.result = work.pack(shaped)
        return outcome

    async def play(self, arguments: Arguments) -> Any:
        """Run the body. It fails if it returns with a step still going."""
        self.secrets = arguments.secrets
        token = current.frame.set(Place(self, ""))
        try:
            self.saga.vet()
            value = await self.saga.run(arguments)
            await self._refuse_loose_steps()
            return value
        finally:
            self.ended = True
            current.frame.reset(token)

    async def _refuse_loose_steps(self) -> None:
        if self.never_awaited:
            await asyncio.sleep(0)  # a step handed to create_task starts now, and is named below
        if self.doom is not None:
            raise self.doom
        if self.never_finished:
            self.failed_step = self.never_finished[0]
            raise UsageError(f"The saga returned with its nested saga {self.failed_step} cancelled half way.")
        if loose := [slot.name for slot in self.going.values()] or list(self.never_awaited.values()):
            self.failed_step = loose[0]
            state = "still going" if self.going else "never awaited"
            raise UsageError(f"The saga returned with {', '.join(loose)} {state}. Await every step.")

    async def settle(self) -> None:
        while pending := [task for task in self._tasks.values() if not task.done()]:
            await asyncio.wait(pending)


def _write_outcome(step: Step, outcome: effects.Outcome, turn: TakeTurn | None, tx: Transaction) -> Step:
    if turn is not None:
        turn.end(tx)
    return effects.write_outcome(tx, step, outcome, told=False, in_body=True)


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for one in error.exceptions for leaf in _leaves(one)]
    return [error]
