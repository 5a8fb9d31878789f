"""Choosing many steps at once, for the command line and the console alike."""

from collections.abc import AsyncIterator, Iterable, Sequence

from sagaflow_mcp.engine import history
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.records import PENDING, Run, Step
from sagaflow_mcp.model.search import Search
lazy from sagaflow_mcp.engine.undo_requests import UNDO_TOOL


async def every_step(engine: Engine, search: Search) -> AsyncIterator[Step]:
    async for steps in history.pages(engine, search):
        for step in steps:
            yield step


async def steps_by_id(engine: Engine, ids: Sequence[str]) -> dict[str, Step]:
    return await history.by_id(engine, queries.steps, ids)


async def to_undo(engine: Engine, search: Search, most: int | None = None) -> list[str]:
    """The standing and proposed writes that match. An open saga that matches throughout is named whole, to stop it."""

    def is_live(step: Step) -> bool:
        return (step.stands and step.tool != UNDO_TOOL) or (step.is_write and step.status in PENDING)

    by_run: dict[str, list[str]] = {}
    count = 0
    async for step in every_step(engine, search):
        if is_live(step):
            by_run.setdefault(step.run_id, []).append(step.id)
            count += 1
            if most is not None and count > most:
                raise SagaFlowError("too_large", f"that is over {most:,} steps. Choose a shorter time.")
    ids = []
    for run_id, step_ids in by_run.items():
        whole = (await engine.run(run_id)).is_open and len(step_ids) == sum(
            map(is_live, await engine.journal.read(queries.steps_of(run_id)))
        )
        ids += [run_id] if whole else step_ids
    return ids


async def open_sagas(engine: Engine, ids: Iterable[str]) -> list[Run]:
    """The sagas that an undo of these steps and runs would stop."""
    runs = [await engine.journal.read(queries.run(row_id)) for row_id in ids if "-" not in row_id]
    return [run for run in runs if run is not None and run.is_open and run.kind != "call"]
