"""Running what a person approved: exactly the stored arguments, once."""

from sagaflow_mcp.engine import closing, effects, hooks, intents
from sagaflow_mcp.engine.action import Action
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.turns import TakeTurn
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.journal.transaction import Stale, Transaction
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import PENDING, Key, Step
from sagaflow_mcp.model.values import encode


def is_overdue(step: Step, now: float) -> bool:
    return step.status in PENDING and step.detail["proposal"]["expires_at"] <= now


def expire(tx: Transaction, step: Step) -> Step:
    why = f"the proposal to {step.name} expired before it " + (
        "was decided" if step.status == "proposed" else "could run"
    )
    step = tx.move_step(step, "expired", ended_at=tx.now, detail_json=step.detail_with(error=why))
    run = tx.run(step.run_id)
    if run.kind == "call" and run.is_open:
        closing.close(tx, run, "cancelled", detail_json=run.detail_with(cause=why))
    elif run.goes_forward:
        closing.abandon(tx, run, why)
    return step


async def execute(engine: Engine, action: Action, step: Step) -> Step:
    """Run an approved step, or hand it back to the person if it is no longer what they were shown."""
    try:
        work = await Work.of(engine, action, step)
        resource = await work.resource()
        async with TakeTurn(engine, action.turn_for(resource), step.tenant, f"step {step.id}") as turn:
            shown = work.before
            await work.take_before()
            if shown is not None and not shown.same(work.before):
                why = "what it changes has changed since it was shown, so it needs a fresh decision"
                return await _ask_again(engine, step, why, work, await work.preview())
            try:
                step = await _spend_approval(work, step, resource)
            except Stale:
                return await engine.step(step.id)
            outcome = await effects.perform(work, step)
            if step.run_id in engine.closures and "origin" in step.detail:
                hooks.remember(engine, step, action, outcome.value)
            return (await effects.record(work, step, outcome, turn))[0]
    except SagaFlowError as error:
        if isinstance(error, JournalError) or error.code in ("in_progress", "paused"):
            raise
        return await _ask_again(engine, step, f"it was approved but could not start: {error.message}")


async def _spend_approval(work: Work, step: Step, resource: str | None) -> Step:
    started: Step | None = None

    def start(tx: Transaction) -> Step:
        nonlocal started
        started = _start(tx, work, step, resource)
        return started

    try:
        return await work.engine.journal.write(start)
    except JournalError:
        intents.disown(work.engine, started)
        raise


def _start(tx: Transaction, work: Work, step: Step, resource: str | None) -> Step:
    """One winner: the approval is spent before the effect, in the transaction that records the intent."""
    intents.refuse_if_paused(tx, step.name)
    if tx.step(step.id) != step or not tx.run(step.run_id).goes_forward or is_overdue(step, tx.now):
        raise Stale(step.id)
    step = tx.move_step(
        step,
        "started",
        owner=work.engine.owner.id,
        began=tx.next_position(),
        resource=resource,
        args=work.pack_arguments() if "edited_from" in step.detail else step.args,
        state_before=work.before.text if work.before else None,
    )
    if "edited_from" in step.detail:  # a call with the edited arguments is a repeat of this step too
        digest = work.digest()
        tx.put_key(Key(work.identity(digest), step.id, digest, 0))
    intents.accompany(tx, work, step)
    return step


async def _ask_again(
    engine: Engine, step: Step, why: str, work: Work | None = None, preview: str | None = None
) -> Step:
    def ask(tx: Transaction) -> Step:
        if (latest := tx.step(step.id)) != step:
            return latest
        detail = step.detail
        decided_at = detail.pop("decision")["at"]
        detail["proposal"]["why"] = why
        before = step.state_before
        if work is not None:
            detail["proposal"]["preview"], before = preview, work.before.text if work.before else None
        notice = {"run_id": step.run_id, "step_id": step.id, "tool": step.tool, "why": why}
        closing.add_event(tx, tx.run(step.run_id), f"{step.id}:proposed:{decided_at}", "saga.proposed", notice)
        return tx.move_step(step, "proposed", state_before=before, detail_json=encode(detail))

    return await engine.journal.write(ask)
