"""Sagas that an agent drives, one call at a time."""

import asyncio
from typing import Any, Literal

from sagaflow_mcp.engine import answers, runs, settling
from sagaflow_mcp.engine.core import Engine, Patience, not_found
from sagaflow_mcp.engine.turns import wait_out
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.masking import mask_text
from sagaflow_mcp.model.records import IN_FLIGHT, PENDING, Run, Step
from sagaflow_mcp.model.values import clip, encode, storable

_GOAL_CHARACTERS_MAX = 2000


async def begin(engine: Engine, goal: str, on_failure: Literal["undo", "keep"]) -> str:
    await engine.ready()
    goal = storable(clip(mask_text(goal), _GOAL_CHARACTERS_MAX))
    run = engine.new_run("agent", goal, *engine.caller(), engine.clock.now())
    run = run._replace(wake_at=run.at + engine.limits.saga_idle, detail_json=encode({"on_failure": on_failure}))
    await engine.journal.write(lambda tx: tx.add_run(run))
    return run.id


async def commit(engine: Engine, run_id: str) -> dict[str, Any]:
    await engine.ready()
    run = await engine.journal.read(queries.run(run_id)) if run_id.isprintable() else None
    if run is None or (run.tenant, run.actor) != engine.caller() or run.server != engine.server:
        raise not_found(run_id)
    if run.kind != "agent" or not engine.is_mine(run):
        raise SagaFlowError("run_closed", f"run {run_id} was not opened by saga_begin on this server and target.")
    patience = Patience(engine)
    for step in await engine.journal.read(queries.unsettled_steps_of(run_id)):
        if (step := await wait_out(engine, step, patience)).status == "unknown":
            await asyncio.shield(engine.spawn(settling.settle(engine, step, patience=patience)))

    def seal(tx: Transaction) -> tuple[Run, Step | None]:
        run = tx.run(run_id)
        if not run.is_open or run.phase != "open":
            return run, None
        unsettled = tx.read(queries.unsettled_steps_of(run_id))
        if blocker := next((step for step in unsettled if step.status not in PENDING), None):
            return run, blocker
        return tx.update_run(run, phase="committed", wake_at=tx.now), None

    run, blocker = await engine.journal.write(seal)
    if blocker is not None:
        raise (answers.in_progress(blocker) if blocker.status in IN_FLIGHT else answers.unsuccessful(blocker, run))
    if run.goes_forward:
        run = await runs.advance(engine, run_id)
    if run.status != "completed" and not run.goes_forward:
        raise runs.closed_error(run)
    waiting = [step.id for step in await engine.journal.read(queries.unsettled_steps_of(run_id))]
    answer: dict[str, Any] = {"run_id": run_id, "status": run.status, "proposals": waiting}
    if waiting:
        answer["note"] = "NOT FINISHED: tell the user to decide these proposals with sagaflow-mcp approve."
    return answer
