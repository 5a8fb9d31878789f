"""An undo that something else gets in the way of: an approval, a crash, or a journal that is away for a moment."""

import asyncio
import sqlite3
import threading

import pytest

from sagaflow_mcp import Limits, SagaFlow, SagaFlowError, sleep, step, wait_for_event
from sagaflow_mcp.engine import decisions, runs, undoing
from sagaflow_mcp.journal.sqlite import SqliteDriver
from tests.faults.support import run_sql
from tests.sagas.kit import failure, parked, run_where, until

LARGE = "x" * 5000


class Flaky(SqliteDriver):
    """Each of its faults happens once."""

    fails_to_read_a_blob = False
    hangs_until = None

    async def fetch(self, sql, params):
        if self.fails_to_read_a_blob and "saga_blob" in sql:
            self.fails_to_read_a_blob = False
            error = sqlite3.OperationalError("disk I/O error")
            error.sqlite_errorcode = sqlite3.SQLITE_IOERR
            raise error
        return await super().fetch(sql, params)

    def begin(self, *, sync, wait):
        self.syncs = sync
        return super().begin(sync=sync, wait=wait)

    def commit(self):
        if self.syncs and self.hangs_until is not None:
            back, self.hangs_until = self.hangs_until, None
            back.wait(60)
        super().commit()


def slow_to_undo(flow, shop):
    began, may_end = asyncio.Event(), asyncio.Event()

    async def take(item: str) -> None:
        began.set()
        await may_end.wait()
        await shop.take(item)

    flow.step(undo=take, undo_retry_safe=True)(shop.put)
    return began, may_end


async def begin(flow):
    return (await flow.call("saga_begin", {"goal": "order"})).value["run_id"]


async def test_a_step_approved_while_another_of_its_saga_is_being_undone_still_runs(flow, shop):
    began, may_end = slow_to_undo(flow, shop)

    @flow.irreversible
    async def ship() -> None:
        shop.log.append("shipped")

    run_id = await begin(flow)
    extra = await flow.call("put", {"item": "a", "saga_run_id": run_id})
    shipping = await flow.call("ship", {"saga_run_id": run_id})
    await flow.call("saga_commit", {"run_id": run_id})
    undoing = asyncio.ensure_future(flow.undo(extra.step_id))
    await began.wait()
    await flow.approve(shipping.step_id, by="ana")
    await parked(flow, run_id)
    may_end.set()
    await undoing
    run = await asyncio.wait_for(run_where(flow, run_id, lambda run: not run.is_open), 20)
    assert (run.status, shop.log) == ("completed", ["+a", "-a", "shipped"])


async def test_an_undo_is_recorded_though_its_step_was_moved_to_another_target_meanwhile(flow, shop):
    began, may_end = slow_to_undo(flow, shop)
    done = await flow.call("put", {"item": "a"})
    undoing = asyncio.ensure_future(flow.undo(done.step_id))
    await began.wait()
    await decisions.retarget(flow.engine, done.run_id, "elsewhere")
    may_end.set()
    assert (await asyncio.wait_for(undoing, 20))["undone"] == [done.step_id]
    assert shop.log == ["+a", "-a"]


@pytest.mark.sqlite_only
async def test_an_undo_of_two_open_sagas_keeps_its_order_across_a_restart(make_flow, shop):
    async with make_flow(limits=Limits(wait=0.2)) as first:
        began, _ = slow_to_undo(first, shop)
        one, other = await begin(first), await begin(first)
        for item, run_id in zip("abcde", (one, other, one, other, one), strict=True):
            await first.call("put", {"item": item, "saga_run_id": run_id})
        with pytest.raises(SagaFlowError, match="in_progress"):
            await first.undo([one, other])
        assert began.is_set()

    async def take(item: str) -> None:
        await asyncio.sleep(0.3 if item == "d" else 0)
        await shop.take(item)

    second = make_flow()
    second.step(undo=take, undo_retry_safe=True)(shop.put)
    async with second:
        for run_id in (one, other):
            assert (await run_where(second, run_id, lambda run: not run.is_open)).status == "compensated"
    assert shop.log[5:] == ["-e", "-d", "-c", "-b", "-a"]


async def test_a_read_that_fails_for_a_moment_leaves_no_step_standing(tmp_path, shop):
    driver = Flaky(tmp_path / "journal.db")
    flow = SagaFlow("shop", journal=driver)
    put = shop.tool(flow)

    @flow.saga
    async def order() -> None:
        await put(LARGE)
        driver.fails_to_read_a_blob = True
        raise ValueError

    async with flow:
        error = await failure(order())
    assert not driver.fails_to_read_a_blob
    assert (error.outcome, shop.log) == ("compensated", [f"+{LARGE}", f"-{LARGE}"])


async def test_a_read_that_fails_for_a_moment_leaves_no_step_unsettled(tmp_path, shop):
    driver = Flaky(tmp_path / "journal.db")
    flow, asked = SagaFlow("shop", journal=driver), []

    async def check(item: str) -> str:
        asked.append(item)
        if len(asked) == 1:
            driver.fails_to_read_a_blob = True
            raise ConnectionError
        return item

    put = shop.tool(flow, check=check)

    @flow.saga
    async def order() -> None:
        await put(f"lost {LARGE}")

    async with flow:
        error = await failure(order())
    assert (error.outcome, len(shop.log)) == ("compensated", 2)


async def test_a_value_that_is_gone_for_good_leaves_its_step_standing_and_the_rest_undone(tmp_path, shop):
    flow = SagaFlow("shop", journal=tmp_path / "journal.db")
    put = shop.tool(flow)

    @flow.saga
    async def order() -> None:
        await put("a")
        await put(LARGE)
        run_sql(tmp_path / "journal.db", "DELETE FROM saga_blob")
        raise ValueError

    async with flow:
        error = await failure(order())
    assert (error.outcome, error.undone) == ("failed", ["put"])
    assert "is missing from the journal" in error.standing[0]["reason"]


async def test_a_disk_that_hangs_on_an_intent_refuses_the_call_and_never_runs_it(tmp_path, shop, monkeypatch):
    monkeypatch.setattr("sagaflow_mcp.journal.batches.QUICK_COMMIT_SECONDS", 0)  # a slow disk is written from a thread
    driver, back = Flaky(tmp_path / "journal.db"), threading.Event()
    flow = SagaFlow("shop", journal=driver, limits=Limits(wait=0.5))
    shop.tool(flow)
    async with flow:
        driver.hangs_until = back
        try:
            with pytest.raises(SagaFlowError, match=r"not_recorded: put did not run.*gave no answer"):
                await asyncio.wait_for(flow.call("put", {"item": "a"}), 20)
        finally:
            back.set()
        await until(lambda: run_sql(driver.path, "SELECT status FROM saga_step") == [("failed",)])
        assert shop.log == []
        assert not (await flow.call("put", {"item": "a"})).replayed
    assert shop.log == ["+a"]


async def test_a_locked_journal_does_not_hold_up_a_handles_timeout(tmp_path, shop):
    flow = SagaFlow("shop", journal=tmp_path / "journal.db", limits=Limits(wait=2))
    put, gate = shop.tool(flow), shop.hold("a")

    @flow.saga(durable=True)
    async def order() -> None:
        await put("a")

    async with flow:
        handle = await order.start()
        await shop.reached["a"].wait()
        other = sqlite3.connect(tmp_path / "journal.db", isolation_level=None)
        other.execute("BEGIN IMMEDIATE")
        try:
            with pytest.raises(TimeoutError, match="still running"):
                await handle.result(timeout=0.05)
        finally:
            other.close()
            gate.set()
        await handle.result()


async def test_a_run_whose_driver_was_cancelled_before_it_began_is_driven_again(flow, put):
    run_id = await begin(flow)
    cancelled = runs.drive(flow.engine, run_id)
    cancelled.cancel()  # as when its event loop ends, and the flow is then used on another
    await asyncio.wait([cancelled])
    assert (await flow.call("saga_commit", {"run_id": run_id})).value["status"] == "completed"


async def test_a_read_that_fails_for_a_moment_loses_no_undo_in_a_durable_sagas_closure(tmp_path, shop):
    driver = Flaky(tmp_path / "journal.db")
    flow = SagaFlow("shop", journal=driver)

    @flow.saga(durable=True)
    async def order(item: str) -> None:
        await step("put", lambda: shop.put("a"), undo=lambda put: shop.take(put))
        await wait_for_event("paid")

    async with flow:
        handle = await order.start(LARGE)
        await parked(flow, handle.run_id)
        driver.fails_to_read_a_blob = True
        await flow.cancel(handle.run_id)
        assert ((await failure(handle.result())).outcome, shop.log) == ("cancelled", ["+a", "-a"])


async def test_a_durable_run_taken_by_a_commit_that_reported_a_fault_still_resumes(flow, put, shop, clock):
    @flow.saga(durable=True)
    async def order() -> None:
        await sleep("a while", 60)
        await put("a")

    engine, run_id = flow.engine, (await order.start()).run_id
    await run_where(flow, run_id, lambda run: run.owner is None and run.wake_at > clock.now())
    await engine.journal.write(lambda tx: tx.update_run(tx.run(run_id), owner=engine.owner.id, wake_at=None))
    clock.advance(61)
    assert ((await runs.advance(engine, run_id)).status, shop.log) == ("completed", ["+a"])


async def test_a_late_take_back_leaves_another_processs_undo_alone(flow, put):
    done = await flow.engine.step((await flow.call("put", {"item": "a"})).step_id)
    run = await flow.engine.run(done.run_id)

    def claim_then_take_back(tx):
        tx.move_step(done, "undoing", owner="another", detail_json=done.detail_with(undo={"run_id": run.id}))
        undoing._take_back(tx, done, run, flow.engine.owner.id)
        theirs = tx.step(done.id).status
        undoing._take_back(tx, done, run, "another")
        return theirs, tx.step(done.id).status

    assert await flow.engine.journal.write(claim_then_take_back) == ("undoing", "completed")
