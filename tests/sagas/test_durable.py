"""Durable sagas: waiting, restarts and people. A number is that of the sagaflow-js behaviour covered."""

import asyncio
import gc
from datetime import timedelta

import pytest
from mcp import Client

from sagaflow_mcp import Refused, Retry, SagaFlowError, UsageError, sleep, step, wait_for_event
from sagaflow_mcp.engine.durable import DurableBody
from tests.sagas.kit import failure, parked, proposal, run_where, trail, until


@pytest.fixture
def serve(make_flow, shop, sink):
    def serve():
        flow = make_flow(sink=sink)
        put = shop.tool(flow, announce=lambda item: ("put", item))

        @flow.saga(durable=True, idempotent=True)
        async def order(last: str) -> list:
            await put("a")
            await step("closure", lambda: shop.put("b"), undo=lambda item: shop.take(item))
            await sleep("grace", timedelta(days=7))
            return [await wait_for_event("paid"), await put(last)]

        return flow, order

    return serve


async def test_39_40_restarts_repeat_no_step_and_no_event(serve, shop, sink, clock):
    flow, order = serve()
    async with flow:
        run_id = (await order.start("c")).run_id
        await parked(flow, run_id)
    clock.advance(days=7, seconds=-1)
    async with serve()[0] as flow:
        await parked(flow, run_id)
        assert (await trail(flow, run_id))[-1] == "grace started"
    clock.advance(1)
    async with serve()[0] as flow:
        await parked(flow, run_id)
        assert (await trail(flow, run_id))[-1] == "paid started"
    for restart in range(2):
        flow, order = serve()
        async with flow:
            if not restart:
                await flow.signal(run_id, "paid", {"cents": 5})
            assert await order.handle(run_id).result(60) == [{"cents": 5}, "c"]
            await flow.deliver()
    assert shop.log == ["+a", "+b", "+c"]
    assert [event.id.removeprefix(run_id) for event in sink.events] == [":00001", ":00002", ":completed"]


async def test_a_waiting_run_holds_no_task_and_no_closure(serve):
    flow, order = serve()
    async with flow:
        for handle in await order.start_all({"last": str(number)} for number in range(5)):
            await parked(flow, handle.run_id)
        await until(lambda: not flow.engine.tasks)
        gc.collect()
        assert not flow.engine.closures
        assert not [body for body in gc.get_objects() if type(body) is DurableBody and body.engine is flow.engine]


@pytest.mark.parametrize("how", ["fail", "cancel", "undo when complete"])
async def test_closures_are_recalled_for_undo_after_a_restart(serve, shop, clock, how):
    flow, order = serve()
    async with flow:
        run_id = (await order.start("no" if how == "fail" else "c")).run_id
        await parked(flow, run_id)
        await flow.signal(run_id, "paid")
        if how == "undo when complete":
            clock.advance(days=7)
            await order.handle(run_id).result(60)
    flow, order = serve()
    async with flow:
        if how == "undo when complete":
            assert (await flow.undo(run_id))["standing"] == []
            assert shop.log == ["+a", "+b", "+c", "-c", "-b", "-a"]
            return
        clock.advance(days=7) if how == "fail" else await flow.cancel(run_id)
        error = await failure(order.handle(run_id).result(60))
        with pytest.raises(SagaFlowError, match="run_closed"):
            await flow.signal(run_id, "paid")
    assert (error.outcome, shop.log) == ("compensated" if how == "fail" else "cancelled", ["+a", "+b", "-b", "-a"])


async def test_early_events_are_kept_in_order_and_a_late_one_times_out(flow, clock):
    @flow.saga(durable=True)
    async def collect() -> list:
        await sleep("first", 10)
        got = []
        try:
            while True:
                got.append(await wait_for_event("tick", timeout=60))
        except TimeoutError:
            await sleep("last", 10)
            return got

    handle = await collect.start()
    await parked(flow, handle.run_id)
    for payload in (1, {"password": "open sesame"}, b"\xff"):
        await flow.signal(handle.run_id, "tick", payload)
    for seconds in (10, 60, 10):
        await parked(flow, handle.run_id)
        assert "open sesame" not in str(await flow.inspect(handle.run_id))
        clock.advance(seconds)
    assert await handle.result(60) == [1, {"password": "open sesame"}, b"\xff"]


@pytest.mark.parametrize("decision", ["approve", "edit", "reject", "cancel", "expire"])
@pytest.mark.parametrize("undoable", [True, False])
async def test_a_step_that_needs_approval_parks_the_run(make_flow, shop, clock, decision, undoable):
    def serve():
        flow = make_flow()
        put = shop.tool(flow)
        held = shop.tool(flow, name="held", approve=True) if undoable else flow.irreversible(name="held")(shop.put)

        @flow.saga(durable=True)
        async def order() -> str:
            await put("a")
            item = await held("b")
            await sleep("after", 5)
            return await put(f"after {item}")

        return flow, order

    flow, order = serve()
    async with flow:
        run_id = (await order.start()).run_id
        step_id = await proposal(flow)
        await parked(flow, run_id)
    assert shop.log == ["+a"]
    flow, order = serve()
    async with flow:
        if decision in ("approve", "edit"):
            item = "b" if decision == "approve" else "c"
            await flow.approve(step_id, by="reviewer", arguments={"item": item})
            await parked(flow, run_id)
            clock.advance(5)
            assert await order.handle(run_id).result(60) == f"after {item}"
            assert shop.log == ["+a", f"+{item}", f"+after {item}"]
            return
        if decision == "expire":
            clock.advance(days=8)
        else:
            await (flow.cancel(run_id) if decision == "cancel" else flow.reject(step_id, by="reviewer"))
        outcome = (await failure(order.handle(run_id).result(60))).outcome
        with pytest.raises(SagaFlowError, match="run_closed"):
            await flow.approve(step_id, by="reviewer")
    expected = {"reject": "compensated", "cancel": "cancelled", "expire": "failed"}[decision]
    assert (outcome, shop.log) == (expected, ["+a"] if decision == "expire" else ["+a", "-a"])


async def test_a_pause_delays_a_run_and_does_not_fail_it(flow, shop, put, clock):
    @flow.saga(durable=True)
    async def order() -> str:
        await wait_for_event("go")
        return await put("a")

    handle = await order.start()
    await flow.pause(by="operator")
    await flow.signal(handle.run_id, "go")
    await parked(flow, handle.run_id)
    assert shop.log == []
    await flow.resume()
    clock.advance(60)
    assert await handle.result(60) == "a"


async def test_34_an_undo_is_retried_until_it_works(flow):
    tries = []

    async def undo(_):
        tries.append(1)
        if len(tries) < 8:
            raise TimeoutError

    @flow.saga(durable=True)
    async def order() -> None:
        await step("a", list, undo=undo, undo_retry_safe=True, undo_retry=Retry(attempts=None))
        raise Refused("no")

    assert ((await failure(order())).outcome, len(tries)) == ("compensated", 8)


async def test_41_42_a_replay_is_one_new_linked_run_of_a_closed_durable_saga(flow, shop, put):
    @flow.saga(durable=True, idempotent=True)
    async def order(item: str) -> str:
        await wait_for_event("go")
        return await put(item)

    @flow.saga
    async def inline() -> None:
        pass

    first = await order.start("a")
    for run_id, code in [
        (first.run_id, "in_progress"),
        ("r0", "not_found"),
        ((await inline.attempt()).run_id, "invalid"),
    ]:
        with pytest.raises(SagaFlowError, match=code):
            await flow.replay(run_id)
    await flow.signal(first.run_id, "go")
    await first.result(60)
    replay, again = await flow.replay(first.run_id), await flow.replay(first.run_id)
    await flow.signal(replay.run_id, "go")
    assert (await replay.result(60), again.run_id, again.deduplicated) == ("a", replay.run_id, True)
    assert (await flow.inspect(replay.run_id))["parent_id"] == first.run_id and shop.log == ["+a", "+a"]
    del flow.engine.actions["order"]
    with pytest.raises(SagaFlowError, match="not a durable saga of this flow"):
        await flow.replay(first.run_id)


async def test_44_a_batch_skips_held_keys_and_one_invalid_input_opens_nothing(serve):
    flow, order = serve()
    async with flow:
        with pytest.raises(SagaFlowError, match="invalid_arguments"):
            await order.start_all([{"last": "x"}, {"last": []}])
        assert (await flow.history())["steps"] == []
        first = await order.start("x")
        handles = await order.start_all({"last": last} for last in "xyy")
        assert [handle.deduplicated for handle in handles] == [True, False, True]
        assert (handles[0].run_id, handles[1].run_id) == (first.run_id, handles[2].run_id)


async def test_as_a_tool_it_answers_at_once_with_its_run(serve):
    flow, order = serve()
    async with flow, Client(flow.server) as client:
        first, again = [await client.call_tool("order", {"last": "c"}) for _ in range(2)]
        run_id = first.meta["sagaflow/receipt"]["run_id"]
        assert not first.is_error and "NOT DONE YET" in first.content[-1].text
        assert again.meta["sagaflow/receipt"]["run_id"] == run_id
        with pytest.raises(TimeoutError, match="still running"):
            await order.handle(run_id).result(0.01)


async def test_another_tenant_cannot_reach_a_run(serve):
    flow, order = serve()
    async with flow:
        run_id = (await order.start("c")).run_id
        with flow.scope(tenant="other"):
            assert not await flow.cancel(run_id)
            for reach in (flow.signal(run_id, "paid"), flow.replay(run_id), order.handle(run_id).result(1)):
                with pytest.raises(SagaFlowError, match="not_found"):
                    await reach


async def test_only_a_durable_saga_can_be_started_or_signalled(flow):
    @flow.saga
    async def inline() -> None:
        pass

    with pytest.raises(UsageError, match="durable=True"):
        await inline.start()
    with pytest.raises(SagaFlowError, match="not a durable saga"):
        await flow.signal((await inline.attempt()).run_id, "go")


async def test_an_unknown_step_unwinds_the_run_and_holds_its_key(flow, shop, put):
    @flow.saga(durable=True, idempotent=True)
    async def order() -> None:
        await put("a")
        await put("lost")

    handle = await order.start()
    assert (await run_where(flow, handle.run_id, lambda run: not run.is_open)).status == "failed"
    assert (await failure(order.start())).run_id == handle.run_id
    assert shop.log == ["+a", "+lost", "-a"]


async def test_two_servers_drive_each_run_once(serve, shop, clock):
    (one, order), (two, _) = serve(), serve()
    async with one, two:
        handles = await order.start_all({"last": f"c{number}"} for number in range(10))
        for handle in handles:
            await parked(one, handle.run_id)
            await two.signal(handle.run_id, "paid")
        clock.advance(days=7)
        await asyncio.gather(*(handle.result(60) for handle in handles))
    assert sorted(shop.log) == ["+a"] * 10 + ["+b"] * 10 + [f"+c{number}" for number in range(10)]
