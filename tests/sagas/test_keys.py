"""Keys, retries, scopes and validation. A number is that of the sagaflow-js behaviour that the test covers."""

import asyncio
import threading

import pytest
from mcp import Client
from pydantic import BaseModel, field_validator

from sagaflow_mcp import Refused, Retry, SagaFlow, SagaFlowError, UsageError, current_run, current_step, step
from sagaflow_mcp.journal.location import default_path
from tests.sagas.kit import failure, trail, until


@pytest.fixture
def order(flow, put):
    @flow.saga(idempotent=True)
    async def order(items: list[str]) -> list[str]:
        return [await put(item) for item in items]

    return order


async def test_28_a_repeat_gets_the_first_run_and_nothing_runs(shop, order, clock):
    first = await order.attempt(["a"])
    clock.advance(days=400)
    again = await order.attempt(items=["a"])
    assert (again.run_id, again.value, first.deduplicated, again.deduplicated) == (first.run_id, ["a"], False, True)
    assert shop.log == ["+a"]


async def test_29_a_repeat_of_a_running_saga_waits_and_shares_its_result(shop, order):
    gate = shop.hold("a")
    both = asyncio.gather(order.attempt(["a"]), order.attempt(["a"]))
    await shop.reached["a"].wait()
    gate.set()
    first, second = await both
    assert (second.run_id, second.value, second.deduplicated, shop.log) == (first.run_id, ["a"], True, ["+a"])


async def test_30_compensation_frees_the_key_for_one_new_run(flow, shop, put):
    answers = ["no", "b"]

    @flow.saga(idempotent=True)
    async def order() -> None:
        await put(answers.pop(0))

    failed, second, third = [await order.attempt() for _ in range(3)]
    assert (failed.ok, second.ok, third.run_id, shop.log) == (False, True, second.run_id, ["+b"])


@pytest.mark.parametrize("items", [["a", "lost"], ["stuck", "no"]])
async def test_04_a_key_stays_held_while_anything_stands_or_is_unknown(flow, shop, order, clock, items):
    shop.stuck.add("stuck")
    first = await failure(order(items))
    log = list(shop.log)
    clock.advance(days=400)
    again = await failure(order(items))
    assert (again.run_id, again.standing, again.replayed, shop.log) == (first.run_id, first.standing, True, log)
    shop.stuck.clear()
    if "lost" in items:
        await flow.resolve(first.standing[0]["step_id"], applied=False, by="reviewer")
    else:
        await flow.resolve(first.standing[0]["step_id"], applied=True, by="reviewer")
    assert (await order.attempt(items)).run_id != first.run_id


async def test_a_saga_whose_own_call_is_unknown_is_not_run_again_by_an_agent(flow, shop, put):
    @flow.saga
    async def order() -> None:
        await put("lost")

    async with Client(flow.server) as client:
        first = await client.call_tool("order", {})
        head = first.meta["sagaflow/receipt"]["step_id"]
        for extra in ({}, {"idempotency_key": "fresh"}, {"saga_repeat_of": head}):
            assert (await client.call_tool("order", extra)).is_error
    assert first.content[0].text.startswith("outcome_unknown") and shop.log == ["+lost"]


async def test_a_saga_is_one_tool_that_replays_and_can_be_undone(flow, shop, order):
    async with Client(flow.server) as client:
        first, again = [await client.call_tool("order", {"items": ["a", "b"]}) for _ in range(2)]
        assert again.structured_content["result"] == ["a", "b"] and again.meta["sagaflow/receipt"]["replayed"]
        await client.call_tool("saga_undo", {"ids": [first.meta["sagaflow/receipt"]["run_id"]]})
    assert shop.log == ["+a", "+b", "-b", "-a"]


async def test_a_key_function_and_a_key_per_call(flow, shop, put):
    @flow.saga(idempotent=lambda invoice: invoice)
    async def by_function(invoice: int, note: str) -> None:
        await put(note)

    @flow.saga
    async def plain(note: str) -> None:
        await put(note)

    for _ in range(2):
        await by_function(1, "a")
        await plain("b", idempotency_key="k")
        await plain("c")
    assert shop.log == ["+a", "+b", "+c", "+c"]
    assert (await by_function.attempt(1, "other")).error.code == "key_conflict"
    assert (await plain.attempt("other", idempotency_key="k")).error.code == "key_conflict"


async def test_31_33_retries_keep_the_key_back_off_to_a_cap_and_then_compensate(flow, shop, put, clock):
    seen = []

    async def busy():
        seen.append((current_step().idempotency_key, current_step().attempt))
        raise Refused("busy")

    @flow.saga
    async def order() -> None:
        await put("a")
        await step("busy", busy, undo=print, retry=Retry(attempts=5, delay=1, cap=5, jitter=0.25))

    error = await failure(order())
    assert seen == [(f"{error.run_id}-2", attempt) for attempt in range(1, 6)]
    assert all(0.75 * most <= pause < most for pause, most in zip(clock.slept, [1, 2, 4, 5], strict=True))
    assert len((await flow.inspect(f"{error.run_id}-2"))["attempts"]) == 5
    assert (error.outcome, shop.log) == ("compensated", ["+a", "-a"])


async def test_a_step_that_may_have_happened_is_not_retried_unless_that_is_safe(flow, shop):
    @flow.saga
    async def order(safe: bool) -> None:
        await step("a", lambda: shop.put("lost"), undo=shop.take, retry=3, retry_safe=safe)

    await failure(order(False))
    assert shop.log == ["+lost"]
    await failure(order(True))
    assert len(shop.log) >= 4


async def test_a_timeout_makes_a_step_unknown(flow, shop, put):
    @flow.saga
    async def order() -> None:
        await put("a")
        await step("slow", asyncio.Event().wait, undo=print, timeout=0.01)

    error = await failure(order())
    assert await trail(flow, error.run_id) == ["put undone", "slow unknown"]


async def test_a_thread_past_its_timeout_is_waited_for_and_undone(flow, shop):
    gate = threading.Event()

    def slow():
        gate.wait(60)
        return "slow"

    @flow.saga
    async def order() -> None:
        try:
            await step("slow", slow, undo=shop.take, timeout=0.2)
        finally:
            gate.set()

    assert ((await failure(order())).outcome, shop.log) == ("compensated", ["-slow"])


async def test_50_invalid_input_opens_no_run(flow, order):
    with pytest.raises(SagaFlowError, match=r"invalid_arguments.*items"):
        await order(5)
    assert (await order.attempt([object()])).error.code == "invalid_arguments"
    assert (await flow.history())["steps"] == []


class Trip(BaseModel):
    city: str

    @field_validator("city")
    @classmethod
    def upper(cls, city):
        return city.upper()


async def test_51_output_is_validated_and_kept_as_its_type_shaped_it(flow, shop, put):
    @flow.saga(idempotent=True)
    async def order(output: dict) -> Trip:
        await put("a")
        return output

    assert (await failure(order({"town": "Oslo"}))).outcome == "compensated" and shop.log == ["+a", "-a"]
    first, again = [await order.attempt({"city": "Oslo", "extra": 1}) for _ in range(2)]
    assert first.value == again.value == Trip(city="OSLO")
    assert (await flow.inspect(first.run_id))["output"] == {"city": "OSLO"}


async def test_52_repeated_names_are_numbered_in_call_order(flow):
    @flow.saga
    async def order() -> None:
        for _ in range(3):
            await step("notify", list, undo=print)

    assert await trail(flow, (await order.attempt()).run_id) == [f"notify{n} completed" for n in ("", "#2", "#3")]


async def test_57_a_saga_called_from_a_step_records_only_its_immediate_parent(flow):
    ids = []

    @flow.saga
    async def down(depth: int) -> None:
        ids.append(current_run().id)
        if depth:
            await step("child", lambda: down(depth - 1), undo=print)

    await down(2)
    assert [(await flow.inspect(run_id)).get("parent_id") for run_id in ids] == [None, *ids[:2]]


async def test_58_scopes_add_up_and_concurrent_runs_never_mix(flow):
    async def who():
        await asyncio.sleep(0)
        here = current_step()
        return [here.tenant, here.actor, here.context.db, here.run_id]

    @flow.saga(idempotent=True)
    async def order() -> list[str]:
        return await step("who", who, read=True)

    async def as_tenant(tenant):
        with flow.scope(tenant=tenant):
            attempt = await order.attempt()
            assert attempt.value == [tenant, "clerk", "pool", attempt.run_id]
            return attempt.run_id

    with flow.scope(actor="clerk", db="pool"):
        run_ids = await asyncio.gather(*(as_tenant(f"t{number}") for number in range(20)))
    assert len(set(run_ids)) == 20
    with pytest.raises(SagaFlowError, match="not_found"):
        await flow.inspect(run_ids[0])


async def test_63_with_no_journal_named_runs_go_to_the_users_own_file():
    async with SagaFlow("shop") as flow:
        assert flow.engine.journal.driver.place == str(default_path()) and default_path().exists()


async def test_a_sagas_own_key_parameter_is_its_key_however_it_is_passed(flow, shop, put):
    @flow.saga
    async def order(item: str, idempotency_key: str) -> str:
        return await put(item)

    assert [await order("a", "k"), await order("a", "k"), await order("a", idempotency_key="k")] == ["a"] * 3
    assert shop.log == ["+a"]


async def test_an_invented_key_is_no_part_of_an_idempotent_sagas_input(flow, shop, put):
    @flow.saga(idempotent=True)
    async def order(item: str, idempotency_key: str) -> str:
        return await put(item)

    for key in ("first", "invented"):
        await flow.call("order", {"item": "a", "idempotency_key": key})
    assert shop.log == ["+a"]


async def test_a_key_that_could_never_apply_is_refused(flow, shop):
    @flow.saga
    async def order() -> None:
        await step("put", lambda: shop.put("a"), undo=shop.take, key="invoice 1")

    assert "@flow.saga(key=" in (await failure(order())).message and shop.log == []
    with pytest.raises(UsageError, match=r"@flow.saga\(key="):
        flow.actions(shop, put={"undo": shop.take, "key": "item"})


async def test_the_window_of_a_saga_starts_when_a_caller_is_told(flow, shop, put, clock):
    @flow.saga
    async def order() -> str:
        return await put("a")

    gate = shop.hold("a")
    call = asyncio.ensure_future(flow.call("order"))
    await shop.reached["a"].wait()
    call.cancel()
    gate.set()
    await until(lambda: not flow.engine.driving)
    clock.advance(days=1)
    assert (await flow.call("order")).replayed and shop.log == ["+a"]
