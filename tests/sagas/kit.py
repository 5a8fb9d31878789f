"""A provider whose effects are counted outside the journal, and ways to wait for a run."""

import asyncio
import inspect
from collections import defaultdict

import pytest

from sagaflow_mcp import Refused, SagaError


class Shop:
    """An item's name says how it behaves: `no...` is refused, `lost...` happens and then loses its answer."""

    def __init__(self):
        self.log = []
        self.stuck = set()  # items whose undo is refused
        self.gates = {}  # items that wait for an asyncio.Event before they happen
        self.reached = defaultdict(asyncio.Event)

    async def put(self, item: str) -> str:
        self.reached[item].set()
        if item in self.gates:
            await self.gates[item].wait()
        if item.startswith("no"):
            raise Refused(f"{item} is sold out")
        self.log.append(f"+{item}")
        if item.startswith("lost"):
            raise ConnectionError("the answer was lost")
        return item

    async def take(self, item: str) -> None:
        if item in self.stuck:
            raise Refused(f"{item} is stuck")
        self.log.append(f"-{item}")

    def tool(self, flow, **options):
        return flow.step(undo=self.take, **options)(self.put)

    def hold(self, item):
        return self.gates.setdefault(item, asyncio.Event())


async def until(condition):
    async with asyncio.timeout(60):
        while True:
            found = condition()
            if found := (await found if inspect.isawaitable(found) else found):
                return found
            await asyncio.sleep(0.01)


async def failure(awaitable) -> SagaError:
    with pytest.raises(SagaError) as caught:
        await awaitable
    return caught.value


async def trail(flow, run_id):
    return [f"{step['name']} {step['status']}" for step in (await flow.inspect(run_id))["steps"]]


async def run_where(flow, run_id, condition):
    async def look():
        run = await flow.engine.run(run_id)
        return run if condition(run) else None

    return await until(look)


async def parked(flow, run_id):
    """The run once it is waiting, with nobody driving it."""
    now = flow.engine.clock.now
    return await run_where(
        flow,
        run_id,
        lambda run: run.is_open and run.owner is None and (run.wake_at is None or run.wake_at > now()),
    )


async def proposal(flow):
    async def look():
        return [step["step_id"] for step in (await flow.history(status="proposed"))["steps"]]

    return (await until(look))[0]
