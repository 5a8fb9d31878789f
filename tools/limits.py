"""Input past each limit is refused quickly, and at ten times the size the cost grows in proportion.

python tools/limits.py [--quick]

It runs under a cap on memory where the system has one (Linux). Times are processor time, so that a busy
machine does not move them; memory is the most that Python held beyond the input.
"""

import argparse
import asyncio
import gc
import itertools
import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from sagaflow_mcp import CannotUndo, Limits, SagaFlow, SagaFlowError, wait_for_event
from sagaflow_mcp.proxy.trees import Reader

MIB = 1024 * 1024
HEADROOM_BYTES = 1024 * MIB
REFUSAL_SECONDS_MAX = 1.0
REFUSAL_BYTES_MAX = 6  # times the limit on arguments
# In proportion is ten times; a square would be a hundred.
GROWTH_MAX = 25
QUICK_LIMITS = Limits(argument_bytes=MIB, snapshot_bytes=MIB, steps_per_run=50, pending_proposals=20)

Work = Callable[[], Awaitable[Any]]


class Cost(NamedTuple):
    seconds: float
    memory: int

    def __str__(self) -> str:
        return f"{self.seconds * 1000:,.1f} ms, {self.memory / MIB:,.2f} MiB"


class Desk:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self.flow = flow = SagaFlow("limits", journal=folder / "journal.db", limits=limits)
        self.folder, self.effects, self.fresh = folder, 0, itertools.count().__next__

        async def nothing(_: object) -> None:
            return None

        @flow.step(undo=nothing)
        async def echo(n: int, value: Any = None) -> Any:
            self.effects += 1
            return value

        @flow.irreversible
        async def send(n: int, value: Any = None) -> None:
            self.effects += 1

        @flow.saga
        async def many(n: int, steps: int) -> None:
            for number in range(steps):
                await echo(number)

        @flow.saga
        async def logins(n: int, steps: int) -> None:
            for number in range(steps):
                await echo(number, {"token": f"secret-{number}-of-it"})

        @flow.saga(durable=True)
        async def waiting(n: int) -> None:
            await wait_for_event("go")

    async def call(self, tool: str, **arguments: Any) -> Any:
        return (await self.flow.call(tool, {"n": self.fresh(), **arguments})).receipt

    async def begin(self) -> str:
        return str((await self.flow.call("saga_begin", {"goal": "many steps"})).value["run_id"])

    async def calls(self, count: int, tool: str, **arguments: Any) -> None:
        for _ in range(count):
            await self.call(tool, **arguments)

    async def echo_and_search(self, value: Any) -> None:
        await self.call("echo", value=value)
        await self.flow.history("word")

    async def saga_and_undo(self, steps: int) -> None:
        report = await self.flow.undo((await self.call("many", steps=steps))["run_id"])
        assert len(report["undone"]) >= steps, report

    async def agent_saga(self, steps: int) -> None:
        run_id = await self.begin()
        await self.calls(steps, "echo", saga_run_id=run_id)
        await self.flow.call("saga_commit", {"run_id": run_id})

    async def proposals(self, count: int) -> None:
        with self.flow.scope(actor=f"agent {self.fresh()}"):
            await self.calls(count, "send")

    async def snapshot(self, size: int) -> None:
        with open(file := self.folder / "large", "wb") as opened:
            opened.truncate(size)
        Reader(self.flow.engine.vault.hash_bytes, self.flow.engine.limits.snapshot_bytes).whole(str(file))


@asynccontextmanager
async def new_desk(limits: Limits) -> AsyncIterator[Desk]:
    with tempfile.TemporaryDirectory() as folder:
        desk = Desk(Path(folder), limits)
        async with desk.flow:
            await desk.echo_and_search({"password": "warms the caches"})
            yield desk


async def cost_of(work: Work) -> Cost:
    """It runs twice, since tracing memory slows it."""
    gc.collect()
    started = time.process_time()
    await work()
    seconds = time.process_time() - started
    tracemalloc.start()
    try:
        await work()
        return Cost(seconds, tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def nested(depth: int) -> Any:
    value: Any = 0
    for _ in range(depth):
        value = [value]
    return value


async def past_limits(desk: Desk, limits: Limits) -> AsyncIterator[tuple[str, Work]]:
    """Each input is made only when its turn comes, so that they do not share the memory cap."""
    flow, size = desk.flow, limits.argument_bytes
    loop: list[Any] = []
    loop += [loop] * 1000
    values: dict[str, Callable[[], Any]] = {
        "text just past the limit": lambda: "x" * size,
        "text ten times the limit": lambda: "x" * (10 * size),
        "non-ASCII text ten times the limit": lambda: "é" * (5 * size),
        "a list of small numbers": lambda: [0] * size,
        "a list of large numbers": lambda: [10**18] * (size // 16),
        "a list that contains itself": lambda: loop,
        "nesting just past the limit": lambda: nested(limits.nesting),
        "nesting of 100,000": lambda: nested(100_000),
    }
    for name, make in values.items():
        yield name, partial(desk.call, "echo", value=make())
    held, waiting = await desk.call("send"), await desk.call("waiting")
    yield "an approver's edit", partial(flow.approve, held["step_id"], by="reviewer", arguments={"value": "x" * size})
    yield "a signal", partial(flow.signal, waiting["run_id"], "go", "x" * size)
    yield "a history query", partial(flow.history, " ".join(f"w{n}" for n in range(100_000)))
    yield "a file snapshot", partial(desk.snapshot, limits.snapshot_bytes + 1)
    await desk.calls(limits.pending_proposals - 1, "send")
    yield "one proposal too many", partial(desk.call, "send")
    await desk.calls(limits.steps_per_run, "echo", saga_run_id=(run_id := await desk.begin()))
    yield "one step too many", partial(desk.call, "echo", saga_run_id=run_id)


async def refusals(limits: Limits) -> list[str]:
    problems: list[str] = []

    async def refused(name: str, work: Work) -> None:
        effects = desk.effects
        try:
            await work()
            problems.append(f"{name} was accepted")
        except (SagaFlowError, CannotUndo) as error:
            if getattr(error, "code", "too_large") != "too_large" or desk.effects != effects:
                problems.append(f"{name} was not refused cleanly: {error}")

    async with new_desk(limits) as desk:
        async for name, work in past_limits(desk, limits):
            await desk.flow.engine.journal.index()  # so that background work is not charged to a refusal
            cost = await cost_of(partial(refused, name, work))
            print(f"refusing {name}: {cost}", flush=True)
            if cost.seconds > REFUSAL_SECONDS_MAX or cost.memory > REFUSAL_BYTES_MAX * limits.argument_bytes:
                problems.append(f"refusing {name} took {cost}")
    return problems


def _records(count: int, field: str) -> list[dict[str, str]]:
    return [{field: f"value-{n}-of-it", "note": f"word {n}"} for n in range(count)]


# The usual size, and the work at a size.
SHAPES: dict[str, tuple[int, Callable[[Desk, int], Work]]] = {
    "characters of text": (MIB, lambda desk, n: partial(desk.echo_and_search, "a word, " * (n // 8))),
    "characters of credential-like text": (
        100_000,
        lambda desk, n: partial(desk.echo_and_search, "token='a " * (n // 9)),
    ),
    "records": (5000, lambda desk, n: partial(desk.echo_and_search, _records(n, "name"))),
    "records with a secret each": (2000, lambda desk, n: partial(desk.echo_and_search, _records(n, "password"))),
    "steps of a saga, then undone": (1000, lambda desk, n: partial(desk.saga_and_undo, n)),
    "steps with a secret each": (300, lambda desk, n: lambda: desk.call("logins", steps=n)),
    "steps of an agent's saga": (1000, lambda desk, n: partial(desk.agent_saga, n)),
    "pending proposals": (100, lambda desk, n: partial(desk.proposals, n)),
    "bytes of a file snapshot": (20 * MIB, lambda desk, n: partial(desk.snapshot, n)),
}


async def growth(divisor: int) -> list[str]:
    problems = []
    for name, (usual, work_at) in SHAPES.items():
        size, costs = usual // divisor, []
        for scale in (1, 10, 10):  # a virtual machine pays its host for memory that it touches for the first time
            async with new_desk(Limits(wait=600)) as desk:
                costs.append(await cost_of(work_at(desk, scale * size)))
        small, large = costs[0], min(costs[1:])
        # A cost too small to measure counts as a floor.
        times = large.seconds / max(small.seconds, 0.01), large.memory / max(small.memory, MIB // 4)
        print(f"{size:,} {name}: {small}; ten times as many: {large} (x{times[0]:.1f}, x{times[1]:.1f})", flush=True)
        problems += [f"the cost of {name} grows out of proportion"] if max(times) > GROWTH_MAX else []
    return problems


def cap_memory() -> None:
    if sys.platform == "linux":
        import resource

        cap = psutil.Process(os.getpid()).memory_info().vms + HEADROOM_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        print(f"Address space is capped at {cap / MIB:,.0f} MiB.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="lower limits and a fiftieth of the sizes")
    quick = parser.parse_args().quick
    cap_memory()
    problems = asyncio.run(refusals(QUICK_LIMITS if quick else Limits())) + asyncio.run(growth(50 if quick else 1))
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "All refused quickly, and all in proportion.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
