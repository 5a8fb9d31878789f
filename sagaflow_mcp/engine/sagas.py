"""Running a Python saga's body to its end, and recording that end."""

import asyncio
from typing import Any

from sagaflow_mcp.engine import closing, current, effects, observing
from sagaflow_mcp.engine.body import Body
from sagaflow_mcp.engine.core import Engine, Patience
from sagaflow_mcp.engine.durable import Drifted, DurableBody, Parked
from sagaflow_mcp.engine.turns import wait_on
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Closed, Run, Step

# A changed body is tried again, less and less often, so that a run goes on once its code is restored.
_DRIFT_RETRY_SECONDS = (2.0, 600.0)


async def play(body: Body, work: Work, head: Step) -> tuple[Step, Run, Any, BaseException | None]:
    """Run a body, then close its run, commit it to wait for approvals, or decide to unwind it."""
    engine = body.engine
    token = current.scope.set(current.Scope(head.tenant, head.actor, current.scope.get().bindings))
    with observing.span("run", head.tool, head.run_id) as span:
        outcome = effects.Outcome("completed")
        error: BaseException | None = None
        try:
            outcome = await body.outcome_of(work, await body.play(work.arguments))
        except BaseException as raised:
            if engine.is_interruption(raised):
                raise
            error = raised if isinstance(raised, Parked | Drifted) else body.blame(raised)
        finally:
            current.scope.reset(token)
        if isinstance(error, Parked | Drifted):
            await body.settle()
            stopped = error
            run = await engine.journal.write(lambda tx: _put_away(tx, engine, head.run_id, stopped), keep=True)
        elif error is not None:
            cause = work.describe(error)
            cause = f"{body.failed_step} failed: {cause}" if body.failed_step else cause
            # The decision is on disk before anything is undone, and stops steps that have not begun.
            run = await body.record(lambda tx: _give_up(tx, body, cause), sync=False)
        else:
            if body.nested_announcements:
                outcome.detail["announce"] = body.nested_announcements + outcome.detail.get("announce", [])
            head, run = await body.record(lambda tx: _finish(tx, body, head, outcome), sync=True)
        observing.note_status(span, run.status if run.goes_forward or not run.is_open else "failed")
    return head, run, outcome.value, error


def _give_up(tx: Transaction, body: Body, cause: str) -> Run:
    run = tx.run(body.run.id)
    if run.owner != body.engine.owner.id:
        return run
    return closing.begin_unwind(tx, run, cause, failed_step=body.failed_step)


def _finish(tx: Transaction, body: Body, head: Step, outcome: effects.Outcome) -> tuple[Step, Run]:
    if not tx.read(queries.goes_forward(head.run_id, body.engine.owner.id)):
        return head, tx.run(head.run_id)
    run = body.run if body.run.kind == "inline" else tx.run(head.run_id)  # an inline run is as it was opened
    detail = head.detail_with(**outcome.detail) if outcome.detail else head.detail_json
    if body.has_proposals:
        head = tx.move_step(head, "started", result=outcome.result, detail_json=detail)
        return head, tx.update_run(run, phase="committed", wake_at=tx.now)
    if run.kind == "durable":
        closing.withdraw(tx, run, "its saga ended without it")
    told_at = tx.now if body.has_caller() else None
    head = tx.move_step(
        head,
        "completed",
        result=outcome.result,
        undoable=1,
        ended_at=tx.now,
        told_at=told_at,
        detail_json=detail,
    )
    tx.note_write(head, by_id=body.is_compared)
    return head, closing.close(tx, run, "completed", [*sorted(body.announcing, key=lambda s: s.seq), head])


def _put_away(tx: Transaction, engine: Engine, run_id: str, why: Parked | Drifted) -> Run:
    run = tx.run(run_id)
    if not run.goes_forward or run.owner != engine.owner.id:
        return run
    if isinstance(why, Drifted):
        flag = (
            f"its saga's body no longer does what it did ({why}): its code changed, or it depends on a clock, "
            "a random value, the order of a set, or what a step changed in memory. Restore the code, or cancel the run"
        )
        since = run.touched_at if run.flag else tx.now
        soonest, latest = _DRIFT_RETRY_SECONDS
        wake_at: float | None = tx.now + min(max(tx.now - since, soonest), latest)
        return tx.update_run(run, owner=None, touched_at=since, wake_at=wake_at, flag=flag)
    # A wake-up that came while the body was running is not lost.
    wake_at = min((at for at in (run.wake_at, why.wake_at) if at is not None), default=None)
    return tx.update_run(run, owner=None, wake_at=wake_at, flag=None)


async def past_its_body(engine: Engine, run_id: str, patience: Patience) -> Run:
    """A run once no inline body is taking its steps, or as it is when patience runs out."""
    while True:
        run = await engine.run(run_id)
        if run.kind != "inline" or run.phase != "open" or run.owner is None or patience.left <= 0:
            return run
        await wait_on(engine, run.owner, run_id, patience)


async def _durable(engine: Engine, run: Run, *, recalling: bool) -> tuple[DurableBody, Work, Step]:
    steps = await engine.journal.read(queries.steps_of(run.id))
    saga = engine.actions[run.name]
    work = await Work.of(engine, saga, steps[0])
    return DurableBody(engine, run, saga, steps, recalling=recalling), work, steps[0]


async def resume(engine: Engine, run: Run) -> Closed | None:
    try:
        body, work, head = await _durable(engine, run, recalling=False)
    except Exception as error:
        if getattr(error, "code", None) != "invalid_arguments":
            raise
        drifted = Drifted("its input no longer fits")
        await engine.journal.write(lambda tx: _put_away(tx, engine, run.id, drifted))
        return None
    run = (await play(body, work, head))[1]
    if run.is_open and run.owner is None:
        engine.closures.pop(run.id, None)
    return None if run.is_open else Closed(run)


async def recall(engine: Engine, run: Run) -> None:
    """Replay a durable body only as far as its record goes, to get back the undos in its closures."""
    if run.kind == "durable" and run.name in engine.actions:
        try:
            body, work, _ = await _durable(engine, run, recalling=True)
            await asyncio.wait_for(body.play(work.arguments), engine.limits.wait)
        except JournalError:  # it will be back, and the undo goes on then
            raise
        except Exception:
            return
