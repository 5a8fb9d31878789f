"""What only a person may do. Each is a change to the journal; a process that has the tools acts on it."""

import hashlib
from collections.abc import Callable, Collection
from typing import Any

from sagaflow_mcp.engine import closing, intents, proposals, runs, takeover
from sagaflow_mcp.engine.core import Engine, Patience, not_found
from sagaflow_mcp.engine.work import pack_for
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import JournalError, SagaFlowError, UsageError
from sagaflow_mcp.model.records import PENDING, Decision, Run, Step
from sagaflow_mcp.model.values import canonical, clip, encode, excess, storable

NO_RESULT = sentinel("NO_RESULT")


def digest(step: Step) -> str:
    """Names exactly what an approver is shown, so that a decision cannot land on anything else."""
    shown = [step.id, step.tool, step.args, step.state_before, step.detail.get("proposal")]
    return hashlib.sha256(encode(shown).encode()).hexdigest()[:32]


def _decision(tx: Transaction, by: str, reason: str | None) -> Decision:
    if not isinstance(by, str) or not by.strip():
        raise UsageError("Say who decides: by= must be a name.")
    return Decision(by=storable(by), at=tx.now, reason=reason and storable(clip(masking.mask_text(reason), 2000)))


def _step(tx: Transaction, step_id: str, tenant: str | None) -> Step:
    step = tx.read(queries.step(step_id)) if step_id.isprintable() else None
    if step is None or tenant not in (None, step.tenant):
        raise not_found(step_id)
    return step


def _run(tx: Transaction, run_id: str, tenant: str | None) -> Run:
    run = tx.read(queries.run(run_id)) if run_id.isprintable() else None
    if run is None or tenant not in (None, run.tenant):
        raise not_found(run_id)
    return run


async def _decide(
    engine: Engine,
    step_id: str,
    tenant: str | None,
    shown: str | None,
    verb: str,
    act: Callable[[Transaction, Step], Step],
) -> Step:
    def decide(tx: Transaction) -> Step | SagaFlowError:
        step = _step(tx, step_id, tenant)
        if proposals.is_overdue(step, tx.now):
            step = proposals.expire(tx, step)
        if step.status != "proposed" and not (step.status == "approved" and verb == "rejected"):
            by = f" (decided by {step.detail['decision']['by']})" if "decision" in step.detail else ""
            return SagaFlowError("run_closed", f"step {step.id} is {step.status}{by}, so it cannot be {verb}.", step)
        if shown is not None and shown != digest(step):
            return SagaFlowError("key_conflict", f"proposal {step.id} changed after it was shown. Look again.", step)
        return act(tx, step)

    await engine.open()
    outcome = await engine.journal.write(decide)
    if isinstance(outcome, SagaFlowError):
        raise outcome
    return outcome


async def approve(
    engine: Engine,
    step_id: str,
    *,
    by: str,
    reason: str | None = None,
    shown: str | None = None,
    arguments: dict[str, Any] | None = None,
    secrets: Collection[str] = (),
    tenant: str | None = None,
) -> Step:
    """`shown` is the digest of what the person saw; `arguments` replaces the proposed ones."""
    edited = None if arguments is None else await _edit(engine, step_id, arguments, tenant, secrets)

    def act(tx: Transaction, step: Step) -> Step:
        detail, args = step.detail, step.args
        detail["decision"] = _decision(tx, by, reason)
        if edited is not None and edited != step.args:
            detail.pop("given", None)
            detail["edited_from"], args = detail.get("edited_from", step.args), edited
        closing.wake(tx, tx.run(step.run_id))
        return tx.move_step(step, "approved", args=args, detail_json=encode(detail))

    return await _decide(engine, step_id, tenant, shown, "approved", act)


async def _edit(
    engine: Engine, step_id: str, arguments: dict[str, Any], tenant: str | None, secrets: Collection[str]
) -> str:
    limits = engine.limits
    if problem := excess(arguments, max_bytes=limits.argument_bytes, max_depth=limits.nesting):
        raise SagaFlowError("too_large", f"the edited arguments are {problem}.")
    await engine.unlock()
    step = await engine.journal.write(lambda tx: _step(tx, step_id, tenant), sync=False)
    shown, whole = await engine.masked_value(step.args), await engine.value(step.args)
    try:
        arguments = masking.keep_secrets(arguments, shown, whole)
    except ValueError as error:
        raise SagaFlowError("invalid_arguments", f"{error}.") from None
    if canonical(arguments) == canonical(whole):
        return step.args
    return await pack_for(engine, step, arguments, secrets)


async def reject(
    engine: Engine,
    step_id: str,
    *,
    by: str,
    reason: str | None = None,
    shown: str | None = None,
    tenant: str | None = None,
) -> Step:
    """In a saga, this unwinds the saga."""

    def act(tx: Transaction, step: Step) -> Step:
        decision = _decision(tx, by, reason)
        step = tx.move_step(step, "rejected", ended_at=tx.now, detail_json=step.detail_with(decision=decision))
        run = tx.run(step.run_id)
        cause = f"{decision['by']} rejected {step.name}" + (f": {decision['reason']}" if reason else "")
        if run.kind == "call":
            closing.close(tx, run, "cancelled", detail_json=run.detail_with(cause=cause))
        else:
            closing.begin_unwind(tx, run, cause, failed_step=step.name)
        return step

    return await _decide(engine, step_id, tenant, shown, "rejected", act)


async def resolve(
    engine: Engine,
    step_id: str,
    *,
    applied: bool,
    by: str,
    result: Any = NO_RESULT,
    secrets: Collection[str] = (),
    reason: str | None = None,
    tenant: str | None = None,
) -> Step:
    """Say whether a step whose outcome is unknown happened; or, if its undo failed, whether the undo did."""
    await (engine.open() if result is NO_RESULT else engine.unlock())
    await takeover.reap(engine)
    packed = None
    if applied and result is not NO_RESULT:
        unknown = await engine.journal.write(lambda tx: _step(tx, step_id, tenant), sync=False)
        packed = await pack_for(engine, unknown, result, secrets)

    def act(tx: Transaction) -> Step:
        step = _step(tx, step_id, tenant)
        detail = step.detail
        corrects = packed is not None and step.status == "completed" and "resolved" in detail and "undo" not in detail
        detail["resolved"] = _decision(tx, by, reason)
        if step.is_write and step.status == "undo_failed":
            if result is not NO_RESULT and result is not None:  # a late answer about the step must not land on its undo
                raise SagaFlowError(
                    "run_closed",
                    f"step {step.id} is undo_failed, so it is its undo that is in question, and that takes no result. "
                    "Nothing was changed.",
                )
            detail["undo"] = {**detail["undo"], "trouble": None, "reason": None, "at": tx.now}
            step = tx.move_step(step, "undone" if applied else "completed", detail_json=encode(detail))
            closing.refresh(tx, tx.run(step.run_id))
            return step
        if corrects:  # a result that a person left out or mistyped can be given again
            detail.pop("note", None)
            undoable = int(step.kind == "step")
            return tx.move_step(step, "completed", result=packed, undoable=undoable, detail_json=encode(detail))
        if not step.is_write or step.status != "unknown":
            hint = " Resolve the steps of its run." if step.kind == "saga" else ""
            raise SagaFlowError("run_closed", f"step {step.id} is {step.status}: there is nothing to resolve.{hint}")
        detail["error"] = None if applied else f"{by} found that it did not happen"
        if applied and packed is None:
            detail["note"] = f"{by} confirmed it without giving its result"
        step = tx.move_step(
            step,
            "completed" if applied else "failed",
            result=packed,
            undoable=int(packed is not None and step.kind == "step"),
            ended_at=tx.now,
            detail_json=encode(detail),
        )
        closing.follow_outcome(tx, step)
        return step

    return await engine.journal.write(act)


async def cancel(engine: Engine, run_id: str, *, tenant: str | None = None) -> bool:
    """Stop a run at its next step and undo it. False if there is no such run still going forward."""

    def act(tx: Transaction) -> bool:
        run = tx.read(queries.run(run_id)) if run_id.isprintable() else None
        if run is None or tenant not in (None, run.tenant) or not run.goes_forward or run.kind == "undo":
            return False
        closing.begin_unwind(tx, run, "it was cancelled", cancelled=True)
        return True

    await engine.open()
    return await engine.journal.write(act)


async def signal(
    engine: Engine,
    run_id: str,
    name: str,
    payload: Any = None,
    *,
    tenant: str | None = None,
    secrets: Collection[str] = (),
) -> Run:
    """Send an event to a durable run. One that comes before the run waits for it is kept."""
    limits = engine.limits
    if problem := excess(payload, max_bytes=limits.argument_bytes, max_depth=limits.nesting):
        raise SagaFlowError("too_large", f"the payload is {problem}.")
    if not name or not name.isprintable():
        raise SagaFlowError("invalid_arguments", "an event needs a name of printable characters.")
    await engine.unlock()
    packed = engine.vault.pack(payload, known=secrets)

    def act(tx: Transaction) -> Run:
        run = _run(tx, run_id, tenant)
        if run.kind != "durable":
            raise SagaFlowError("invalid_arguments", f"run {run_id} is not a durable saga, so it takes no events.")
        if not run.goes_forward:
            raise runs.closed_error(run)
        tx.add_signal(run_id, name, packed)
        return closing.wake(tx, run)

    return await engine.journal.write(act)


async def set_paused(engine: Engine, by: str | None) -> None:
    """Stop new writes in every process on this journal; None lets them go on."""
    await engine.open()
    await engine.journal.write(lambda tx: tx.put_setting(intents.PAUSED, by))


async def retarget(engine: Engine, run_id: str, target: str) -> None:
    """A person, shown what differs, lets a run's work go on under another target."""

    def act(tx: Transaction) -> None:
        for step in tx.read(queries.steps_of(run_id)):
            tx.move_step(step, step.status, target=target)
        tx.update_run(tx.run(run_id), target=target)

    await engine.journal.write(act)


async def dismiss(engine: Engine, run_id: str, *, tenant: str | None = None) -> None:
    """Take a run's flag down. An open run is then tried again."""

    def act(tx: Transaction) -> None:
        run = _run(tx, run_id, tenant)
        closing.wake(tx, tx.update_run(run, flag=None, detail_json=run.detail_with(crashes=(0, -1))))

    await engine.open()
    await engine.journal.write(act)


async def carried_out(engine: Engine, step: Step) -> Step:
    """A decided step, after whatever this process can do about the decision at once."""
    try:
        return await _carry_out(engine, step)
    except JournalError:  # the decision is recorded, and an error would say that it was not
        return step


async def _carry_out(engine: Engine, step: Step) -> Step:
    run = await engine.run(step.run_id)
    if not run.is_open or not engine.server:
        return await engine.step(step.id)  # another process may have carried it out already
    await engine.ready()
    patience = Patience(engine)
    while runs.can_drive(engine, run) and run.is_open and patience.left > 0:
        due = run.wake_at is not None and run.wake_at <= engine.clock.now()
        if run.owner is None and not due:
            break
        if run.owner is None:
            await engine.wake(run)
        await engine.changed(run.id, patience.next_pause())
        run, step = await engine.run(run.id), await engine.step(step.id)
        if run.kind == "durable" and run.goes_forward and step.status not in (*PENDING, "started"):
            break
    return await engine.step(step.id)
