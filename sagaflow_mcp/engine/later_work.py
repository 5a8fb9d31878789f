"""Later steps that still stand in the place of one being undone, where `state` alone does not show them."""

from collections.abc import Collection

from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.file_states import changed_paths
from sagaflow_mcp.journal import later_steps
from sagaflow_mcp.model.records import Step


async def that_left_the_same(engine: Engine, step: Step, going_first: Collection[str]) -> str | None:
    """After A, B and A again, the value is the third step's, and undoing the first would overwrite it."""
    found = await engine.journal.read(later_steps.leaving_the_same(step))
    return next((one for one in found if one not in going_first), None)


async def that_put_it_back(engine: Engine, step: Step, going_first: Collection[str]) -> str | None:
    """After +5 and -5, or a new file and its move, both stand: undoing the second would bring the first back."""
    found = await engine.journal.read(later_steps.resetting(step))
    if reset := next((one for one in found if one not in going_first), None):
        return reset
    if paths := await _changed_by(engine, step):
        for later in await engine.journal.read(later_steps.with_no_resource(step)):
            if later.id not in going_first and paths & await _changed_by(engine, later):
                return later.id
    return None


async def _changed_by(engine: Engine, step: Step) -> set[str]:
    return set(changed_paths(await engine.masked_value(step.state_before), await engine.masked_value(step.state_after)))
