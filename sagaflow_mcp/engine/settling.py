"""Finding out, after the fact, what became of a step whose outcome is unknown."""

from collections.abc import Callable

from sagaflow_mcp.engine import effects, hooks, intents
from sagaflow_mcp.engine.action import Action
from sagaflow_mcp.engine.core import Engine, Patience
from sagaflow_mcp.engine.turns import TakeTurn
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Stale, Transaction
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Run, Step


def can_settle(action: Action | None) -> bool:
    return action is not None and (action.check is not None or action.retry_safe or action.idempotent)


async def settle(
    engine: Engine,
    step: Step,
    *,
    asked: bool = False,
    patience: Patience | None = None,
    on_late: Callable[[], None] | None = None,
) -> Step:
    """The step after one try at settling it. `asked` means that a caller wants this very write now."""
    action = hooks.action_of(engine, step)
    if action is None or not step.is_write or not can_settle(action):
        return step
    try:
        work = await Work.of(engine, action, step)
    except JournalError:
        raise
    except Exception:  # its record no longer fits its tool, so only a person can settle it
        return step

    claimed: Step | None = None

    def claim(tx: Transaction) -> tuple[Step, Run, bool, bool]:
        nonlocal claimed
        detail = step.detail_with(settles=step.detail.get("settles", 0) + 1, claim=tx.next_position())
        if tx.step(step.id) != step:
            raise Stale(step.id)
        claimed = tx.move_step(step, "started", owner=engine.owner.id, detail_json=detail)
        latest = tx.read(queries.last_write(step)) == step.id
        return claimed, tx.run(step.run_id), latest, bool(tx.setting(intents.PAUSED))

    holder = f"step {step.id}"
    async with TakeTurn(engine, action.turn_for(step.resource), step.tenant, holder, patience) as turn:
        left = await work.stored_state(step.state_after)
        try:
            step, run, latest, paused = await engine.journal.write(claim)
        except Stale:
            return await engine.step(step.id)
        except JournalError:
            intents.disown(engine, claimed, earlier=step)
            raise
        now = await work.try_state()
        outcome = effects.Outcome()
        await effects.ask_provider(work, step, outcome)
        # Someone may have edited since. Taking their edit for ours would let an undo overwrite it.
        untouched = now is not None and (now.same(left) or now.same(work.before))
        if not paused and _runs_again(work, step, run, outcome, untouched or (asked and latest and not action.state)):
            work.context.attempt += len(step.detail.get("attempts", ())) or 1
            in_doubt = outcome.status == "unknown"
            outcome = await effects.perform(work, step, in_doubt=in_doubt)
            if in_doubt and not untouched:
                outcome.after = left
        else:
            proven = action.check_proves_state and outcome.status == "completed"
            outcome.after = now if proven or (untouched and outcome.status == "completed") else left
            await effects.finish(work, outcome)
        return (await effects.record(work, step, outcome, turn, on_late=on_late))[0]


def _runs_again(work: Work, step: Step, run: Run, outcome: effects.Outcome, unmoved: bool) -> bool:
    if outcome.status == "completed":
        return False
    if outcome.status == "failed":
        # It was cut off before it happened, and no caller is there to send it again.
        awaited = run.kind == "durable" or "decision" in step.detail
        return awaited and run.goes_forward and step.detail.get("interrupted", False)
    if step.kind == "irreversible" and not run.goes_forward:
        return False
    repeatable = work.action.idempotent and unmoved and not step.detail.get("lease_lost")
    return effects.key_is_honoured(work, step) or repeatable
