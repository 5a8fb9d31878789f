"""Carrying out a step whose intent is on disk, and recording what came of it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sagaflow_mcp.engine import closing, observing
from sagaflow_mcp.engine.turns import TakeTurn
from sagaflow_mcp.engine.work import State, Work
from sagaflow_mcp.journal.transaction import Stale, StepChanges, Transaction
from sagaflow_mcp.model import masking, stored
from sagaflow_mcp.model.errors import JournalError, NeedsInput, RefusedIfUnchanged
from sagaflow_mcp.model.records import Attempt, Run, Step, StepDetail, StepStatus
from sagaflow_mcp.model.settings import Retry
from sagaflow_mcp.model.values import encode

_ATTEMPTS_KEPT = 50
_ONCE_MORE = Retry(attempts=2, delay=0.05)


@dataclass(slots=True)
class Outcome:
    status: StepStatus = "unknown"
    value: Any = None
    rebuilt: Any = None  # the value as it comes back from the journal
    error: Exception | None = None
    after: State | None = None
    result: str | None = None
    undoable: bool = False
    fault: str | None = None  # it happened, but its result or its announcement is not what was declared
    detail: StepDetail = field(default_factory=StepDetail)
    args: str | None = None  # masked afresh, if only the result or `state` showed that they hold a secret


async def perform(work: Work, step: Step, *, in_doubt: bool = False) -> Outcome:
    """Run the tool, and again for as long as that is both asked for and safe."""
    action, engine = work.action, work.engine
    outcome = Outcome()
    attempts: list[Attempt] = []
    with observing.span("step", step.name, step.run_id, step.id) as span:
        while True:
            try:
                outcome.value = await work.call(action.run, work.arguments)
                outcome.status, outcome.error = "completed", None
                if attempts:
                    attempts.append(Attempt(at=engine.clock.now(), outcome="completed", error=None))
                break
            except Exception as error:
                outcome.error = error
            refused = await _is_refusal(work, outcome.error)
            said = work.describe(outcome.error)
            attempts.append(Attempt(at=engine.clock.now(), outcome="failed" if refused else "unknown", error=said))
            # A later refusal says nothing about an earlier attempt that may have got through.
            in_doubt = in_doubt or not refused
            outcome.status = "unknown" if in_doubt else "failed"
            if action.kind == "read":
                outcome.status, in_doubt = "failed", False
            elif in_doubt:
                await ask_provider(work, step, outcome)
                in_doubt = outcome.status == "unknown"
            if outcome.error is None or not await _again(work, step, outcome, len(attempts)):
                break
            work.context.attempt += 1
        observing.note_status(span, outcome.status)
    if attempts:
        outcome.detail["attempts"] = attempts
    if action.state is not None and outcome.status != "failed":
        outcome.after = await work.try_state()
    await finish(work, outcome)
    if len(work.secrets) > work.secrets_known:
        outcome.args = work.pack_arguments()
    return outcome


async def _is_refusal(work: Work, error: Exception) -> bool:
    if isinstance(error, RefusedIfUnchanged):
        return work.before is not None and work.before.same(await work.try_state())
    return work.action.is_refusal(error)


async def _again(work: Work, step: Step, outcome: Outcome, made: int) -> bool:
    action, engine = work.action, work.engine
    in_doubt = outcome.status == "unknown"
    retry = action.retry or (_ONCE_MORE if in_doubt and action.retry_safe else None)
    if retry is None or not retry.allows_another(made) or isinstance(outcome.error, NeedsInput):
        return False
    left = await work.try_state() if in_doubt else None
    await engine.clock.sleep(retry.pause(made, engine.config.chance.random()))
    try:
        if not (await engine.run(step.run_id)).goes_forward or not await engine.still_holds(step):
            return False
    except JournalError:  # the attempts so far must still be recorded
        return False
    if not in_doubt or key_is_honoured(work, step):
        return True
    return action.idempotent and (action.state is None or (left is not None and left.same(await work.try_state())))


def key_is_honoured(work: Work, step: Step) -> bool:
    first_sent = step.at if step.began is None else step.began / 1e6
    return work.action.retry_safe and work.engine.clock.now() - first_sent <= work.engine.limits.provider_key_window


async def ask_provider(work: Work, step: Step, outcome: Outcome) -> None:
    """Settle an unknown outcome with `check`, if there is one and it can tell."""
    if work.action.check is None:
        return
    try:
        found = await work.call(work.action.check, work.arguments)
        if found is None:
            work.action.results.load(None)  # if the tool never returns that, it means "not found"
        if found is not False:
            outcome.value, outcome.status, outcome.error = found, "completed", None
    except Exception as error:
        # A replica that lost its lease may still be about to send it.
        if work.action.is_refusal(error) and not step.detail.get("lease_lost"):
            outcome.status, outcome.error = "failed", outcome.error or error


async def finish(work: Work, outcome: Outcome) -> None:
    """Work out what is stored of an outcome. Whatever goes wrong here, the effect has still happened."""
    action, detail = work.action, outcome.detail
    if outcome.error is not None:
        detail["error"], detail["error_type"] = work.describe(outcome.error), type(outcome.error).__qualname__
        if isinstance(outcome.error, NeedsInput) and outcome.status == "failed":
            outcome.status = "withdrawn"
    if outcome.status != "completed":
        return
    try:
        if hasattr(type(outcome.value), "__next__"):  # storing an iterator would use it up
            outcome.value = list(outcome.value)
        data = action.results.dump(outcome.value, work.secrets)
        outcome.result = work.pack(data)
        outcome.rebuilt = action.results.load(data)
        if action.undo is not None and data != outcome.value:
            action.results.require_alike(outcome.value, outcome.rebuilt)
    except Exception as error:
        outcome.fault = detail["note"] = f"its result cannot be stored as declared ({work.describe(error)})"
        return
    outcome.undoable = action.undo is not None and work.cannot_undo is None
    if action.announce is not None:
        try:
            detail["announce"] = [
                (event_type, masking.mask(payload, action.secret_fields, work.secrets)[0])
                for event_type, payload in await work.call(action.announce, outcome.rebuilt)
            ]
        except Exception as error:
            outcome.fault = detail["note"] = f"its announcement failed ({work.describe(error)})"


def write_outcome(tx: Transaction, step: Step, outcome: Outcome, *, told: bool, in_body: bool = False) -> Step:
    """Record an outcome, even one that arrives after the step was given up as unknown."""
    try:
        moved = _move(tx, step, outcome, told)
    except Stale:
        latest = tx.step(step.id)
        if outcome.status != "completed" and (latest.status != "unknown" or latest.detail.get("settles")):
            return latest
        if latest.status not in ("unknown", "started"):
            note = "its process came back and reported that it did happen"
            late = latest.status == "failed"
            return tx.move_step(latest, "failed", detail_json=latest.detail_with(note=note)) if late else latest
        moved = _move(tx, latest, outcome, told)
        closing.refresh(tx, tx.run(step.run_id))
    if moved.is_write and moved.status in ("completed", "unknown"):
        tx.note_write(moved, by_id=not in_body)  # no call is ever a repeat of a step in a saga's body
    return moved


def _move(tx: Transaction, step: Step, outcome: Outcome, told: bool) -> Step:
    changes: StepChanges = {"owner": None, "ended_at": tx.now, "result": outcome.result, "undoable": +outcome.undoable}
    if outcome.args is not None and outcome.args != step.args:
        changes["args"] = outcome.args
    if told and outcome.status != "unknown":
        changes["told_at"] = tx.now
    if outcome.after is not None or step.state_after is not None:
        changes["state_after"] = outcome.after.text if outcome.after else None
    if outcome.detail or step.detail_json:
        detail = step.detail
        attempts = detail.get("attempts", []) + outcome.detail.get("attempts", [])
        if outcome.status == "completed":
            detail.pop("error", None)
        detail.update(outcome.detail)
        if attempts:
            detail["attempts"] = attempts[-_ATTEMPTS_KEPT:]
        changes["detail_json"] = encode(detail)
    moved = tx.move_step(step, outcome.status, **changes)
    if "args" in changes and (unmasked := stored.blob_of(step.args)) and step.args != step.state_before:
        tx.drop_blob(unmasked, step.id)
    return moved


def record(
    work: Work,
    step: Step,
    outcome: Outcome,
    turn: TakeTurn,
    *,
    told: bool = False,
    on_late: Callable[[], None] | None = None,
) -> asyncio.Future[tuple[Step, Run]]:
    """Write an outcome and what follows from it. If the disk is away, it is kept until the disk is back."""

    def write(tx: Transaction) -> tuple[Step, Run]:
        turn.end(tx)
        moved = write_outcome(tx, step, outcome, told=told)
        return moved, closing.follow_outcome(tx, moved)

    turn.ended = True
    return work.engine.write(write, keep=True, on_late=on_late)
