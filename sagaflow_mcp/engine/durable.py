"""The body of a durable saga: it is answered from its recorded steps, and parks when it must wait."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from sagaflow_mcp.engine import effects, hooks, intents, proposals, replay, settling
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.body import Body, Rest, Slot
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.jsonable import revive
from sagaflow_mcp.engine.work import Work, secrets_in
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError, Refused, SagaFlowError, UsageError
from sagaflow_mcp.model.records import PENDING, Run, Step, StepKind, step_id
from sagaflow_mcp.model.values import encode

_POLL_SECONDS = 0.1
_PAUSED_RETRY_SECONDS = 1.0
# More turns of the event loop than an answer needs to pass through nested gathers and task groups.
_QUIET_TURNS = 20


class Parked(Exception):
    """Every branch of the body is waiting, so it gives up its task until `wake_at` or a wake-up."""

    def __init__(self, wake_at: float | None) -> None:
        self.wake_at = wake_at


class Drifted(Exception):
    """The body no longer takes the steps that its run recorded."""


class DurableBody(Body):
    durable = True

    def __init__(self, engine: Engine, run: Run, saga: Action, steps: list[Step], *, recalling: bool) -> None:
        super().__init__(engine, run, saga)
        self._recorded = {step.seq: step for step in steps if step.seq}
        self._last_recorded = max(self._recorded, default=0)
        self._recalling = recalling  # only to find the hooks of recorded steps: nothing may run
        self._delivered = {seq: when for seq, step in self._recorded.items() if (when := step.detail.get("delivered"))}
        # Recorded answers go out in the order that they first did, so parallel branches interleave as before.
        self._queue = sorted(self._delivered, key=lambda seq: self._delivered[seq][1], reverse=True)
        self._answers = self._delivered[self._queue[0]][1] if self._queue else 0
        self._ready: dict[int, Callable[[], None]] = {}
        self._matched = 0
        self._held_back = 0
        self._caught_up = asyncio.Event()
        self._answering = asyncio.Lock()
        self._idle: dict[int, float | None] = {}
        self._stop: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._main: asyncio.Task[Any] | None = None
        self._sequential = True
        if not self._recorded:
            self._caught_up.set()

    async def play(self, arguments: Arguments) -> Any:
        main = self._main = asyncio.ensure_future(super().play(arguments))
        try:
            await self._watch(main)
            if self._stop.done():
                raise self._stop.result()
            # A body that fails short of its record has changed too, and must not unwind finished work.
            if self.started < self._last_recorded:
                raise Drifted(f"it ended without its recorded step {self._next_recorded()}")
            return main.result()
        finally:
            self._halt(Parked(None))
            self._caught_up.set()
            main.cancel()
            for slot in list(self.going.values()):  # branches that the body made tasks of end too
                slot.reply.cancel()
            if not main.done():
                await asyncio.wait([main])
            if not main.cancelled():
                main.exception()

    async def _watch(self, main: asyncio.Task[Any]) -> None:
        """Until the body ends or is stopped. One that waits for ever on its record no longer follows it."""
        progress = None
        while not main.done() and not self._stop.done():
            await asyncio.wait([main, self._stop], timeout=self.engine.limits.wait / 6, return_when="FIRST_COMPLETED")
            stuck = not self._caught_up.is_set() and (self._ready or self._held_back)
            if stuck and progress == (progress := (self.started, len(self._queue))):
                self._drift(f"it no longer takes step {self._next_recorded()}")

    def _next_recorded(self) -> str:
        return self._recorded[
            min((seq for seq in self._recorded if seq > self.started), default=self._last_recorded)
        ].name

    def _halt(self, why: Exception) -> None:
        if not self._stop.done():
            self._stop.set_result(why)

    def _drift(self, how: str) -> None:
        self._halt(Drifted(how))

    def next_slot(self, name: str) -> Slot:
        if self._stop.done():
            raise asyncio.CancelledError  # a `finally` block must not take steps as the body is put away
        self._sequential = self._sequential and asyncio.current_task() is self._main
        slot = super().next_slot(name)
        if (step := self._recorded.get(slot.seq)) and step.name != slot.name:
            self._drift(f"step {slot.seq} was {step.name} and is now {slot.name}")
        return slot

    async def _quiet(self) -> None:
        """Let the branches take whatever steps the last answer leads to, so that timing never numbers them."""
        turns = 0 if self._sequential else _QUIET_TURNS
        while turns:
            started = self.started
            await asyncio.sleep(0)
            turns = turns - 1 if self.started == started else _QUIET_TURNS

    async def _release(self) -> None:
        """Give the recorded answers that are due."""
        async with self._answering:
            while self._queue and self._queue[-1] in self._ready and not self._stop.done():
                if self._delivered[self._queue[-1]][0] > self.started:
                    return
                self._ready.pop(self._queue.pop())()
                await self._quiet()
            if not self._queue and self._matched == len(self._recorded):
                self._caught_up.set()

    async def _replayed(self, slot: Slot, action: Action | None, step: Step | None) -> bool:
        """Answer from the record if it has the answer. False if there is work to do, and it may now be done."""
        if step is not None:
            if slot.seq in self._delivered and not self._stop.done():
                self._ready[slot.seq] = await self._answer_from(slot, action, step, None)
            self._matched += 1
        if not self._caught_up.is_set():
            await self._release()
        if slot.seq in self._delivered:
            return True
        # New work waits for the whole record to be replayed, so that a changed body does nothing.
        self._held_back += 1
        await self._caught_up.wait()
        self._held_back -= 1
        if self._recalling:
            self._halt(Parked(None))
        return self._stop.done()

    async def take(self, slot: Slot, work: Work) -> None:
        step, action = self._recorded.get(slot.seq), work.action
        if step is not None:
            if step.kind == "wait" or (step.kind == "read") != (action.kind == "read"):
                self._drift(f"step {slot.name} is now of another kind")
            if not await replay.has_same_arguments(work, step):
                self._drift(f"step {slot.name} now has other arguments")
            if variable := replay.changed_capture(action, step):
                self._drift(f"step {slot.name} now has another value in {variable}")
            if "origin" in step.detail and not self._stop.done():
                hooks.remember(self.engine, step, action)
        if await self._replayed(slot, action, step):
            return
        if step is None:
            return await self._unpaused(slot, lambda: Body.take(self, slot, work))
        if step.status in PENDING:
            return await self.proposed(slot, work, step)
        if step.kind == "read" and step.status == "unknown":
            work.bind(step)
            outcome = await effects.perform(work, step)
            unknown = step
            step = await self.engine.journal.write(lambda tx: effects.write_outcome(tx, unknown, outcome, told=False))
        elif step.status == "unknown":
            return await self._unpaused(slot, lambda: self._settle(slot, action))
        await self._hand_over(slot, action, step, None)

    async def _settle(self, slot: Slot, action: Action) -> None:
        step = await self.engine.step(step_id(self.run.id, slot.seq))
        if step.status == "unknown":
            if settling.can_settle(action):  # under a pause it could not be run again, which is no reason to unwind
                await self.engine.journal.write(lambda tx: intents.refuse_if_paused(tx, slot.name), sync=False)
            step = await settling.settle(self.engine, step)
        await self._hand_over(slot, action, step, None)

    async def refused_by_hook(self, slot: Slot, work: Work, error: Refused) -> None:
        """Recorded like any refusal, because the body may catch it and must meet it again when it resumes."""
        action, args = work.action, work.pack_arguments()

        def add(tx: Transaction) -> Step:
            self.require_forward(tx)
            detail = encode({"error": str(error), "error_type": Refused.__name__})
            step = self._row(tx, slot, action.name, action.kind)
            return tx.add_step(step._replace(status="failed", args=args, ended_at=tx.now, detail_json=detail))

        await self._hand_over(slot, action, await self.engine.journal.write(add, sync=False), None)

    def _row(self, tx: Transaction, slot: Slot, tool: str, kind: StepKind) -> Step:
        run = self.run
        return Step(
            *(0, step_id(run.id, slot.seq), run.id, slot.seq, run.server, run.target, run.tenant, run.actor),
            *(tool, slot.name, kind, "started", tx.now, "{}"),
        )

    async def _unpaused(self, slot: Slot, attempt: Callable[[], Awaitable[None]]) -> None:
        """A pause, a busy resource or a journal that is away delays a durable run. It does not fail it."""
        while True:
            try:
                return await attempt()
            except SagaFlowError as error:
                if error.code not in ("paused", "in_progress"):
                    raise
            if not await self._rest(slot, self.engine.clock.now() + _PAUSED_RETRY_SECONDS):
                return

    def fail(self, slot: Slot, error: Exception, *, fatal: bool) -> None:
        if isinstance(error, JournalError):
            return self._halt(Parked(self.engine.clock.now() + _PAUSED_RETRY_SECONDS))
        super().fail(slot, error, fatal=fatal)

    async def proposed(self, slot: Slot, work: Work, step: Step) -> None:
        async def run_once_approved() -> None:
            while (latest := await self.engine.step(step.id)).status in PENDING:
                if await self._abandoned(slot):
                    return None
                if proposals.is_overdue(latest, self.engine.clock.now()):
                    return self._halt(Parked(self.engine.clock.now()))
                if latest.status == "approved":
                    await proposals.execute(self.engine, work.action, latest)
                elif not await self._rest(slot, latest.detail["proposal"]["expires_at"]):
                    return None
            return await self._hand_over(slot, work.action, latest, None)

        await self._unpaused(slot, run_once_approved)

    def deliver(self, slot: Slot, work: Work, outcome: effects.Outcome, write: Callable[[Transaction], Step]) -> Rest:
        writing = self.record(write, sync=False)

        async def hand_over() -> None:
            await self._hand_over(slot, work.action, await writing, outcome.error)

        return hand_over

    async def _hand_over(self, slot: Slot, action: Action | None, step: Step, cause: Exception | None) -> None:
        """Note when the body was given this answer, then give it: always as rebuilt from the journal."""
        if step.status == "withdrawn" and await self._abandoned(slot):
            return
        give = await self._answer_from(slot, action, step, cause)
        async with self._answering:
            if self._stop.done():
                return
            self._answers += 1
            delivered = (self.started, self._answers)

            def note(tx: Transaction) -> None:
                if tx.read(queries.goes_forward(self.run.id, self.engine.owner.id)):
                    latest = tx.step(step.id)
                    tx.move_step(latest, latest.status, detail_json=latest.detail_with(delivered=delivered))

            # Not awaited: any step that this answer leads to is written after it.
            self.engine.journal.write(note, sync=False, keep=True)
            give()
            await self._quiet()

    async def _answer_from(
        self, slot: Slot, action: Action | None, step: Step, cause: Exception | None
    ) -> Callable[[], None]:
        detail = step.detail
        error: Exception
        if step.result is not None and "note" not in detail:
            data = await self.engine.value(step.result)
            self.secrets |= await secrets_in(self.engine, step.result)
            try:
                value = action.results.load(data) if action else revive(data)
            except ValueError:
                self._drift(f"the recorded result of {slot.name} no longer fits its type")
                value = None
            if "announce" in detail:
                self.announcing.append(step)
            return lambda: self.answer(slot, value)
        if "note" in detail or step.status == "completed":
            error = UsageError(f"{slot.name} happened, but {detail.get('note', 'its result is not known')}.")
        elif step.status == "failed":
            error = replay.refusal_of(action, step)
        else:
            said = f"{slot.name} is {step.status}: {detail.get('error')}"
            error = SagaFlowError("outcome_unknown" if step.stands else "run_closed", said, step)
        error.__cause__ = cause
        return lambda: self.fail(slot, error, fatal=step.status != "failed")

    async def wait(self, name: str, seconds: float | None, event: str | None) -> Any:
        slot = self.next_slot(name)
        try:
            return await self.carry(slot, partial(self._wait, slot, seconds, event))
        finally:
            self.going.pop(slot.seq, None)  # a wait that lost a race is not a step still going

    async def _wait(self, slot: Slot, seconds: float | None, event: str | None) -> None:
        step, tool = self._recorded.get(slot.seq), "sleep" if event is None else "wait_for_event"
        if step is not None and (step.kind, step.tool) != ("wait", tool):
            self._drift(f"step {slot.name} is now of another kind")
        if await self._replayed(slot, None, step):
            return
        while not await self._abandoned(slot):
            step = await self.engine.journal.write(lambda tx: self._look(tx, slot, tool, seconds, event), sync=False)
            if step.status != "started":
                return await self._hand_over(slot, None, step, None)
            if not await self._rest(slot, step.detail["until"]):
                return

    def _look(self, tx: Transaction, slot: Slot, tool: str, seconds: float | None, event: str | None) -> Step:
        """Record the wait if it is new, and end it if its time or its event has come."""
        self.require_forward(tx)
        step = tx.read(queries.step(step_id(self.run.id, slot.seq)))
        if step is None:
            deadline = encode({"until": None if seconds is None else tx.now + seconds})
            step = tx.add_step(self._row(tx, slot, tool, "wait")._replace(detail_json=deadline))
        until = step.detail["until"]
        if step.status != "started":
            return step
        if event is not None and (payload := tx.take_signal(self.run.id, event, until)) is not None:
            return tx.move_step(step, "completed", result=payload, ended_at=tx.now)
        if until is None or until > tx.now:
            return step
        if event is None:
            return tx.move_step(step, "completed", result="null", ended_at=tx.now)
        detail = step.detail_with(error=self.hide(f"no event {event!r} came in time"), error_type="TimeoutError")
        return tx.move_step(step, "failed", ended_at=tx.now, detail_json=detail)

    async def _abandoned(self, slot: Slot) -> bool:
        """Whether the body gave up on a wait or a proposal, as on the loser of a race. If so it is withdrawn."""
        if self._stop.done() or not slot.reply.cancelled():
            return self._stop.done()

        def withdraw(tx: Transaction) -> None:
            step = tx.read(queries.step(step_id(self.run.id, slot.seq)))
            if step is not None and (step.status in PENDING or (step.kind == "wait" and step.status == "started")):
                detail = step.detail_with(error="its saga went on without it")
                tx.move_step(step, "withdrawn", ended_at=tx.now, detail_json=detail)

        self.going.pop(slot.seq, None)
        await self.engine.journal.write(withdraw, sync=False)
        return True

    async def _rest(self, slot: Slot, wake_at: float | None) -> bool:
        """Wait a little while another branch works; park once none does. False once the body is stopped."""
        self._idle[slot.seq] = wake_at
        progress = (self.started, self._answers)
        if not self._sequential:
            await asyncio.wait([self._stop], timeout=_POLL_SECONDS)
        settled = progress == (self.started, self._answers) and not self._answering.locked()
        if settled and not slot.reply.cancelled() and self.going.keys() <= self._idle.keys():
            times = (self._idle[seq] for seq in self.going)
            self._halt(Parked(min((at for at in times if at is not None), default=None)))
        del self._idle[slot.seq]
        return not await self._abandoned(slot)
