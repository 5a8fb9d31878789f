"""Later steps that still stand in the place of one being undone, where `state` alone does not show them."""

from collections.abc import Collection

from sagaflow_mcp.engine import hooks
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.file_states import FILES, changed_paths
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.journal import later_steps
from sagaflow_mcp.model.records import Step


async def that_left(work: Work, step: Step, state: str | None, going_first: Collection[str]) -> str | None:
    """The later step to which the place owes the `state` that it shows, if there is one.

    After A, B and A again, undoing the first step would overwrite the third. After +5 and -5, or a new file and
    its move, the first step is not undone: undoing the second would bring it back.
    """
    engine = work.engine
    for later in await engine.journal.read(later_steps.leaving(step, state)):
        brings_nothing_back = state == step.state_before == later.state_before
        if later.id not in going_first and not brings_nothing_back and await _is_same_place(work, step, later):
            return later.id
    # A move has no resource, and a state of another shape.
    if work.action.state_source == FILES and (moves := await engine.journal.read(later_steps.with_no_resource(step))):
        paths = await _changed_by(engine, step)
        for later in moves:
            if later.id not in going_first and paths & await _changed_by(engine, later):
                return later.id
    return None


async def _is_same_place(work: Work, step: Step, later: Step) -> bool:
    engine, action = work.engine, work.action
    other = hooks.action_of(engine, later)
    reads_alike = later.tool == step.tool or (other is not None and other.state_source == action.state_source)
    mirrors_it = (later.state_before, later.state_after) == (step.state_after, step.state_before)
    if step.resource is not None:
        return reads_alike or mirrors_it
    if reads_alike and action.state_arguments:
        mine, theirs = await engine.masked_value(step.args), await engine.masked_value(later.args)
        return all(mine.get(name) == theirs.get(name) for name in action.state_arguments)
    # A `step()` has no arguments, so nothing tells one seat that it holds from another.
    return later.tool == step.tool and (mirrors_it or (later.args == step.args and "origin" not in step.detail))


async def _changed_by(engine: Engine, step: Step) -> set[str]:
    return set(changed_paths(await engine.masked_value(step.state_before), await engine.masked_value(step.state_after)))
