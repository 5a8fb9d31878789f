"""The body of a durable saga: it is answered from its recorded steps, and parks when it must wait."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from sagaflow_mcp.engine import effects, hooks, proposals, settling
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.body import Body, Slot
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError, Refused, SagaFlowError, UsageError
from sagaflow_mcp.model.records import PENDING, Run, Step, step_id
from sagaflow_mcp.model.values import canonical, encode

_POLL_SECONDS = 0.1
_PAUSED_RETRY_SECONDS = 1.0
_STALL_SECONDS = 5.0


class Parked(Exception):
    """Every branch of the body is waiting, so it gives up its task until `wake_at` or a wake-up."""

    def __init__(self, wake_at: float | None) -> None:
        self.wake_at = wake_at


class Drifted(Exception):
    """The body no longer takes the steps that its run recorded."""


class DurableBody(Body):
    def __init__(self, engine: Engine, run: Run, saga: Action, steps: list[Step], *, recalling: bool) -> None:
        super().__init__(engine, run, saga)
        self._recorded = {step.seq: step for step in steps if step.seq}
        self._last_recorded = max(self._recorded, default=0)
        self._recalling = recalling  # only to find the hooks of recorded steps: nothing may run
        self._answers = max((s.detail.get("delivered", (0, 0))[1] for s in self._recorded.values()), default=0)
        # Recorded answers go out in the order that they first did, so parallel branches interleave as before.
        self._queue = sorted(
            ((*step.detail["delivered"], step.seq) for step in self._recorded.values() if "delivered" in step.detail),
            key=lambda delivered: delivered[1],
            reverse=True,
        )
        self._ready: dict[int, Callable[[], None]] = {}
        self._caught_up = asyncio.Event()
        self._idle: dict[int, float | None] = {}
        self._stop: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._main: asyncio.Task[Any] | None = None
        self._sequential = True
        self._release()

    async def play(self, arguments: Arguments) -> Any:
        main = self._main = asyncio.ensure_future(super().play(arguments))
        try:
            progress = None
            while not main.done() and not self._stop.done():
                await asyncio.wait([main, self._stop], timeout=_STALL_SECONDS, return_when="FIRST_COMPLETED")
                if self._queue and self._ready and progress == (progress := (self.started, len(self._queue))):
                    self._drift(f"it no longer takes step {self._recorded[self._queue[-1][2]].name}")
            if self._stop.done():
                raise self._stop.result()
            # A body that fails short of its record has changed too, and must not unwind finished work.
            if self.started < self._last_recorded:
                main.exception()
                missed = min(seq for seq in self._recorded if seq > self.started)
                raise Drifted(f"it ended without its recorded step {self._recorded[missed].name}")
            return main.result()
        finally:
            self._halt(Parked(None))
            self._caught_up.set()
            if not main.done():
                main.cancel()
                await asyncio.wait([main])
            if not main.cancelled():
                main.exception()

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
        if self._queue:
            asyncio.get_running_loop().call_soon(self._release)
        return slot

    def _release(self) -> None:
        while self._queue and self._queue[-1][0] <= self.started and self._queue[-1][2] in self._ready:
            self._ready.pop(self._queue.pop()[2])()
        if not self._queue and self.started >= self._last_recorded:
            self._caught_up.set()

    def _recorded_as(self, slot: Slot, kind: str) -> Step | None:
        step = self._recorded.get(slot.seq)
        if step is not None and (step.name != slot.name or (step.kind == "wait") != (kind == "wait")):
            self._drift(f"step {slot.seq} was {step.name} and is now {slot.name}")
        return step

    async def _may_go_on(self) -> bool:
        """New work waits for the whole record to be replayed, so that a changed body does nothing."""
        self._release()
        if self._queue:
            await self._caught_up.wait()
        if self._recalling:
            await asyncio.sleep(0)
            self._halt(Parked(None))
        return not self._stop.done()

    async def take(self, slot: Slot, work: Work) -> None:
        step = self._recorded_as(slot, work.action.kind)
        if step is not None and not self._stop.done():
            recorded, identity = await self.engine.value(step.args), work.arguments.identity
            same = identity is not None or canonical(recorded) == canonical(work.arguments.data)
            if not same and "edited_from" not in step.detail:
                self._drift(f"step {slot.name} now has other arguments")
            elif "origin" in step.detail:
                hooks.remember(self.engine, step, work.action)
        if self._stop.done():
            return
        if step is not None and "delivered" in step.detail:
            self._ready[slot.seq] = await self._answer_from(slot, work.action, step, None)
            return self._release()
        if not await self._may_go_on():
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
            step = await settling.settle(self.engine, step)
        await self._hand_over(slot, work.action, step, None)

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
            latest = await self.engine.step(step.id)
            while latest.status in PENDING:
                if proposals.is_overdue(latest, self.engine.clock.now()):
                    return self._halt(Parked(self.engine.clock.now()))
                if latest.status == "approved":
                    await proposals.execute(self.engine, work.action, latest)
                elif not await self._rest(slot, latest.detail["proposal"]["expires_at"]):
                    return None
                latest = await self.engine.step(step.id)
            return await self._hand_over(slot, work.action, latest, None)

        await self._unpaused(slot, run_once_approved)

    async def deliver(self, slot: Slot, work: Work, step: Step, outcome: effects.Outcome) -> None:
        await self._hand_over(slot, work.action, step, outcome.error)

    async def _hand_over(self, slot: Slot, action: Action | None, step: Step, error: Exception | None) -> None:
        """Note when the body was given this answer, then give it: always as rebuilt from the journal."""
        give = await self._answer_from(slot, action, step, error)
        self._answers += 1
        delivered = (self.started, self._answers)

        def note(tx: Transaction) -> None:
            latest = tx.step(step.id)
            tx.move_step(latest, latest.status, detail_json=latest.detail_with(delivered=delivered))

        # Not awaited: any step that this answer leads to is written after it.
        self.engine.journal.write(note, sync=False, keep=True)
        give()

    async def _answer_from(
        self, slot: Slot, action: Action | None, step: Step, error: Exception | None
    ) -> Callable[[], None]:
        detail = step.detail
        if step.result is not None and "note" not in detail:
            data = await self.engine.value(step.result)
            value = action.results.load(data) if action else data
            if "announce" in detail:
                self.announcing.append(step)
            return lambda: self.answer(slot, value)
        if "note" in detail or step.status == "completed":
            error = UsageError(f"{slot.name} happened, but {detail.get('note', 'its result is not known')}.")
        elif step.status == "failed":
            error = error or _rebuild_error(action, step)
        else:
            said = f"{slot.name} is {step.status}: {detail.get('error')}"
            error = SagaFlowError("outcome_unknown" if step.stands else "run_closed", said, step)
        failure = error
        return lambda: self.fail(slot, failure, fatal=step.status != "failed")

    async def wait(self, name: str, seconds: float | None, event: str | None) -> Any:
        slot = self.next_slot(name)
        return await self.carry(slot, self._wait(slot, seconds, event))

    async def _wait(self, slot: Slot, seconds: float | None, event: str | None) -> None:
        step = self._recorded_as(slot, "wait")
        if step is not None and "delivered" in step.detail and not self._stop.done():
            self._ready[slot.seq] = await self._answer_from(slot, None, step, None)
            return self._release()
        if not await self._may_go_on():
            return
        while True:
            step = await self.engine.journal.write(lambda tx: self._look(tx, slot, seconds, event), sync=False)
            if step.status != "started":
                return await self._hand_over(slot, None, step, None)
            if not await self._rest(slot, step.detail["until"]):
                return

    def _look(self, tx: Transaction, slot: Slot, seconds: float | None, event: str | None) -> Step:
        """Record the wait if it is new, and end it if its time or its event has come."""
        self.require_forward(tx)
        run, wait_id = self.run, step_id(self.run.id, slot.seq)
        step = tx.read(queries.step(wait_id)) or tx.add_step(
            Step(
                *(0, wait_id, run.id, slot.seq, run.server, run.target, run.tenant, run.actor),
                *("sleep" if event is None else "wait_for_event", slot.name, "wait", "started", tx.now, "{}"),
                detail_json=encode({"until": None if seconds is None else tx.now + seconds}),
            )
        )
        until = step.detail["until"]
        if step.status != "started":
            return step
        if event is not None and (payload := tx.take_signal(run.id, event, until)) is not None:
            return tx.move_step(step, "completed", result=payload, ended_at=tx.now)
        if until is None or until > tx.now:
            return step
        if event is None:
            return tx.move_step(step, "completed", result="null", ended_at=tx.now)
        detail = step.detail_with(error=f"no event {event!r} came in time", error_type="TimeoutError")
        return tx.move_step(step, "failed", ended_at=tx.now, detail_json=detail)

    async def _rest(self, slot: Slot, wake_at: float | None) -> bool:
        """Wait a little while another branch works; park once none does. False once the body is stopped."""
        self._idle[slot.seq] = wake_at
        started = self.started
        if not self._sequential:
            await asyncio.wait([self._stop], timeout=_POLL_SECONDS)
        if slot.reply.cancelled():  # the body stopped waiting for it, as the loser of a race
            self.going.pop(slot.seq, None)
            del self._idle[slot.seq]
            return False
        if self.started == started and self.going.keys() <= self._idle.keys():
            self._halt(Parked(min((at for at in self._idle.values() if at is not None), default=None)))
        del self._idle[slot.seq]
        return not self._stop.done()


def _rebuild_error(action: Action | None, step: Step) -> Exception:
    """The refusal that the body first met, so that its `except` clauses choose as they did."""
    name, text = step.detail.get("error_type", ""), step.detail.get("error") or ""
    kinds: list[type[BaseException]] = [
        Refused,
        TimeoutError,
        *(action.refusals if action else ()),
        Exception,
    ]
    for kind in kinds:  # grows as it goes
        if kind.__qualname__ == name and issubclass(kind, Exception):
            error = kind.__new__(kind)
            error.args = (text.removeprefix(f"{kind.__name__}: "),)
            return error
        kinds += type.__subclasses__(kind)
    return Refused(text)
