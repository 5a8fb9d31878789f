"""Undoing one step, without overwriting anyone's later edit and without doing it twice."""

from collections.abc import Collection
from typing import Any, Literal

from sagaflow_mcp.engine import hooks, later_work, observing, settling
from sagaflow_mcp.engine.core import Engine, Patience
from sagaflow_mcp.engine.turns import TakeTurn, wait_out
from sagaflow_mcp.engine.work import State, Work
from sagaflow_mcp.journal.transaction import Stale, Transaction
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import IN_FLIGHT, Attempt, Run, Step, StepStatus, Undo
from sagaflow_mcp.model.settings import Retry

Trouble = Literal["conflict", "refused", "unknown"]
Verdict = tuple[Trouble, str] | Literal["undo", "undone"]
_DEFAULT_RETRY = Retry(attempts=3)
_ATTEMPTS_KEPT = 50


async def undo_step(engine: Engine, run: Run, step: Step) -> str | None:
    """Undo a step for `run`. Returns why it still stands, or None if it does not."""
    while True:
        if step.status in IN_FLIGHT:
            step = await wait_out(engine, step, Patience(engine))
        try:
            if step.status == "unknown":
                step = await settling.settle(engine, step)
            if step.status in IN_FLIGHT:
                continue  # its owner is alive, and start order forbids going past it
            if not step.stands:
                return None
            undo = step.detail.get("undo", {})
            if undo.get("run_id") == run.id and undo.get("trouble") not in (None, "interrupted"):
                return undo.get("reason")  # before a restart this run went past it, so it cannot go back
            reversal = await Reversal.prepare(engine, run, step)
            if isinstance(reversal, str):
                return reversal
            turn = reversal.work.action.turn_for(step.resource)
            async with TakeTurn(engine, turn, step.tenant, f"the undo of step {step.id}"):
                with observing.span("undo", step.name, run.id, step.id) as span:
                    reason = await reversal.carry_out()
                    observing.note_status(span, reversal.step.status)
                return reason
        except Stale:
            step = await engine.step(step.id)
        except SagaFlowError as error:
            if error.code != "in_progress":
                raise
            return error.message


class Reversal:
    """One step's undo, made ready: `verdict` says what it would do, and `carry_out` does it."""

    def __init__(self, work: Work, run: Run, step: Step, result: Any, after: State | None) -> None:
        self.work, self.run, self.step, self.result, self.after = work, run, step, result, after
        asked, earlier = run.detail, step.detail.get("undo", {})
        work.context.idempotency_key, work.context.cause = f"{step.id}:undo", asked.get("cause")
        self.force = asked.get("force", False)
        self.undo = Undo(run_id=run.id, by=asked.get("by"), attempts=earlier.get("attempts", []))
        if found := earlier.get("found"):
            self.undo["found"] = found

    @classmethod
    async def prepare(cls, engine: Engine, run: Run, step: Step) -> Reversal | str:
        """What undoing the step takes, or why it cannot be undone."""
        if step.status == "unknown":
            return f"its outcome is unknown, so a person must decide: sagaflow-mcp resolve {step.id}"
        if not step.undoable or step.result is None:
            return step.detail.get("note") or "it cannot be undone"
        # The run is this server's: it has the step's target, or a person has moved it to this one.
        action = hooks.action_of(engine, step._replace(target=run.target))
        if action is None or action.undo is None:
            if "origin" in step.detail:
                return "its undo lived only in a closure, which this process does not have and could not replay"
            return f"this server no longer has an undo for {step.tool}"
        try:
            work = await Work.of(engine, action, step)
            result = hooks.live_result(engine, step)
            if result is hooks.NO_VALUE:
                data = await engine.value(step.result)
                work.note_secrets(data)
                result = action.results.load(data)
            after = await work.stored_state(step.state_after)
        except JournalError:  # it will be back, and the undo goes on then
            raise
        except Exception as error:
            said = error.message if isinstance(error, SagaFlowError) else type(error).__name__
            return f"its record no longer fits {step.tool} ({said})"
        return cls(work, run, step, result, after)

    @property
    def _changed_state(self) -> bool:
        before = self.work.before
        return before is not None and self.after is not None and not before.same(self.after)

    @property
    def _may_yet_show(self) -> bool:
        """An undo that returned, timed out or lost its lease may be on its way, whatever `state` shows now."""
        return self.step.detail.get("lease_lost", False) or any(
            one["outcome"] == "undone" or (one["outcome"] == "unknown" and "Timeout" in str(one["error"]).split(":")[0])
            for one in self.undo["attempts"]
        )

    async def verdict(self, now: State | None, going_first: Collection[str] = ()) -> Verdict:
        """What to do, given what `state` shows. In a preview, `going_first` are the steps undone before this one."""
        work, action, step = self.work, self.work.action, self.step
        if now is not None and not now.same(self.after) and not work.engine.is_mine(step):
            # It may never have been done here, so nothing here may be called undone or be overwritten.
            why = "conflict: under this other target `state` does not show what the step left, so nothing was touched"
            return "unknown" if step.undo_in_doubt else "conflict", why
        if now is not None and self._changed_state and now.same(self.work.before):
            later = not step.undo_in_doubt and await later_work.that_left(work, step, step.state_before, going_first)
            return _comes_first(later, "changed it back") if later else "undone"
        as_left = now is not None and self._changed_state and now.same(self.after)
        if step.undo_in_doubt and not ((as_left and not self._may_yet_show) or action.undo_retry_safe):
            return "unknown", self._in_doubt("a second one could do harm")
        may_be_anothers = as_left and not step.undo_in_doubt and not self.force
        if later := may_be_anothers and await later_work.that_left(work, step, step.state_after, going_first):
            return _comes_first(later, "left the same value")
        if action.state is None or (now is not None and now.same(self.after)) or (self.force and now):
            return "undo"
        if now is None:
            return (
                "unknown" if step.undo_in_doubt else "refused",
                "its `state` could not be read, so nothing was touched",
            )
        what = "it was changed after this step"
        if self.after is None or ("resolved" in step.detail and not self._changed_state):
            what = "what it left was never recorded"
        trouble: Trouble = "unknown" if step.undo_in_doubt else "conflict"
        return trouble, f"conflict: {what}, so nothing was touched. Only a person can force the undo"

    def _in_doubt(self, detail: str) -> str:
        return (
            f"its undo may or may not have happened ({detail}), so a person must decide: "
            f"sagaflow-mcp resolve {self.step.id}"
        )

    async def carry_out(self) -> str | None:
        work, engine, action = self.work, self.work.engine, self.work.action
        now = await work.try_state()
        verdict = await self.verdict(now)
        if verdict == "undone":
            return await self._end("undone")
        if now is not None and not now.same(self.after) and not (self.step.undo_in_doubt and "found" in self.undo):
            self.undo["found"] = now.text
        if verdict != "undo":
            return await self._end("undo_failed", *verdict)
        in_doubt = self.step.undo_in_doubt
        await self._save("undoing", sync=True)
        retry = action.undo_retry or max(action.retry or _DEFAULT_RETRY, _DEFAULT_RETRY, key=_attempts)
        assert action.undo is not None
        while True:
            try:
                await work.call(action.undo, self.result)
            except Exception as error:
                refused, said = action.is_refusal(error), work.describe(error)
            else:
                self._note("undone", None)
                return await self._confirm()
            self._note("failed" if refused else "unknown", said)
            latest = await work.try_state()
            if latest is not None and now is not None and not now.same(work.before) and latest.same(work.before):
                return await self._end("undone")
            unmoved = now is not None and now.same(latest)
            shown_not_undone = unmoved and now is not None and not now.same(work.before) and not self._may_yet_show
            in_doubt = (in_doubt or not refused) and not shown_not_undone
            safe = (action.undo_retry_safe or not in_doubt) and (action.state is None or unmoved)
            if safe and retry.allows_another(work.context.attempt):
                await engine.clock.sleep(retry.pause(work.context.attempt, engine.config.chance.random()))
                work.context.attempt += 1
                if (now is None or now.same(await work.try_state())) and await engine.still_holds(self.step):
                    continue
            if in_doubt:
                return await self._end("undo_failed", "unknown", self._in_doubt(said))
            return await self._end("undo_failed", "refused", f"its undo failed and can be asked for again: {said}")

    async def _confirm(self) -> str | None:
        before = self.work.before
        if before is None or before.same(await self.work.try_state()):
            return await self._end("undone")
        # It ran, so it must not be run again blindly.
        return await self._end("undo_failed", "unknown", self._in_doubt("it ran, but `state` is not as it was before"))

    def _note(self, outcome: str, error: str | None) -> None:
        attempt = Attempt(at=self.work.engine.clock.now(), outcome=outcome, error=error)
        self.undo["attempts"] = [*self.undo["attempts"], attempt][-_ATTEMPTS_KEPT:]

    async def _end(self, status: StepStatus, trouble: Trouble | None = None, reason: str | None = None) -> str | None:
        self.undo["trouble"], self.undo["reason"] = trouble, reason
        await self._save(status, sync=False)  # whatever follows it is synced before anyone is answered
        return reason

    async def _save(self, status: StepStatus, *, sync: bool) -> None:
        step, engine, undo = self.step, self.work.engine, self.undo
        ran = step.status == "undoing"

        def move(tx: Transaction, latest: Step) -> Step:
            detail = latest.detail_with(undo={**undo, "at": tx.now})
            owner = engine.owner.id if status == "undoing" else None
            told_at = None if status == "undone" else step.told_at
            moved = tx.move_step(latest, status, owner=owner, told_at=told_at, detail_json=detail)
            tx.keep_blobs(step.id, undo.get("found"))
            return moved

        def decide(tx: Transaction) -> Step:
            if tx.step(step.id) != step:
                raise Stale(step.id)
            return move(tx, step)

        def record(tx: Transaction) -> Step:
            tx.note_write(step)
            try:
                return move(tx, step)
            except Stale:  # it was taken for cut off, and this outcome settles that doubt
                if not (latest := tx.step(step.id)).undo_in_doubt:
                    raise
                return move(tx, latest)

        if ran and status == "undone":  # it shares the commit that comes next, which precedes any other hook
            engine.journal.write(record, sync=False, keep=True)
            self.step = step._replace(status=status)
            return
        try:
            self.step = await engine.write(record if ran else decide, sync=sync, keep=ran)
        except JournalError:
            if status == "undoing":
                owner = engine.owner.id
                engine.journal.write(lambda tx: _take_back(tx, step, self.run, owner), sync=False, keep=True)
            raise


def _comes_first(later: str, what_it_did: str) -> Verdict:
    return "conflict", f"conflict: the later step {later} {what_it_did} and still stands. Undo that first"


def _take_back(tx: Transaction, step: Step, run: Run, owner: str) -> None:
    """A commit that reported a fault may still be on disk. The undo that it announced never ran."""
    latest = tx.step(step.id)
    if latest.status == "undoing" and latest.owner == owner and latest.detail["undo"]["run_id"] == run.id:
        failed = tx.move_step(latest, "undo_failed", owner=None, detail_json=step.detail_json)
        tx.move_step(failed, step.status)


def _attempts(retry: Retry) -> float:
    return float("inf") if retry.attempts is None else retry.attempts
