"""A tool that a body hands to a thread would run outside its saga."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import pytest

from sagaflow_mcp import SagaError, step


@pytest.mark.parametrize(
    "shape", ["executor", "with_partial", "closure", "pool", "mapped", "thread", "nested", "bound", "inner"]
)
async def test_a_body_that_hands_a_tool_to_a_thread_does_nothing(flow, shape):
    sent = []

    @flow.irreversible
    def send(to: str) -> None:
        sent.append(to)

    @flow.saga
    async def executor() -> None:
        await asyncio.get_running_loop().run_in_executor(None, send, "all")

    @flow.saga
    async def with_partial() -> None:
        await asyncio.get_running_loop().run_in_executor(None, partial(send, to="all"))

    @flow.saga(durable=True)
    async def closure() -> None:
        await asyncio.get_running_loop().run_in_executor(None, lambda: send("all"))

    @flow.saga
    async def pool() -> None:
        with ThreadPoolExecutor() as threads:
            threads.submit(send, "all")

    @flow.saga
    async def thread() -> None:
        threading.Thread(target=send, args=("all",)).start()

    @flow.saga
    async def nested() -> None:
        await executor()

    @flow.saga
    async def mapped() -> None:
        list(ThreadPoolExecutor().map(send, ["all"]))

    @flow.saga
    async def bound() -> None:
        for tool in [send]:
            job = partial(tool, "all")
            await asyncio.get_running_loop().run_in_executor(None, job)

    @flow.saga
    async def inner() -> None:
        def work():
            send("all")

        await asyncio.get_running_loop().run_in_executor(None, work)

    sagas = {one.__name__: one for one in (executor, with_partial, closure, pool, mapped, thread, nested, bound, inner)}
    with pytest.raises(SagaError, match=r"gives send to .* Write `await send\(...\)`"):
        await sagas[shape]()
    assert sent == []


@pytest.mark.parametrize("shape", ["starred", "lazily", "applied"])
async def test_a_body_that_hands_a_tool_to_a_multiprocessing_pool_does_nothing(flow, shape):
    sent = []

    @flow.irreversible
    def send(to: str) -> None:
        sent.append(to)

    async def starred() -> None:
        ThreadPool(1).starmap(send, [["all"]])

    async def lazily() -> None:
        list(ThreadPool(1).imap(send, ["all"]))

    async def applied() -> None:
        ThreadPool(1).apply_async(send, ["all"]).get()

    with pytest.raises(SagaError, match="gives send to"):
        await flow.saga(locals()[shape])()
    assert sent == []


async def test_a_body_may_use_threads_for_other_work(flow):
    held = []

    @flow.step(undo=held.remove)
    def hold(seat: str) -> str:
        held.append(seat)
        return seat

    @flow.saga
    async def book() -> str:
        loop = asyncio.get_running_loop()
        await step("both", lambda: asyncio.to_thread(ThreadPoolExecutor(1).submit(hold, "1a").result))
        await asyncio.gather(*map(hold, ["2a"]))
        await asyncio.gather(*itertools.starmap(hold, [["2b"]]))
        await SimpleNamespace(submit=lambda tool, seat: tool(seat)).submit(hold, "3a")
        await loop.run_in_executor(None, len, hold.__name__)
        return await loop.run_in_executor(None, str.upper, await hold("1b"))

    assert (await book(), held) == ("1B", ["1a", "2a", "2b", "3a", "1b"])
