"""Transactions on a run's course: closing it with its events, deciding to unwind, waking it."""

from collections.abc import Iterable, Sequence

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import IN_FLIGHT, PENDING, Event, Run, RunStatus, Step, StepStatus
from sagaflow_mcp.model.values import encode

PYTHON_SAGAS = ("inline", "durable")


def steps_in_play(tx: Transaction, run: Run) -> list[Step]:
    """A run's own steps in their order, or those that an undo run was given."""
    if run.kind != "undo":
        return tx.read(queries.steps_of(run.id))
    return [step for query in queries.in_chunks(queries.steps, run.detail["steps"]) for step in tx.read(query)]


def close(
    tx: Transaction,
    run: Run,
    status: RunStatus,
    steps: Iterable[Step] = (),
    *,
    flag: str | None = None,
    detail_json: str | None = None,
) -> Run:
    """End a run, and queue its events: what its `steps` announce if it completed, then its ending."""
    run = tx.update_run(
        run,
        status=status,
        ended_at=tx.now,
        owner=None,
        wake_at=None,
        flag=flag,
        detail_json=detail_json or run.detail_json,
    )
    ending: dict[str, object] = {"run_id": run.id, "name": run.name, "outcome": status}
    detail = run.detail
    if report := detail.get("report"):
        ending["undone"], ending["standing"] = report["undone"], [one["step_id"] for one in report["standing"]]
    if status == "completed":
        announcing = [step for step in steps if step.detail_json and step.status == "completed"]
        announcing.sort(key=lambda step: step.kind == "saga")  # a saga speaks after its steps
        announced = [one for step in announcing for one in step.detail.get("announce", ())]
        for number, (event_type, data) in enumerate(announced, 1):
            add_event(tx, run, f"{run.id}:{number:05}", event_type, data)
    else:
        ending["error"] = detail.get("cause") or flag or ""
    add_event(tx, run, f"{run.id}:{status}", f"saga.{status}", ending)
    return run


def add_event(tx: Transaction, run: Run, event_id: str, event_type: str, data: object) -> None:
    tx.add_event(Event(run.server, event_id, run.id, run.tenant, run.actor, event_type, tx.now, encode(data)))


def wake(tx: Transaction, run: Run) -> Run:
    return tx.update_run(run, wake_at=tx.now) if run.is_open else run


def withdraw(tx: Transaction, run: Run, why: str) -> None:
    for step in tx.read(queries.unsettled_steps_of(run.id)):
        if step.status in PENDING or step.kind == "wait":
            tx.move_step(step, "withdrawn", ended_at=tx.now, detail_json=step.detail_with(error=why))


def begin_unwind(
    tx: Transaction,
    run: Run,
    cause: str,
    *,
    failed_step: str | None = None,
    by: str | None = None,
    cancelled: bool = False,
) -> Run:
    """From here on the run never goes forward. The first cause is the one that is kept."""
    if not run.goes_forward:
        return run
    withdraw(tx, run, f"its run is being undone: {cause}")
    detail = run.detail_with(cause=cause, failed_step=failed_step, by=by, cancelled=cancelled)
    return tx.update_run(run, phase="unwinding", wake_at=tx.now, detail_json=detail)


def abandon(tx: Transaction, run: Run, why: str) -> Run:
    """Close a saga as failed and leave its work standing: nothing is reversed behind anyone's back."""
    withdraw(tx, run, why)
    steps = tx.read(queries.steps_of(run.id))
    flag = why if any(step.stands for step in steps) else None
    run = close(tx, run, "failed", flag=flag, detail_json=run.detail_with(cause=why))
    refresh(tx, run, steps)
    return run


def unwinds_on_failure(run: Run) -> bool:
    return run.kind != "call" and run.detail.get("on_failure") != "keep"


def follow_outcome(tx: Transaction, step: Step) -> Run:
    """What a step's outcome means for its run, in the transaction that records the outcome."""
    run = tx.run(step.run_id)
    if not run.is_open:
        refresh(tx, run)
        return run
    if not run.goes_forward or step.status in IN_FLIGHT:  # an outcome written late finds it being settled
        return run
    if run.kind == "call" and step.status != "unknown":
        return close(tx, run, "completed" if step.status == "completed" else "compensated", [step])
    if run.kind in PYTHON_SAGAS and run.phase == "open":
        return wake(tx, run)  # its body decides
    if step.status in ("failed", "unknown"):
        cause = f"{step.name} {'failed' if step.status == 'failed' else 'has an unknown outcome'}"
        cause += f": {step.detail.get('error')}"
        if unwinds_on_failure(run):
            return begin_unwind(tx, run, cause, failed_step=step.name)
        if run.phase == "committed" and step.status == "failed":
            return abandon(tx, run, cause)
    due = step.status == "unknown" or run.phase == "committed"
    return tx.update_run(run, touched_at=tx.now, wake_at=tx.now if due else run.wake_at)


def refresh(tx: Transaction, run: Run, steps: list[Step] | None = None) -> None:
    """After a closed run's steps change: mirror them in a saga's own call, in `steps` too, and drop a met flag."""
    if run.is_open or (run.kind not in PYTHON_SAGAS and run.flag is None):
        return
    steps = steps or tx.read(queries.steps_of(run.id))
    if run.flag and not any(step.stands for step in steps):
        tx.update_run(run, flag=None)
    if run.kind in PYTHON_SAGAS:
        steps[0] = _mirror(tx, run, steps[0], [step for step in steps if step.is_write])


def _mirror(tx: Transaction, run: Run, head: Step, writes: Sequence[Step]) -> Step:
    """The repeat table sees only the saga's own call, so that row must say whether anything stands."""
    undos = [step.detail["undo"] for step in writes if step.status == "undone"]
    person = next((undo for undo in undos if undo.get("by")), None)
    detail = head.detail
    status: StepStatus
    if any(step.stands for step in writes):
        if run.status == "completed" and not undos:
            return head
        doubt = any(step.status == "unknown" or step.undo_in_doubt for step in writes)
        status, detail["undo"] = "unknown" if doubt else "undo_failed", {"reason": "some of its steps stand"}
    elif rejected := next((step for step in writes if step.status == "rejected"), None):
        status, detail["decision"] = "rejected", rejected.detail["decision"]
    elif run.status == "completed" or person:
        if not undos:
            return head
        latest = person or undos[0]
        status, detail["undo"] = "undone", {"by": latest.get("by"), "at": latest["at"], "reason": None}
    else:
        status = "failed"
    if run.status != "completed":
        detail["error"] = run.detail.get("cause")
    if status == head.status:
        return head
    ended_at = head.ended_at or tx.now
    return tx.move_step(head, status, owner=None, ended_at=ended_at, told_at=None, detail_json=encode(detail))
