"""Recording what is about to happen, or holding it for a person. Every write starts here."""

from collections.abc import Callable
from contextlib import suppress

from sagaflow_mcp.engine import closing, snapshots
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import Proposal, Run, Step, StepDetail, step_id
from sagaflow_mcp.model.settings import Budget
from sagaflow_mcp.model.values import encode, spoken_duration

PAUSED = "paused"


class PreviewNeeded(Exception):
    """The call turns out to need approval, and what the approver will see has not been made yet."""


class Intent:
    """A write that is about to be recorded."""

    def __init__(self, work: Work, name: str) -> None:
        self.work, self.name, self.args = work, name, work.pack_arguments()
        self.detail: StepDetail = {}
        if (given := work.arguments.given) is not None:
            # All of it is sealed: it may hold what a model's dump is there to hide.
            self.detail["given"] = work.engine.vault.pack(given, given.keys(), inline=True)
        self.resource: str | None = None
        self.why_approve: str | None = None
        self.preview: str | None = None
        self.previewed = False
        self.step: Step | None = None  # as it was last added, in case that commit's answer is lost

    async def ask_hooks(self) -> None:
        self.resource, self.why_approve = await self.work.resource(), await self.work.approval_needed()

    async def record[T](self, transaction: Callable[[Transaction], T], *, sync: bool = True) -> T:
        """Run the transaction that may `add` this intent."""
        engine = self.work.engine
        while True:
            try:
                return await engine.write(transaction, sync=sync)
            except PreviewNeeded:
                self.preview, self.previewed = await self.work.preview(), True
            except JournalError:
                disown(engine, self.step)
                raise


def refuse_if_paused(tx: Transaction, name: str) -> None:
    if tx.setting(PAUSED):
        raise SagaFlowError(
            "paused",
            f"an operator has paused all writes, so {name} did not run. Tell the user, and try later.",
        )


def why_hold(tx: Transaction, intent: Intent, run: Run, seq: int) -> str | None:
    """Why the call must wait for a person, if it must. Raises if it may not be recorded at all."""
    work, limits = intent.work, intent.work.engine.limits
    if seq > limits.steps_per_run:
        raise SagaFlowError(
            "too_large",
            f"run {run.id} has reached the limit of {limits.steps_per_run:,} steps. Start another.",
        )
    if work.action.kind == "read":
        return None
    refuse_if_paused(tx, intent.name)
    why = intent.why_approve or (work.cannot_undo and f"it could not be undone: {work.cannot_undo}")
    if not why and work.engine.config.budgets:
        why = _over_budget(tx, work)
    if not why:
        return None
    if tx.read(queries.proposals_of(run.tenant, run.actor)) >= limits.pending_proposals:
        raise SagaFlowError(
            "too_large",
            f"{limits.pending_proposals:,} of your proposals are waiting for a person, which is the limit. "
            "This call was not recorded. Ask the user to decide some.",
        )
    if work.action.preview is not None and not intent.previewed:
        raise PreviewNeeded
    return why


def _over_budget(tx: Transaction, work: Work) -> str | None:
    for budget in work.engine.config.budgets:
        cost = _cost(budget, work)
        if cost is not None:
            spent = tx.read(queries.spent(_budget_key(work, budget.name, budget.period), tx.now - budget.period))
            if spent + cost > budget.limit + 1e-9:
                return f"it would pass the budget of {budget.limit:g} {budget.name} in {spoken_duration(budget.period)}"
    return None


def _cost(budget: Budget, work: Work) -> float | None:
    """Defaults count too. A service method's are only in its values, and a wrapped tool's in its identity."""
    arguments = work.arguments
    return budget.cost(work.action.name, arguments.values | (arguments.identity or {}) | arguments.data)


def _budget_key(work: Work, name: str, period: float) -> str:
    return f"{work.engine.server}/{work.context.tenant}/{name}/{period:g}"


def accompany(tx: Transaction, work: Work, step: Step) -> None:
    """What is written with a step's start: the snapshots that its undo needs, and what it spends."""
    if work.arguments.snapshots:
        snapshots.keep(tx, work.engine, work.arguments.snapshots, step.id)
    for budget in work.engine.config.budgets:
        cost = _cost(budget, work)
        if cost is not None and step.is_write:
            key = _budget_key(work, budget.name, budget.period)
            tx.spend(key, tx.now - budget.period, step.id, min(cost, 1e300))


def add(tx: Transaction, intent: Intent, run: Run, seq: int, why: str | None) -> Step:
    """Add the step to a run: started, or proposed if there is a reason `why`."""
    work, engine, detail = intent.work, intent.work.engine, intent.detail
    action = work.action
    if why:
        expires_at = tx.now + engine.limits.proposal_lifetime
        detail = {**detail, "proposal": Proposal(why=why, preview=intent.preview, expires_at=expires_at)}
    step = intent.step = Step(
        tx.next_position(),
        step_id(run.id, seq),
        run.id,
        seq,
        run.server,
        engine.target,
        run.tenant,
        run.actor,
        action.name,
        intent.name,
        action.kind,
        "proposed" if why else "started",
        tx.now,
        intent.args,
        resource=intent.resource,
        owner=None if why or action.kind == "saga" else engine.owner.id,
        state_before=work.before.text if work.before else None,
        detail_json=encode(detail) if detail else None,
    )
    tx.add_step(step)
    if why:
        notice = {"run_id": run.id, "step_id": step.id, "tool": step.tool, "why": why}
        closing.add_event(tx, run, f"{step.id}:proposed", "saga.proposed", notice)
    else:
        accompany(tx, work, step)
    return step


def disown(engine: Engine, unsure: Step | None, *, earlier: Step | None = None) -> None:
    """A commit that reported a fault may still be on disk. Its step never ran, and must not stay in flight.

    A step that was being settled goes back to what it was `earlier`.
    """
    if unsure is None:
        return

    def fail(tx: Transaction) -> None:
        step = tx.read(queries.step(unsure.id))
        if step is not None and step == unsure and step.status == "started":
            why = "the journal failed as it was being recorded, so it did not run"
            if earlier is not None:
                closing.follow_outcome(
                    tx, tx.move_step(step, earlier.status, owner=None, detail_json=earlier.detail_json)
                )
            elif step.kind != "saga":
                closing.follow_outcome(
                    tx, tx.move_step(step, "failed", owner=None, detail_json=step.detail_with(error=why))
                )
            elif (run := tx.run(step.run_id)).is_open:
                closing.wake(tx, tx.update_run(closing.begin_unwind(tx, run, why), owner=None))

    with suppress(JournalError):
        engine.journal.write(fail, sync=False, keep=True)
