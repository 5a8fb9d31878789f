"""Bodies that do what Python allows: change their steps' results, cancel their own task, give up waiting."""

import asyncio
from dataclasses import dataclass
from typing import Any

import pytest

from sagaflow_mcp import Limits, Refused, SagaFlowError, current_step, step
from tests.sagas.kit import failure, proposal, until


@dataclass
class Basket:
    items: list[str]


async def test_an_undo_gets_the_result_as_it_was_returned_whatever_the_body_did_to_it(flow):
    refunded = []

    def empty(basket: Basket) -> None:
        refunded.extend(basket.items)

    @flow.saga
    async def order() -> None:
        charges = await step("deposit", lambda: ["deposit"], undo=refunded.extend)
        charges += await step("balance", lambda: ["balance"], undo=refunded.extend)
        basket = await step("basket", lambda: Basket(["tea"]), undo=empty)
        basket.items.clear()
        raise ValueError

    assert (await failure(order())).outcome == "compensated"
    assert refunded == ["tea", "balance", "deposit"]


@pytest.mark.parametrize("changed", [False, True])
async def test_an_undo_gets_the_very_object_if_no_type_says_how_to_rebuild_it(flow, changed):
    basket, seen = Basket([]), []

    @flow.saga
    async def order() -> None:
        (await step("basket", lambda: basket, undo=seen.append)).items.extend(["tea"] * changed)
        raise ValueError

    await failure(order())
    assert seen[0] is basket


@pytest.mark.parametrize("durable", [False, True])
async def test_text_that_looks_like_json_reaches_a_step_and_its_undo_as_text(flow, durable):
    seen = []

    @flow.step(undo=lambda: seen.append(current_step().args["value"]))
    def store(value: Any) -> None:
        seen.append(value)

    @flow.saga(durable=durable)
    async def order(text: str | list[str]) -> None:
        await store(text)
        raise ValueError

    await failure(order('["a"]'))
    assert seen == ['["a"]', '["a"]']
    await flow.call("store", {"value": '["b"]'})  # a model's call is read as the SDK reads it
    assert seen[-1] == ["b"]


async def cancel_own_task():
    """What a hand-made watchdog does."""
    asyncio.current_task().cancel()
    await asyncio.sleep(60)


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    ("where", "outcome"), [("body", "compensated"), ("read", "compensated"), ("step", "failed"), ("undo", "failed")]
)
async def test_code_that_cancels_its_own_task_fails_the_run(flow, shop, put, where, outcome, durable):
    look = flow.read(cancel_own_task)

    @flow.saga(durable=durable)
    async def order() -> None:
        await put("a")
        if where == "undo":
            await step("watched", lambda: None, undo=cancel_own_task)
            raise ValueError
        await {"body": cancel_own_task, "read": look, "step": lambda: step("watched", cancel_own_task)}[where]()

    call = asyncio.ensure_future(order.attempt())
    await asyncio.wait([call], timeout=20)
    assert (call.result().error.outcome, shop.log) == (outcome, ["+a", "-a"])


async def test_a_tool_that_cancels_its_own_task_is_unknown(flow):
    flow.irreversible(approve=False)(cancel_own_task)
    call = asyncio.ensure_future(flow.call("cancel_own_task"))
    await asyncio.wait([call], timeout=20)
    assert (call.exception().code, call.exception().step.status) == ("outcome_unknown", "unknown")


async def test_a_body_can_time_out_a_read(flow):
    @flow.read
    async def slow() -> None:
        await asyncio.sleep(60)

    @flow.saga
    async def order() -> str:
        try:
            async with asyncio.timeout(0):
                await slow()
        except TimeoutError:
            return "gave up"

    assert await order() == "gave up"


async def test_a_write_that_a_nested_saga_stopped_waiting_for_is_still_half_of_it(flow, shop, put):
    gate = shop.hold("a")

    @flow.saga
    async def inner() -> None:
        writing = asyncio.ensure_future(put("a"))
        await shop.reached["a"].wait()
        writing.cancel()
        gate.set()
        await put("no")

    @flow.saga
    async def outer() -> None:
        with pytest.raises(Refused):
            await inner()

    await failure(outer())
    assert shop.log == ["+a", "-a"]


async def test_a_repeat_of_a_running_saga_shares_its_proposals(make_flow, shop):
    async with make_flow(limits=Limits(wait=10)) as flow:
        put, send, gate = shop.tool(flow), flow.irreversible(name="send")(shop.put), shop.hold("a")

        @flow.saga
        async def order() -> None:
            await put("a")
            await send("b")

        both = asyncio.gather(flow.call("order"), flow.call("order"))
        await shop.reached["a"].wait()
        gate.set()
        first, second = await both
    assert (first.status, second.status, second.run_id, second.replayed) == ("proposed", "proposed", first.run_id, True)


async def test_a_saga_whose_proposal_expires_lists_what_stands(flow, shop, put, clock):
    send = flow.irreversible(name="send")(shop.put)

    @flow.saga(durable=True)
    async def order() -> None:
        await put("a")
        await send("b")

    handle = await order.start()
    await proposal(flow)
    clock.advance(days=8)
    error = await failure(handle.result(60))
    assert (error.outcome, [one["name"] for one in error.standing], shop.log) == ("failed", ["put"], ["+a"])
    assert f"Still standing: {handle.run_id}-1" in error.message and "unwound" not in error.message


async def test_a_caller_is_let_go_when_its_flow_closes_during_a_long_undo(make_flow):
    undone = []

    async def slowly(number: int) -> None:
        await asyncio.sleep(0.02)
        undone.append(number)

    async with make_flow(limits=Limits(wait=0.3)) as flow:

        @flow.saga
        async def order() -> None:
            for _ in range(100):
                await step("item", lambda: 1, undo=slowly)
            raise ValueError

        call = asyncio.ensure_future(order())
        await until(lambda: undone)
    await asyncio.wait([call], timeout=10)
    assert call.cancelled() or isinstance(call.exception(), SagaFlowError)


async def test_the_engines_tasks_do_not_go_through_the_programs_task_factory(flow, put, shop):
    """An eager factory would run a step before its saga had noted it."""
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, work, **options):
        made.append(work.__qualname__)
        return asyncio.Task(work, loop=loop, **options)

    @flow.saga
    async def order() -> None:
        loop.set_task_factory(factory)
        await put("a")
        loop.set_task_factory(None)

    await order()
    assert (shop.log, [name for name in made if name.startswith("Body.")]) == (["+a"], [])
