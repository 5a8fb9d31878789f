"""Freeing the work of a process that is gone. Any process may do this: it needs no tools."""

from sagaflow_mcp.engine import closing
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.later_steps import later_write
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import Owner, Run

_DIED = "the process that was running it ended before it could record the outcome"
_CUT_OFF = "the replica that was running it lost its lease before it could record the outcome"


async def reap(engine: Engine, only: str | None = None) -> bool:
    """Free the work of every owner that is gone, or of one. Says whether there was any such owner."""
    owners = engine.journal.driver.owners
    gone = [
        owner
        for owner in await engine.journal.read(queries.owners())
        if only in (None, owner.id) and owners.is_gone(owner)
    ]
    for owner in gone:
        await release(engine, owner, lease_lost=engine.journal.shared is not None)
    return bool(gone)


async def release(engine: Engine, owner: Owner, *, lease_lost: bool = False) -> None:
    await engine.journal.write(lambda tx: _free(tx, owner, engine.limits.recovery_attempts, lease_lost), sync=False)
    engine.journal.driver.owners.release(owner)


def _free(tx: Transaction, owner: Owner, attempts: int, lease_lost: bool) -> None:
    why = _CUT_OFF if lease_lost else _DIED
    if not tx.remove_owner(owner.id):
        return
    for step in tx.read(queries.steps_owned_by(owner.id)):
        if lease_lost:
            step = step._replace(detail_json=step.detail_with(lease_lost=True))
        if step.status == "undoing":
            undo = step.detail["undo"]
            undo["trouble"], undo["reason"] = "interrupted", f"its undo may or may not have happened: {why}"
            tx.move_step(step, "undo_failed", owner=None, detail_json=step.detail_with(undo=undo))
        else:
            detail = step.detail_with(error=why, interrupted=True)
            tx.move_step(step, "unknown", owner=None, detail_json=detail)
        if step.is_write:
            tx.note_write(step, by_id=not tx.read(later_write(step)))
        # A run that is unwinding is handed on below, or is due already, or waits for an undo that spans several.
        if (run := tx.run(step.run_id)).goes_forward:
            closing.wake(tx, run)
    for run in tx.read(queries.runs_owned_by(owner)):
        _hand_on(tx, run, attempts)


def _hand_on(tx: Transaction, run: Run, attempts: int) -> None:
    """Work that keeps killing its process without getting further is left for a person."""
    steps = closing.steps_in_play(tx, run)
    progress = sum({"completed": 1, "failed": 1, "undone": 2}.get(step.status, 0) for step in steps)
    crashes, progress_then = run.detail.get("crashes", (0, -1))
    crashes = crashes + 1 if progress == progress_then else 1
    detail = run.detail_with(crashes=(crashes, progress))
    if crashes > 2 * attempts:
        flag = f"its process ended {crashes} times at the same point, so it is no longer taken up"
        tx.update_run(run, owner=None, wake_at=None, flag=flag, detail_json=detail)
    else:
        tx.update_run(run, owner=None, wake_at=tx.now, detail_json=detail)
