"""Undoing a run's steps in reverse start order, and closing it with what still stands."""

from sagaflow_mcp.engine import closing, hooks, sagas
from sagaflow_mcp.engine.action import Action
from sagaflow_mcp.engine.core import Engine, Patience
from sagaflow_mcp.engine.turns import wait_out
from sagaflow_mcp.engine.undoing import Reversal, undo_step
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import IN_FLIGHT, Closed, Report, Run, RunStatus, Standing, Step, report_of
from sagaflow_mcp.model.values import encode


def covered(tx: Transaction, run: Run) -> list[Step]:
    """The writes that a run reverses, latest first: its own, or those that an undo run was given."""
    return _latest_first(closing.steps_in_play(tx, run))


def _latest_first(steps: list[Step]) -> list[Step]:
    return sorted((step for step in steps if step.is_write), key=lambda step: step.start_order, reverse=True)


async def unwind(engine: Engine, run: Run, writes: list[Step]) -> Closed | None:
    """Undo the `writes` that a run covers, and return it closed. A preview returns nothing."""
    steps = [step for step in writes if step.stands]
    for run_id in {step.run_id for step in steps if "origin" in step.detail and not hooks.action_of(engine, step)}:
        await sagas.recall(engine, await engine.run(run_id))
    # Each step's undo reads the run's detail, and must not parse the ids of all the others to do so.
    brief = run._replace(detail_json=run.detail_with(steps=[], then=[])) if run.kind == "undo" else run
    if brief.detail.get("preview"):
        report = await _preview(engine, brief, steps)
        await engine.journal.write(lambda tx: _keep_preview(tx, run, report), sync=False)
        return None
    for step in steps:
        while step.status in IN_FLIGHT:
            step = await wait_out(engine, step, Patience(engine))
    reasons: dict[str, str] = {}
    blockers: dict[str | None, str] = {}
    for step in steps:
        if reason := _held_back(step, blockers) or await undo_step(engine, brief, step):
            reasons[step.id] = reason
            _block(step, blockers)
    return await engine.write(lambda tx: _close(tx, tx.run(run.id), reasons), keep=True)


def _held_back(step: Step, blockers: dict[str | None, str]) -> str | None:
    blocker = blockers.get(step.resource)
    return blocker and f"the later step {blocker} on {step.resource} still stands"


def _block(step: Step, blockers: dict[str | None, str]) -> None:
    if step.resource is not None:
        blockers.setdefault(step.resource, step.id)


def _close(tx: Transaction, run: Run, reasons: dict[str, str]) -> Closed:
    rows = closing.steps_in_play(tx, run)
    if not run.is_open:
        return Closed(run, rows)
    steps = _latest_first(rows)
    report, detail = report_of(steps, reasons), run.detail
    standing = report["standing"]
    status: RunStatus = "cancelled" if detail.get("cancelled") else "compensated"
    if run.kind == "undo":
        status = "completed"
    flag = "not all of it could be undone" if standing and run.kind != "undo" else None
    detail["report"] = report
    run = closing.close(tx, run, "failed" if standing else status, flag=flag, detail_json=encode(detail))
    closing.refresh(tx, run, rows)
    waiting = set(detail.get("then", ()))
    for other in map(tx.run, {step.run_id for step in steps} - {run.id}):
        closing.refresh(tx, other)
        if other.id in waiting or other.goes_forward:  # a committed saga stands still while a step is being undone
            closing.wake(tx, other)
    return Closed(run, rows)


async def _preview(engine: Engine, run: Run, steps: list[Step]) -> Report:
    report = Report(undone=[], standing=[])
    blockers: dict[str | None, str] = {}
    # What `state` would show once the later steps are undone, by what it shows now.
    would_show: dict[tuple[str, str], Reversal] = {}
    undone_through: set[Action] = set()
    going_first: set[str] = set()
    for step in steps:
        reason = _held_back(step, blockers) or ("it is still running" if step.status in IN_FLIGHT else None)
        reversal = reason or await Reversal.prepare(engine, run, step)
        if not isinstance(reversal, str):
            now = await reversal.work.try_state()
            place = (step.resource or step.tool, now.canonical if now else "")
            later = would_show.get(place)
            if later is not None and (step.resource or (later.work.before and later.work.before.same(reversal.after))):
                now = later.work.before
            verdict = await reversal.verdict(now, going_first)
            if isinstance(verdict, str):
                would_show[place] = reversal
                undone_through.add(reversal.work.action)
                going_first.add(step.id)
                report["undone"].append(step.id)
                continue
            if verdict[0] == "conflict" and _may_be_explained(reversal, undone_through):
                reason = f"{verdict[1]}. If only later steps of this undo changed it, it will be undone after them"
                report["standing"].append(Standing(step_id=step.id, reason=reason, uncertain=True))
                continue
            reversal = verdict[1]
        report["standing"].append(Standing(step_id=step.id, reason=reversal))
        _block(step, blockers)
    return report


def _may_be_explained(reversal: Reversal, later: set[Action]) -> bool:
    """Whether later steps may have changed this one's `state` in a way that their own records do not show."""
    action = reversal.work.action
    return any(
        (action.turn is not None and other.turn == action.turn)
        or (other is not action and (action.resource is None or other.resource is None))
        for other in later
    )


def _keep_preview(tx: Transaction, run: Run, report: Report) -> None:
    """A preview changes nothing, so it has no event, and whoever asked removes it."""
    if tx.read(queries.run(run.id)) is not None:
        detail = run.detail_with(report=report)
        tx.update_run(run, status="completed", ended_at=tx.now, owner=None, wake_at=None, detail_json=detail)
