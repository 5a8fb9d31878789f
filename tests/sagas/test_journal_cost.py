"""What a saga asks of the journal, and what happens while the journal is away."""

import asyncio
import sqlite3
import time

import pytest

from sagaflow_mcp import Limits, SagaFlow, SagaFlowError, current_run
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
