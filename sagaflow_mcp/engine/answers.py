"""What a caller is told about a write: the result, or words that say what stands and what to do next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sagaflow_mcp.model import stored
from sagaflow_mcp.model.errors import Code, JournalError, Receipt, SagaError, SagaFlowError, receipt_of
from sagaflow_mcp.model.records import PENDING, Report, Run, Step, report_of, step_id
from sagaflow_mcp.model.repeats import veto
from sagaflow_mcp.model.values import clip, readable, timestamp

_STEPS_LISTED = 20


@dataclass(slots=True)
class CallResult:
    """A guarded call that was not an error. `value` means something only if `has_value`."""

    receipt: Receipt
    value: Any = None
    has_value: bool = False
    message: str = ""

    @property
    def status(self) -> str:
        return self.receipt["status"]

    @property
    def step_id(self) -> str | None:
        return self.receipt["step_id"]

    @property
    def run_id(self) -> str | None:
        return self.receipt["run_id"]

    @property
    def replayed(self) -> bool:
        return self.receipt["replayed"]

    @property
    def undoable(self) -> bool:
        return self.receipt["undoable"]


def done(step: Step, value: Any, *, has_value: bool, replayed: bool) -> CallResult:
    detail, notes = step.detail, []
    if replayed:
        notes.append(
            f"Already done at {timestamp(step.ended_at or step.at)}: this is the earlier result, and nothing ran "
            f'again. To do it again on purpose, add saga_repeat_of="{step.id}" and no used idempotency_key.'
        )
    if "edited_from" in detail:
        notes.append(f"{detail['decision']['by']} changed the arguments before approving, to {_brief(step.args)}.")
    if "note" in detail or not has_value:
        notes.append(f"It happened, but {detail.get('note', 'its result is not known')}. Do not repeat it.")
    if not step.undoable:
        notes.append("It cannot be undone.")
    return CallResult(receipt_of(step, replayed=replayed), value, has_value, " ".join(notes))


def pending(step: Step, run_kind: str, *, replayed: bool) -> CallResult:
    if step.status == "approved":
        state = "A person has approved it, and it will run by itself."
    else:
        state = (
            f"It is waiting for a person, because {step.detail['proposal']['why']}. Tell the user to decide with: "
            f"sagaflow-mcp approve {step.id}. You cannot approve it. Once approved it runs by itself"
        )
        state += " after saga_commit." if run_kind == "agent" and step.kind == "irreversible" else "."
    message = f"NOT DONE: {step.tool} has not run. {state} Do not call it again; check it with saga_show."
    return CallResult(receipt_of(step, replayed=replayed), message=message)


def saga_waiting(head: Step, proposals: list[str], value: Any, *, replayed: bool) -> CallResult:
    receipt = receipt_of(head, replayed=replayed)
    if not proposals:
        message = f"NOT DONE YET: {head.tool} has started as run {head.run_id}. Follow it with saga_show."
        return CallResult(receipt, message=message)
    receipt["status"] = "proposed"
    message = (
        f"NOT FINISHED: steps of {head.tool} that cannot be undone are waiting for a person: {_list(proposals)}. "
        "Tell the user to decide with sagaflow-mcp approve. Rejecting one undoes the rest."
    )
    return CallResult(receipt, value, head.result is not None, message)


def unsuccessful(step: Step, run: Run | None, *, replayed: bool = False) -> SagaFlowError:
    """For a step that failed, or whose outcome or whose undo's outcome is unknown."""
    said = (step.detail.get("error") or step.status).rstrip(".")
    code: Code = "outcome_unknown"
    if step.undo_in_doubt:
        message = f"step {step.id} did this, and its undo may or may not have happened. {_ask_person(step)}"
    elif step.status in ("unknown", "started"):
        message = (
            f"{step.tool} (step {step.id}) may or may not have happened: {said}. Do not assume either. "
            f"{_ask_person(step)}"
        )
        if not step.detail.get("interrupted"):
            message += (
                " (For the tool's author: if this error means that nothing changed, raise sagaflow_mcp.Refused"
                " or list it in refusals=, in the decorator or the policy.)"
            )
    else:
        code, message = "refused", f"{step.tool} did not happen: {said}. It changed nothing."
    if run is not None and run.kind != "call":
        message += f" {_aftermath(run, run.detail.get('report'))}"
    return SagaFlowError(code, message, step, replayed=replayed)


def _ask_person(step: Step) -> str:
    return f"Ask the user to check, then to run: sagaflow-mcp resolve {step.id} --applied (or --not-applied)."


def _aftermath(run: Run, report: Report | None) -> str:
    if run.goes_forward:
        return f"Saga {run.id} is still open: go on with it, or take it back with saga_undo."
    if report is None or run.is_open:
        state = "is still being undone" if run.is_open else f"closed as {run.status}"
        return f"Saga {run.id} {state}: see saga_show for what stands."
    standing = [f"{one['step_id']} ({one['reason']})" for one in report["standing"]]
    ending = "was unwound and closed" if run.phase == "unwinding" else "closed"
    return (
        f"Saga {run.id} {ending} as {run.status}. Undone: {_list(report['undone']) or 'nothing'}. "
        f"Still standing: {_list(standing) or 'nothing'}."
    )


def saga_failed(run: Run, steps: Sequence[Step], *, replayed: bool = False) -> SagaError:
    """A run that is still unwinding, or was closed with its work left standing, has only its rows to report."""
    head, names = steps[0], {step.id: step.name for step in steps}
    report = run.detail.get("report") or report_of(steps[::-1], {})
    code: Code = "in_progress" if run.is_open else "outcome_unknown" if head.status == "unknown" else "refused"
    error = SagaError(
        code,
        f"{head.tool} did not complete: {run.detail.get('cause', '').rstrip('.')}. {_aftermath(run, report)}",
        head,
        outcome=run.status,
        failed_step=run.detail.get("failed_step"),
        undone=[names[one] for one in report["undone"]],
        standing=[{**one, "name": names[one["step_id"]]} for one in report["standing"]],
    )
    error.replayed = replayed
    return error


def overdue(step: Step) -> SagaFlowError:
    message = (
        f"{step.tool} (step {step.id}) is past its timeout and still running, so it may yet happen. "
        "Its outcome will be recorded: check it with saga_show, and do not assume that it failed."
    )
    return SagaFlowError("outcome_unknown", message, step)


def unrecorded(step: Step) -> SagaFlowError:
    message = (
        f"{step.tool} (step {step.id}) was run, but the journal cannot be written, so its outcome is not "
        "recorded yet. It will be when the journal is back. Do not repeat it another way."
    )
    return SagaFlowError("outcome_unknown", message, step)


def out_of_sight(run_id: str, fault: JournalError, step: Step | None = None) -> SagaFlowError:
    """In place of `fault`, whose code would say that nothing ran. With no `step`, it is a saga's own call."""
    message = (
        f"run {run_id} has begun and may have had effects, but the journal went away before its outcome could be "
        "told. Check it with saga_show when the journal is back. Do not repeat it another way."
    )
    error = SagaFlowError("outcome_unknown", message, step)
    error.__cause__ = fault
    error.receipt.update({"run_id": run_id, "step_id": step.id if step else step_id(run_id, 0), "status": "unknown"})
    return error


def in_progress(step: Step) -> SagaFlowError:
    doing = "being undone" if step.status == "undoing" else "still running"
    message = f"the same call is {doing} as step {step.id}. This one did not run. Ask again later."
    return SagaFlowError("in_progress", message, step)


def rejected(step: Step, *, from_python: bool = False) -> SagaFlowError:
    decision = veto(step)
    assert decision is not None
    verb = "rejected" if step.status == "rejected" else "undid"
    reason = f": {decision['reason'].rstrip('.')}" if decision["reason"] else ""
    how = "use another key" if from_python else f'add saga_repeat_of="{step.id}"'
    message = (
        f"{decision['by']} {verb} this call (step {step.id}) at {timestamp(decision['at'])}{reason}. It did not "
        f"run now. Tell the user. Only if they want it after all, {how} to ask again."
    )
    return SagaFlowError("rejected", message, step)


def possible_duplicate(step: Step, *, other_target: bool, from_python: bool = False) -> SagaFlowError:
    where = f"step {step.id} of run {step.run_id}" + (", under another target" if other_target else "")
    if step.status in PENDING or step.status == "started":
        state = "running" if step.status == "started" else "waiting for a person"
        message = f"this is already {state} as {where}. This call did not run. Check it with saga_show."
    else:
        partly = "partly " if step.kind == "saga" and step.status != "completed" else ""
        how = "under another key" if from_python else f'with saga_repeat_of="{step.id}"'
        message = (
            f"this is already {partly}done: {where}, at {timestamp(step.ended_at or step.at)}, with the result "
            f"{_brief(step.result)}. It did not run again. Only if the user wants it a second time, repeat the "
            f"call {how}."
        )
    return SagaFlowError("possible_duplicate", message, step)


def key_conflict(step: Step) -> SagaFlowError:
    message = (
        f"this key was used by {step.tool} (step {step.id}, {step.status}) with other arguments: "
        f"{_brief(step.args)}. Nothing ran. Send those arguments to get its result, or undo it first; "
        "different work needs a different key."
    )
    return SagaFlowError("key_conflict", message, step)


def _brief(text: str | None) -> str:
    return clip(readable(stored.excerpt(text)), 1500)


def _list(items: list[str]) -> str:
    more = len(items) - _STEPS_LISTED
    return ", ".join(items[:_STEPS_LISTED]) + (f" and {more} more" if more > 0 else "")
