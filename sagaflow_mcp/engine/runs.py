"""Driving a run: whoever owns it does the next thing that its rows call for, until it must wait."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, cast

from sagaflow_mcp.engine import closing, hooks, intents, proposals, sagas, settling, takeover, unwinding
from sagaflow_mcp.engine.core import Engine, Patience
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import IN_FLIGHT, PENDING, Closed, Run, Step, step_id

Move = Callable[[], Awaitable[object]]
_LOOK_AGAIN_SECONDS = 0.5
_SETTLE_PAUSE_SECONDS = 2.0


def drive(engine: Engine, run_id: str) -> asyncio.Task[Closed | None]:
    """The task that drives a run in this process."""
    task = engine.driving.get(run_id)
    if task is None or task.done():  # one that was cancelled before it began is still listed
        task = engine.driving[run_id] = engine.spawn(_drive(engine, run_id, None))
    return task


async def drive_here(engine: Engine, run_id: str, first: Coroutine[Any, Any, bool]) -> Closed | None:
    """Drive a new run in the engine's task that opened it. `first` says whether it leaves anything to do."""
    while (other := engine.driving.get(run_id)) and not other.done():  # it was stopped as soon as it could be seen
        await asyncio.wait([other])
    engine.driving[run_id] = cast("asyncio.Task[Closed | None]", asyncio.current_task())
    return await _drive(engine, run_id, first)


async def _drive(engine: Engine, run_id: str, first: Coroutine[Any, Any, bool] | None) -> Closed | None:
    """Returns the run if one of its moves closed it."""
    try:
        if first is not None and not await first:
            return None
        tried: set[str] = set()
        while move := await engine.write(partial(_next_move, engine, run_id, tried), sync=False):
            tried.add(move[0])
            if isinstance(moved := await move[1](), Closed):
                return moved
        return None
    except Exception:
        with suppress(JournalError):
            engine.journal.write(partial(_let_go, engine, run_id), sync=False, keep=True)
        raise
    finally:
        del engine.driving[run_id]


def _let_go(engine: Engine, run_id: str, tx: Transaction) -> None:
    run = tx.read(queries.run(run_id))
    if run is not None and run.is_open and run.owner == engine.owner.id and run_id not in engine.driving:
        tx.update_run(run, owner=None, wake_at=tx.now + _LOOK_AGAIN_SECONDS)


def can_drive(engine: Engine, run: Run) -> bool:
    return engine.is_mine(run) and (run.kind not in closing.PYTHON_SAGAS or run.name in engine.actions)


def _next_move(engine: Engine, run_id: str, tried: set[str], tx: Transaction) -> tuple[str, Move] | None:
    """Take the run and say what to do with it; or let it go, with the time when it next needs a look."""
    run = tx.read(queries.run(run_id))
    if run is None or not run.is_open or run.owner not in (None, engine.owner.id) or not can_drive(engine, run):
        return None
    if run.kind == "inline" and run.phase == "open":
        run = closing.begin_unwind(tx, run, "its process ended before the saga did")
    if run.goes_forward and run.kind != "undo":
        plan = _plan(engine, tx, run, tried)
        if isinstance(plan, tuple):
            tx.update_run(run, owner=engine.owner.id, wake_at=None)
            return plan
        run = tx.run(run_id)  # planning may have closed it, or decided to unwind it
        if run.goes_forward:
            tx.update_run(run, owner=None, wake_at=plan)
        if run.goes_forward or not run.is_open:
            return None
    if run.owner is None:
        run = tx.update_run(run, owner=engine.owner.id, wake_at=None)
    return "unwind", partial(unwinding.unwind, engine, run, unwinding.covered(tx, run))


def _plan(engine: Engine, tx: Transaction, run: Run, tried: set[str]) -> tuple[str, Move] | float | None:
    """For a run that goes forward: its next move with a name for `tried`, or the time to look again."""
    steps = [step for step in tx.read(queries.next_in_line(run.id)) if step.is_write]
    if overdue := next((step for step in steps if proposals.is_overdue(step, tx.now)), None):
        proposals.expire(tx, overdue)
        return None
    if run.kind == "durable":
        # One that is ours already was taken by a commit that then reported a fault, and has lost its time.
        due = run.owner is not None or (run.wake_at is not None and run.wake_at <= tx.now)
        return ("resume", partial(sagas.resume, engine, run)) if due else run.wake_at
    wake_times = [step.detail["proposal"]["expires_at"] for step in steps if step.status in PENDING]
    for step in (step for step in steps if step.status == "unknown"):
        settles = step.detail.get("settles", 0)
        if settling.can_settle(hooks.action_of(engine, step)) and settles < engine.limits.recovery_attempts:
            due_at = (step.ended_at or 0) + _SETTLE_PAUSE_SECONDS * 2**settles
            if step.id not in tried and ((step.detail.get("interrupted") and not settles) or due_at <= tx.now):
                return step.id, partial(settling.settle, engine, step)
            wake_times.append(max(due_at, tx.now + _SETTLE_PAUSE_SECONDS))
        if closing.unwinds_on_failure(run):
            closing.follow_outcome(tx, step)
            return None
    if ready := _ready_to_run(run, steps):
        action = hooks.action_of(engine, ready)
        if action is not None and not tx.setting(intents.PAUSED):
            return f"run {ready.id}", partial(proposals.execute, engine, action, ready)
        wake_times.append(tx.now + _LOOK_AGAIN_SECONDS)
    if run.phase == "committed" and not steps:
        _complete(tx, run)
    elif run.kind == "agent" and run.phase == "open" and not any(_awaits_person(step) for step in steps):
        idle_at = run.touched_at + engine.limits.saga_idle
        if any(step.status in IN_FLIGHT for step in steps):
            idle_at = tx.now + engine.limits.saga_idle
        if idle_at <= tx.now:
            closing.abandon(tx, run, "the agent began this saga and never committed it")
        wake_times.append(idle_at)
    return min(wake_times, default=None)


def _awaits_person(step: Step) -> bool:
    return step.status in PENDING and step.kind == "step"


def _ready_to_run(run: Run, steps: list[Step]) -> Step | None:
    """In a saga, irreversible steps go last: after the commit, once all are approved, one at a time."""
    for step in steps:
        if step.status == "approved" and (run.kind == "call" or step.kind == "step"):
            return step
    if run.phase == "committed" and steps and all(step.status == "approved" for step in steps):
        return steps[0]
    return None


def _complete(tx: Transaction, run: Run) -> None:
    if run.kind == "inline":
        tx.note_write(tx.move_step(tx.step(step_id(run.id, 0)), "completed", undoable=1, ended_at=tx.now))
    closing.close(tx, run, "completed", tx.read(queries.steps_of(run.id)))


async def finished(engine: Engine, run_id: str, *, seconds: float | None = None) -> Run:
    """The run once it has closed, driving it here if possible; or as it is when it stops getting further."""
    patience, progress, woken = Patience(engine, seconds), 0, False
    while True:
        if (driver := engine.driving.get(run_id)) is not None:
            await asyncio.wait([driver], timeout=max(0.0, min(patience.left, engine.limits.wait)))
            if driver.done() and not driver.cancelled() and not driver.exception() and (closed := driver.result()):
                return closed.run
        run = await engine.run(run_id)
        if not run.is_open:
            return run
        if patience.left <= 0:
            if seconds is not None:
                return run
            if (undone := await engine.journal.write(partial(_count_undone, run), sync=False)) == progress:
                return run
            patience, progress = Patience(engine), undone
        due = run.wake_at is not None and run.wake_at <= engine.clock.now()
        if run.owner is None and due and can_drive(engine, run):
            await engine.ready()
            await engine.wake(run)
            if run_id in engine.driving and not woken:
                woken = True
                continue
        elif run.owner not in (None, engine.owner.id):
            await takeover.reap(engine, only=run.owner)
        await engine.changed(run_id, patience.next_pause())


def _count_undone(run: Run, tx: Transaction) -> int:
    return sum(step.status == "undone" for step in unwinding.covered(tx, run))


async def advance(engine: Engine, run_id: str) -> Run:
    """Do what can be done for a run now, waiting no longer than a caller would."""
    patience = Patience(engine)
    if (earlier := engine.driving.get(run_id)) is not None:  # it may have made its last plan already
        await asyncio.wait([earlier], timeout=patience.left)
    await asyncio.wait([drive(engine, run_id)], timeout=max(0.0, patience.left))
    return await engine.run(run_id)


def closed_error(run: Run) -> SagaFlowError:
    state = run.status if not run.is_open else "being undone" if run.phase == "unwinding" else "committed"
    cause = f" ({cause})" if (cause := run.detail.get("cause")) else ""
    return SagaFlowError(
        "run_closed",
        f"run {run.id} is {state}{cause}, so nothing was done. See it with saga_show, and use saga_begin for new work.",
    )
