"""Answering a caller once, and the answers that must first be read from the journal."""

import asyncio
from typing import Any

from sagaflow_mcp.engine import answers
from sagaflow_mcp.engine.action import Action
from sagaflow_mcp.engine.answers import CallResult
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import PENDING, Step


class Reply:
    """What a caller waits for. The first answer counts, and the work goes on without it."""

    def __init__(self) -> None:
        self.future: asyncio.Future[CallResult] = asyncio.get_running_loop().create_future()
        self.acted_on: Step | None = None  # once this call may have had an effect

    def is_awaited(self) -> bool:
        return not self.future.done()

    def give(self, answer: CallResult | BaseException) -> None:
        if self.future.done():
            return
        if isinstance(answer, JournalError) and self.acted_on is not None:
            answer = answers.out_of_sight(self.acted_on.run_id, answer, self.acted_on)
        if isinstance(answer, Exception):
            self.future.set_exception(answer)
        elif isinstance(answer, BaseException):  # the flow is closing
            self.future.cancel()
        else:
            self.future.set_result(answer)

    def give_unrecorded(self) -> None:
        assert self.acted_on is not None
        self.give(answers.unrecorded(self.acted_on))


async def stored_result(engine: Engine, action: Action, step: Step) -> tuple[Any, bool]:
    """A step's result as its annotated type, and whether there is one."""
    if step.result is None:
        return None, False
    data = await engine.value(step.result)
    try:
        return action.results.load(data), True
    except Exception:
        return data, True


async def saga_so_far(engine: Engine, action: Action, head: Step, *, replayed: bool) -> CallResult:
    steps = await engine.journal.read(queries.unsettled_steps_of(head.run_id))
    value, _ = await stored_result(engine, action, head)
    return answers.saga_waiting(head, [step.id for step in steps if step.status in PENDING], value, replayed=replayed)


async def saga_error(engine: Engine, run_id: str, *, replayed: bool = False) -> SagaFlowError:
    run, steps = await engine.write(lambda tx: (tx.run(run_id), tx.read(queries.steps_of(run_id))), sync=False)
    return answers.saga_failed(run, steps, replayed=replayed)
