"""Inline sagas that fail. A number in a name is that of the sagaflow-js behaviour that the test covers."""

import asyncio
import threading
from dataclasses import dataclass

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagaflow_mcp import Proposed, Refused, SagaError, UsageError, current_step, sleep, step
from sagaflow_mcp.testing import memory_flow
from tests.sagas.kit import Shop, failure, run_where, trail, until


@pytest.fixture
def order(flow, put):
    @flow.saga
    async def order(items: list[str]) -> list[str]:
        return [await put(item) for item in items]

    return order


async def test_17_a_refused_step_undoes_the_others_in_reverse(flow, shop, order):
    error = await failure(order(["a", "b", "no"]))
    assert shop.log == ["+a", "+b", "-b", "-a"]
    assert await trail(flow, error.run_id) == ["put undone", "put#2 undone", "put#3 failed"]
    assert error.outcome == "compensated"


async def test_18_a_step_that_may_have_happened_is_unknown_and_never_called_undone(shop, order):
    error = await failure(order(["a", "lost"]))
    assert shop.log == ["+a", "+lost", "-a"]
    assert (error.code, error.outcome, [one["name"] for one in error.standing]) == (
        "outcome_unknown",
        "failed",
        ["put#2"],
    )


async def test_18_an_unknown_step_that_its_check_confirms_is_undone_too(flow, shop):
    put = shop.tool(flow, check=lambda item: item)

    @flow.saga
    async def order() -> None:
        await put("lost")
        await put("no")

    assert (await failure(order())).outcome == "compensated"
    assert shop.log == ["+lost", "-lost"]


async def test_19_a_step_without_an_undo_stands_but_a_read_does_not(flow, shop):
    @flow.saga
    async def order(read: bool) -> None:
        await step("note", lambda: shop.put("a"), read=read)
        raise ValueError("out of stock")

    error = await failure(order(False))
    assert (error.outcome, error.standing[0]["name"], error.failed_step) == ("failed", "note", None)
    assert (await failure(order(True))).outcome == "compensated"


async def test_20_25_a_failed_undo_lets_the_others_run_and_the_error_says_all(flow, shop, order, sink):
    shop.stuck.add("b")
    attempt = await order.attempt(["a", "b", "c", "no"])
    error = attempt.error
    assert shop.log == ["+a", "+b", "+c", "-c", "-a"]
    assert (attempt.ok, attempt.value, attempt.run_id) == (False, None, error.run_id)
    assert (error.outcome, error.failed_step, error.undone) == ("failed", "put#4", ["put#3", "put"])
    assert [one["name"] for one in error.standing] == ["put#2"] and isinstance(error.__cause__, Refused)
    await flow.deliver()
    assert sink.types == ["saga.failed"]
    shop.stuck.clear()
    assert (await flow.undo(error.run_id))["standing"] == [] and shop.log[5:] == ["-b"]


async def test_21_32_an_undo_gets_the_result_the_cause_and_a_key_of_its_own(flow):
    seen = []

    async def run():
        return current_step().idempotency_key

    async def undo(key):
        seen.append((key, current_step().idempotency_key, current_step().cause))

    @flow.saga
    async def order() -> None:
        await step("a", run, undo=undo)
        raise ValueError("too late")

    run_id = (await failure(order())).run_id
    assert seen == [(f"{run_id}-1", f"{run_id}-1:undo", "ValueError: too late")]
    assert (await flow.inspect(f"{run_id}-1"))["undo"]["attempts"][0]["outcome"] == "undone"


async def test_22_parallel_steps_are_undone_in_reverse_start_order(flow, shop, put):
    gate = shop.hold("a")

    @flow.saga
    async def order() -> None:
        async def second():
            await put("b")
            gate.set()

        await asyncio.gather(put("a"), second())
        await put("no")

    await failure(order())
    assert shop.log == ["+b", "+a", "-b", "-a"]


async def by_gather(calls):
    await asyncio.gather(*(call() for call in calls))


async def by_task_group(calls):
    async with asyncio.TaskGroup() as group:
        for call in calls:
            group.create_task(call())


async def by_anyio(calls):
    async with anyio.create_task_group() as group:
        for call in calls:
            group.start_soon(call)


@pytest.mark.parametrize("together", [by_gather, by_task_group, by_anyio])
@pytest.mark.parametrize("durable", [False, True])
async def test_23_siblings_settle_before_anything_is_undone(flow, shop, put, together, durable):
    gate = shop.hold("slow")

    @flow.saga(durable=durable)
    async def order() -> None:
        await put("a")
        await together([lambda: put("slow"), lambda: put("no1"), lambda: put("no2")])

    failing = asyncio.ensure_future(failure(order()))
    await shop.reached["slow"].wait()
    run_id = (await flow.history())["steps"][0]["run_id"]
    await run_where(flow, run_id, lambda run: run.phase == "unwinding")
    assert shop.log == ["+a"]
    gate.set()
    error = await failing
    assert shop.log == ["+a", "+slow", "-slow", "-a"]
    assert (error.outcome, error.failed_step) == ("compensated", "put#3")
    assert "no1 is sold out" in str(error)


async def test_24_a_body_that_returns_with_a_step_still_going_fails_by_name(flow, shop, put):
    tasks = []

    @flow.saga
    async def order() -> None:
        await put("a")
        tasks.append(asyncio.ensure_future(step("loose", lambda: shop.put("b"), undo=shop.take)))

    error = await failure(order())
    assert "loose still going" in str(error) and error.outcome == "compensated"
    assert shop.log in (["+a", "-a"], ["+a", "+b", "-b", "-a"])


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("forgotten", ["put", "stamp", "inner", "adhoc"])
async def test_24_a_call_that_is_never_awaited_fails_by_name_and_does_not_run(flow, shop, put, forgotten):
    @flow.step(undo=shop.take)
    def stamp(item: str) -> str:
        shop.log.append("unrecorded")
        return item

    @flow.saga
    async def inner(item: str) -> None:
        await put(item)

    @flow.saga
    async def order() -> None:
        await put("a")
        {"put": put, "stamp": stamp, "inner": inner, "adhoc": lambda item: step("adhoc", list)}[forgotten]("b")

    assert f"{forgotten} never awaited" in str(await failure(order()))
    assert shop.log == ["+a", "-a"]


async def test_a_def_tool_is_a_recorded_step_in_a_thread_and_plain_outside(flow, shop):
    @flow.step(undo=shop.take)
    def stamp(item: str) -> str:
        return f"{item} {threading.current_thread() is threading.main_thread()}"

    @flow.saga
    async def order() -> str:
        return await stamp("a")

    attempt = await order.attempt()
    assert (attempt.value, stamp("a")) == ("a False", "a True")
    assert await trail(flow, attempt.run_id) == ["stamp completed"]


async def test_a_refusal_can_be_caught_but_an_unknown_outcome_cannot(flow, shop, put):
    @flow.saga
    async def order(first: str, then_fail: bool = False) -> str:
        try:
            return await put(first)
        except Exception:
            if then_fail:
                raise KeyError("unrelated") from None
            return await put("fallback")

    assert await order("no") == "fallback"
    assert (await failure(order("lost"))).failed_step == "put"
    assert (await failure(order("no", True))).failed_step is None
    assert shop.log == ["+fallback", "+lost"]


async def test_35_36_37_a_cancel_lets_the_step_finish_and_cannot_be_swallowed(flow, shop, put):
    @flow.saga
    async def order() -> None:
        for item in "abcd":
            try:
                await put(item)
            except Exception:
                continue

    for stuck, outcome, log in [((), "cancelled", "+a +b -b -a"), (["b"], "failed", "+a +b -a")]:
        shop.__init__()
        shop.stuck.update(stuck)
        gate, failing = shop.hold("b"), asyncio.ensure_future(failure(order()))
        await shop.reached["b"].wait()
        run_id = (await flow.history())["steps"][0]["run_id"]
        assert await flow.cancel(run_id)
        gate.set()
        assert ((await failing).outcome, shop.log) == (outcome, log.split())
        assert not await flow.cancel(run_id)


@pytest.mark.parametrize("turns", [*range(8), None])
async def test_a_caller_that_is_cancelled_at_any_point_leaves_nothing_standing(flow, shop, order, turns):
    gate = shop.hold("b")
    caller = asyncio.ensure_future(order(["a", "b", "c"]))
    for _ in range(turns or 0):
        await asyncio.sleep(0)
    if turns is None:
        await shop.reached["b"].wait()
    caller.cancel()
    await asyncio.wait([caller])
    gate.set()
    await until(lambda: not flow.engine.tasks)
    assert shop.log in ([], ["+a", "-a"], ["+a", "+b", "-b", "-a"])


async def test_56_a_nested_saga_joins_the_run(flow, shop, put):
    @flow.saga
    async def charge() -> None:
        await step("authorise", lambda: shop.put("hold"), undo=shop.take)

    @flow.saga
    async def order() -> None:
        await put("a")
        await asyncio.gather(charge(), charge())
        await put("no")

    error = await failure(order())
    assert error.undone == ["charge#2/authorise", "charge/authorise", "put"]
    assert {one["run_id"] for one in (await flow.history())["steps"]} == {error.run_id}


async def test_half_a_nested_saga_never_stands_in_a_completed_run(flow, shop, order):
    @flow.saga
    async def outer(items: list[str]) -> str:
        try:
            await order(items)
        except Refused:
            return "went without"
        return "all"

    assert await outer(["no"]) == "went without"
    assert (await failure(outer(["a", "no"]))).failed_step == "order/put#2"
    assert shop.log == ["+a", "-a"]


@dataclass
class Room:
    number: int


released = []


def release(room: Room) -> None:
    released.append(room)


async def test_a_later_process_finds_a_named_undo_and_reports_a_closure_as_standing(make_flow):
    released.clear()

    def serve():
        flow = make_flow()

        @flow.saga
        async def order() -> None:
            await step("named", lambda: Room(7), undo=release)
            await step("typed", lambda: Room(9), undo=released.append, returns=Room)
            await step("closure", lambda: Room(8), undo=lambda room: released.append(room))

        return flow, order

    flow, order = serve()
    async with flow:
        run_id = (await order.attempt()).run_id
    async with serve()[0] as flow:
        report = await flow.undo(run_id)
    assert released == [Room(9), Room(7)]
    assert report["undone"] == [f"{run_id}-2", f"{run_id}-1"] and "closure" in report["standing"][0]["reason"]


@pytest.mark.parametrize(
    ("misuse", "named"),
    [
        (lambda: sleep("nap", 1), "durable=True"),
        (lambda: step("saga_mine", list), "reserved"),
        (lambda: step("a/b", list), "reserved"),
        (lambda: step("", list), "needs a name"),
        (lambda: step("value", 5), "takes a function"),
        (lambda: step("typo", list, undo=print, retyr=2), "retyr="),
        (lambda: step("costly", list, undo=print, approve=True), "durable=True"),
    ],
)
async def test_53_a_misuse_is_named_and_earlier_work_is_undone(flow, shop, put, misuse, named):
    @flow.saga
    async def order() -> None:
        await put("a")
        await misuse()

    assert named in str(await failure(order()))
    assert shop.log == ["+a", "-a"]


async def test_a_result_that_is_not_json_is_named_and_its_effect_stays_recorded(flow):
    @flow.saga
    async def order() -> None:
        await step("odd", object, undo=print)

    error = await failure(order())
    assert "odd happened, but its result cannot be stored" in str(error)
    assert (error.outcome, await trail(flow, error.run_id)) == ("failed", ["odd completed"])


def test_verbs_outside_a_body_and_a_def_saga_are_refused():
    with pytest.raises(UsageError, match="only in the body"):
        step("a", list)
    with pytest.raises(UsageError, match="async def"):
        memory_flow().saga(print)


@pytest.mark.parametrize("approved", [True, False])
async def test_an_irreversible_call_runs_after_the_body_once_approved(flow, shop, put, approved):
    @flow.irreversible
    async def mail() -> None:
        shop.log.append("mail")

    @flow.saga
    async def order() -> str:
        waiting = await mail()
        assert isinstance(waiting, Proposed)
        await put("a")
        return waiting.step_id

    attempt = await order.attempt()
    assert shop.log == ["+a"]
    await (flow.approve if approved else flow.reject)(attempt.value, by="reviewer")
    run = await run_where(flow, attempt.run_id, lambda run: not run.is_open)
    assert (run.status, shop.log[1:]) == (("completed", ["mail"]) if approved else ("compensated", ["-a"]))


@given(st.lists(st.lists(st.sampled_from(["a", "a", "a", "no", "lost", "stuck"]), min_size=1, max_size=3), max_size=4))
def test_whatever_fails_the_error_tells_exactly_what_stands(stages):
    stages = [[f"{kind}{at}.{number}" for number, kind in enumerate(stage)] for at, stage in enumerate(stages)]
    flow, shop = memory_flow(), Shop()
    put = shop.tool(flow, undo_retry=1)
    shop.stuck = {item for stage in stages for item in stage if item.startswith("stuck")}

    @flow.saga
    async def order() -> None:
        for stage in stages:
            await asyncio.gather(*map(put, stage))

    async def check():
        async with flow:
            try:
                await order()
            except SagaError as error:
                standing = {(await flow.inspect(one["step_id"]))["arguments"]["item"] for one in error.standing}
                assert (error.outcome == "compensated") == (not standing)
            else:
                standing = {item for stage in stages for item in stage}
        made, undone = ([line[1:] for line in shop.log if line[0] == sign] for sign in "+-")
        assert len(set(made)) == len(made) and set(made) - set(undone) == standing
        assert undone == [item for item in reversed(made) if item not in standing]

    asyncio.run(check())
