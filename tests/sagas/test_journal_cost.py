"""What a saga asks of the journal, and what happens while the journal is away."""

import asyncio
import sqlite3
import threading
import time

import pytest

from sagaflow_mcp import Limits, Observer, SagaFlow, SagaFlowError, current_run, sleep, step
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.testing import MemorySink
from tests.sagas.kit import run_where, trail, until


@pytest.mark.parametrize("steps", [0, 1, 3, 20])
@pytest.mark.parametrize("durable", [False, True])
async def test_n_steps_take_n_plus_one_synced_commits(flow, put, steps, durable):
    @flow.saga(durable=durable, idempotent=True, announce=lambda _: ("ordered", {}))
    async def order() -> None:
        for number in range(steps):
            await put(str(number))

    before = flow.engine.journal.synced_commits
    await order()
    await flow.deliver()
    # `start` answers before the body runs, so a durable run's start is one more.
    assert flow.engine.journal.synced_commits - before == steps + 1 + durable


async def test_parallel_steps_share_a_synced_commit(flow, put):
    @flow.saga
    async def order() -> None:
        await asyncio.gather(*(put(str(number)) for number in range(10)))

    before = flow.engine.journal.synced_commits
    await order()
    assert flow.engine.journal.synced_commits - before == 2


@pytest.mark.parametrize("durable", [False, True])
async def test_an_outcome_is_in_the_journal_before_the_body_takes_its_next_step(flow, make_flow, put, durable):
    async with make_flow() as onlooker:

        @flow.saga(durable=durable)
        async def order() -> list[str]:
            await put("a")
            if flow.engine.journal.shared:  # there it is sent and not waited for, and goes though the loop is blocked
                time.sleep(1)
                assert flow.engine.journal._boarding is None
            return await trail(onlooker, current_run().id)

        assert await order() == ["put completed"]


class Breakable(SqliteDriver):
    away = False

    def commit(self):
        if self.away:
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        super().commit()


@pytest.mark.parametrize("when", ["26 in the step", "27 at the close"])
async def test_26_27_a_record_that_fails_is_written_later_and_nothing_is_misreported(tmp_path, shop, when):
    driver, sink = Breakable(tmp_path / "journal.db"), MemorySink()
    flow = SagaFlow("shop", journal=driver, sink=sink, limits=Limits(wait=1))

    @flow.step(undo=shop.take)
    async def put(item: str) -> str:
        driver.away = "step" in when
        return await shop.put(item)

    @flow.saga
    async def order() -> None:
        await put("a")
        driver.away = "close" in when

    async with flow:
        with pytest.raises(SagaFlowError, match=r"outcome_unknown.*not recorded yet") as caught:
            await asyncio.wait_for(order(), 20)
        assert (shop.log, sink.events) == (["+a"], [])
        driver.away = False
        run = await run_where(flow, caught.value.receipt["run_id"], lambda run: not run.is_open)
        await until(lambda: sink.events)
        assert (run.status, shop.log, sink.types) == ("completed", ["+a"], ["saga.completed"])


async def test_a_failed_saga_whose_journal_goes_away_never_says_that_nothing_ran(tmp_path, shop):
    driver = Breakable(tmp_path / "journal.db")
    flow = SagaFlow("shop", journal=driver, limits=Limits(wait=0.5))
    put = shop.tool(flow)

    def lose_the_journal():
        driver.away = True

    @flow.saga
    async def order() -> None:
        await put("a")
        await step("label", lambda: None, undo=lose_the_journal)
        raise ValueError

    async with flow:
        attempt = await order.attempt()
        driver.away = False
        assert (attempt.error.code, shop.log) == ("outcome_unknown", ["+a"])
        await until(lambda: shop.log == ["+a", "-a"])


async def test_a_disk_that_hangs_keeps_no_caller_waiting_for_ever(tmp_path, shop):
    driver, back = Breakable(tmp_path / "journal.db"), threading.Event()
    flow = SagaFlow("shop", journal=driver, limits=Limits(wait=0.5))

    @flow.step(undo=shop.take)
    async def put(item: str) -> str:
        flow.engine.journal._committer._sync_seconds = 1  # a slow disk is written from a thread
        driver.commit = lambda: back.wait(60) and Breakable.commit(driver)
        return await shop.put(item)

    async with flow:
        try:
            for item, code in (("a", "outcome_unknown"), ("b", "not_recorded")):
                with pytest.raises(SagaFlowError, match=code):
                    await asyncio.wait_for(flow.call("put", {"item": item}), 20)
        finally:
            back.set()
        assert (await flow.call("put", {"item": "a"})).replayed
    assert shop.log == ["+a"]


async def test_a_long_undo_lets_other_tasks_run(flow):
    turns, seen = 0, set()

    async def undo():
        seen.add(turns)

    @flow.step(undo=undo)
    async def mark(number: int) -> None:
        pass

    @flow.saga
    async def order() -> None:
        for number in range(100):
            await mark(number)
        raise ValueError

    attempt = asyncio.create_task(order.attempt())
    while not attempt.done():
        turns += 1
        await asyncio.sleep(0)
    assert len(attempt.result().error.undone) == 100
    assert len(seen) >= 10


async def test_43_a_durable_start_that_cannot_be_recorded_starts_nothing(tmp_path, shop):
    driver = Breakable(tmp_path / "journal.db")
    flow = SagaFlow("shop", journal=driver)
    put = shop.tool(flow)

    @flow.saga(durable=True)
    async def order() -> None:
        await put("a")

    async with flow:
        driver.away = True
        with pytest.raises(SagaFlowError, match="not_recorded"):
            await order.start()
        driver.away = False
        assert ((await flow.history())["steps"], shop.log) == ([], [])


def make_unreadable(driver):
    async def fetch(*_):
        error = sqlite3.OperationalError("disk I/O error")
        error.sqlite_errorcode = sqlite3.SQLITE_IOERR
        raise error

    driver.fetch = fetch


async def test_a_durable_run_that_cannot_be_followed_never_says_that_nothing_ran(tmp_path, shop):
    driver = SqliteDriver(tmp_path / "journal.db")
    flow = SagaFlow("shop", journal=driver)
    put = shop.tool(flow)

    @flow.saga(durable=True)
    async def order() -> None:
        await put("a")
        make_unreadable(driver)
        await sleep("later", 3600)

    async with flow:
        attempt = await order.attempt()
        del driver.fetch
        assert (attempt.error.code, shop.log) == ("outcome_unknown", ["+a"])
        assert (await flow.engine.run(attempt.run_id)).is_open


async def test_an_agents_step_whose_unwinding_cannot_be_followed_never_says_that_nothing_ran(tmp_path, shop):
    driver = SqliteDriver(tmp_path / "journal.db")
    flow = SagaFlow("shop", journal=driver)

    @flow.step(undo=shop.take)
    async def put(item: str) -> str:
        make_unreadable(driver)
        return await shop.put(item)

    async with flow:
        run_id = (await flow.call("saga_begin", {"goal": "shop"})).value["run_id"]
        with pytest.raises(SagaFlowError, match=r"outcome_unknown.*still being undone"):
            await flow.call("put", {"item": "lost", "saga_run_id": run_id})
        del driver.fetch


async def test_a_retry_that_ran_the_tool_again_never_says_that_nothing_ran(tmp_path, shop):
    driver, tries = Breakable(tmp_path / "journal.db"), []

    class FailsAfterTheOutcome(Observer):
        def on_step(self, step):
            driver.away = step.status == "completed"

    flow = SagaFlow("shop", journal=driver, observers=[FailsAfterTheOutcome()])

    @flow.step(undo=shop.take, idempotent=True)
    async def put(item: str) -> str:
        tries.append(item)
        if len(tries) == 1:
            raise ConnectionError
        return await shop.put(item)

    async with flow:
        for _ in range(2):
            with pytest.raises(SagaFlowError, match="outcome_unknown"):
                await flow.call("put", {"item": "a"})
        driver.away = False
        assert (await flow.call("put", {"item": "a"})).replayed and shop.log == ["+a"]


async def test_a_retry_whose_outcome_cannot_be_written_is_still_answered(tmp_path, shop):
    driver, tries = Breakable(tmp_path / "journal.db"), []
    flow = SagaFlow("shop", journal=driver, limits=Limits(wait=0.5))

    @flow.step(undo=shop.take, idempotent=True)
    async def put(item: str) -> str:
        tries.append(item)
        if len(tries) == 1:
            raise ConnectionError
        driver.away = True
        return await shop.put(item)

    async with flow:
        for said in ("may or may not", "not recorded yet"):
            with pytest.raises(SagaFlowError, match=f"outcome_unknown.*{said}"):
                await asyncio.wait_for(flow.call("put", {"item": "a"}), 10)
        driver.away = False
        assert (await flow.call("put", {"item": "a"})).replayed and shop.log == ["+a"]
