"""Proving that an undo puts things back, and that running it twice does no harm."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from sagaflow_mcp.engine import calls
from sagaflow_mcp.engine.claims import Options
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.current import as_async
from sagaflow_mcp.engine.undoing import Reversal
from sagaflow_mcp.model.errors import UsageError
lazy from sagaflow_mcp.flow import SagaFlow

_PERSON = "prove_undo"


async def prove_undo(
    flow: SagaFlow, name: str, args: Mapping[str, Any], *, state: Callable[[], Any], twice: bool = True
) -> None:
    """Really run a tool, undo it, and run its undo again. Raises AssertionError unless `state()` is as it began.

    The undo gets the result as rebuilt from the journal, as in a later process. The second run may refuse.
    """
    engine = flow.engine
    action = engine.actions.get(name)
    if action is None or action.kind != "step":
        raise UsageError(f"prove_undo needs the name of a step that has an undo, and {name!r} is not one.")

    async def look() -> Any:
        return copy.deepcopy(await as_async(state)())

    before = await look()
    answer = await calls.call(engine, action, calls.prepare(engine, action, dict(args))[0], Options(compare=False))
    step_id = answer.step_id or ""
    if answer.status == "proposed":
        await flow.approve(step_id, by=_PERSON)
    if await look() == before:
        raise AssertionError(f"{name} did not change what state() shows ({before!r}), so its undo proves nothing.")
    report = await flow.undo(step_id, by=_PERSON)
    if report["standing"]:
        raise AssertionError(f"{name} was not undone: {report['standing'][0]['reason']}")
    if (now := await look()) != before:
        raise AssertionError(f"The undo of {name} left {now!r}, where there had been {before!r}.")
    if twice:
        await _undo_again(engine, step_id)
        if (now := await look()) != before:
            raise AssertionError(f"The undo of {name} is not safe to run twice: it left {now!r}, not {before!r}.")


async def _undo_again(engine: Engine, step_id: str) -> None:
    step = await engine.step(step_id)
    reversal = await Reversal.prepare(engine, await engine.run(step.run_id), step)
    if isinstance(reversal, str):
        raise AssertionError(f"The undo of {step.tool} could not be run again: {reversal}")
    action = reversal.work.action
    assert action.undo is not None
    try:
        await reversal.work.call(action.undo, reversal.result)
    except Exception as error:
        if not action.is_refusal(error):
            raise AssertionError(f"The undo of {step.tool} is not safe to run twice: it raised {error!r}.") from error
