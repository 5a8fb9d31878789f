"""A durable body that resumes meets exactly what it met before, or is stopped."""

import asyncio
import itertools
import random
from functools import partial

import pytest

from sagaflow_mcp import Limits, Refused, sleep, step, wait_for_event
from tests.sagas.kit import failure, parked, proposal, run_where, trail


@pytest.mark.parametrize("seed", range(6))
async def test_parallel_branches_replay_in_the_order_that_they_first_ran(flow, shop, seed):
    chance, orders = random.Random(seed), []

    @flow.step(undo=shop.take)
    async def put(item: str) -> str:
        for _ in range(chance.randrange(12)):
            await asyncio.sleep(0)
        return await shop.put(item)

    async def nested(depth, item):
        return (await asyncio.gather(nested(depth - 1, item)))[0] if depth else await put(item)

    @flow.saga(durable=True)
    async def order() -> None:
        seen = []

        async def branch(number):
            for at in range(4):
                seen.append(await nested(number, f"{number}.{at}"))

        await asyncio.gather(*map(branch, range(4)))
        orders.append(seen)
        await wait_for_event("go")
        await put(" ".join(seen))

    handle = await order.start()
    await parked(flow, handle.run_id)
    await flow.signal(handle.run_id, "go")
    await handle.result(20)
    assert len(orders) > 1 and all(seen == orders[0] for seen in orders)
    assert len(shop.log) == len(set(shop.log)) == 17


async def test_parallel_waits_each_wake_at_their_own_time(flow, shop, put, clock):
    @flow.saga(durable=True)
    async def order() -> None:
        async def after(wait, item):
            await wait
            await put(item)
            await sleep("rest", 1000)

        await asyncio.gather(
            after(sleep("long", 20), "c"), after(sleep("short", 10), "a"), after(wait_for_event("e"), "b")
        )

    handle = await order.start()
    for move, log in [(0, ""), (10, "+a"), ("e", "+a +b"), (10, "+a +b +c")]:
        await flow.signal(handle.run_id, move) if move == "e" else clock.advance(move)
        await parked(flow, handle.run_id)
        assert shop.log == log.split()
    clock.advance(1000)
    await handle.result(60)


async def race(*calls):
    tasks = [asyncio.ensure_future(call) for call in calls]
    done, losers = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
    for loser in losers:
        loser.cancel()
    return tasks.index(done.pop())


async def test_the_loser_of_a_race_takes_no_later_event(flow, clock):
    @flow.saga(durable=True)
    async def order() -> list:
        return [await race(wait_for_event("paid"), sleep("deadline", 10)), await wait_for_event("paid")]

    handle = await order.start()
    await parked(flow, handle.run_id)
    clock.advance(10)
    await parked(flow, handle.run_id)
    await flow.signal(handle.run_id, "paid", "late")
    assert await handle.result(20) == [1, "late"]


async def test_a_proposal_that_loses_a_race_is_withdrawn(flow, shop, clock):
    held = shop.tool(flow, approve=True)

    @flow.saga(durable=True)
    async def order() -> int:
        winner = await race(held("a"), sleep("deadline", 10))
        await wait_for_event("go")
        return winner

    handle = await order.start()
    step_id = await proposal(flow)
    await parked(flow, handle.run_id)
    clock.advance(10)
    await parked(flow, handle.run_id)
    assert (await flow.inspect(step_id))["status"] == "withdrawn"
    await flow.signal(handle.run_id, "go")
    assert (await handle.result(20), shop.log) == (1, [])


class SoldOut(Exception):
    def __init__(self, kind):
        self.kind = kind

    def __str__(self):
        return f"no {self.kind} left"


async def test_55_reads_and_refusals_are_met_again_without_running(flow, shop):
    calls = []

    class Stock:
        async def count(self) -> int:
            calls.append("count")
            return len(calls)

    stock = flow.actions(Stock())

    @flow.read
    async def price() -> int:
        calls.append("price")
        return len(calls)

    @flow.step(undo=print, refusals=SoldOut)
    async def car() -> None:
        calls.append("car")
        raise SoldOut("car")

    def state():
        calls.append("state")
        if calls.count("state") == 1:
            raise Refused("no such room")

    @flow.saga(durable=True)
    async def order() -> list:
        met = [await stock.count(), await price()]
        try:
            await car()
        except SoldOut as error:
            met.append(str(error))
        try:
            await step("room", lambda: shop.put("room"), undo=shop.take, state=state)
        except Refused:
            met.append("no room")
        await wait_for_event("go")
        return met

    handle = await order.start()
    await parked(flow, handle.run_id)
    await flow.signal(handle.run_id, "go")
    assert await handle.result(20) == [1, 2, "no car left", "no room"]
    assert (calls, shop.log) == (["count", "price", "car", "state"], [])


async def test_parking_takes_no_step_from_a_finally_block(flow, shop, put):
    @flow.saga(durable=True)
    async def order() -> None:
        try:
            await wait_for_event("go")
        finally:
            await put("last")

    handle = await order.start()
    await parked(flow, handle.run_id)
    assert shop.log == []
    await flow.signal(handle.run_id, "go")
    await handle.result(20)
    assert shop.log == ["+last"]


async def original(put):
    await put("a")
    await asyncio.gather(put("b"), put("c"))
    await wait_for_event("go")
    await put("d")


async def inserted(put):
    await step("new", lambda: put("new"), undo=print)
    await original(put)


async def other_arguments(put):
    await put("z")
    await asyncio.gather(put("b"), put("c"))
    await wait_for_event("go")


async def cut_short(put):
    await put("a")


async def raises_early(put):
    await put("a")
    raise KeyError("a new bug")


async def no_longer_parallel(put):
    for item in "abc":
        await put(item)
    await wait_for_event("go")


async def sleeps_instead(put):
    await put("a")
    await asyncio.gather(put("b"), put("c"))
    await sleep("go", 0)
    await put("d")


async def new_sibling(put):
    await put("a")
    await asyncio.gather(put("b"), put("c"), put("new"))


@pytest.mark.parametrize(
    "changed", [inserted, other_arguments, cut_short, raises_early, no_longer_parallel, sleeps_instead, new_sibling]
)
async def test_a_changed_body_is_flagged_does_nothing_and_goes_on_once_restored(make_flow, shop, clock, changed):
    def serve(body, **options):
        flow = make_flow(**options)
        put = shop.tool(flow)

        @flow.saga(durable=True)
        async def order() -> None:
            await body(put)

        return flow, order

    flow, order = serve(original)
    async with flow:
        run_id = (await order.start()).run_id
        await parked(flow, run_id)
    async with serve(changed, limits=Limits(wait=3))[0] as flow:
        await flow.signal(run_id, "go")
        run = await run_where(flow, run_id, lambda run: run.flag or not run.is_open)
    assert "code changed" in run.flag and shop.log == ["+a", "+b", "+c"]
    clock.advance(minutes=10)
    flow, order = serve(original)
    async with flow:
        await order.handle(run_id).result(60)
        assert "flag" not in await flow.inspect(run_id)
    assert shop.log == ["+a", "+b", "+c", "+d"]


async def test_a_flagged_run_can_be_cancelled(flow, shop, put):
    bodies = [original]

    @flow.saga(durable=True)
    async def order() -> None:
        await bodies[-1](put)

    handle = await order.start()
    await parked(flow, handle.run_id)
    bodies.append(cut_short)
    await flow.signal(handle.run_id, "go")
    await run_where(flow, handle.run_id, lambda run: run.flag)
    assert await flow.cancel(handle.run_id)
    assert (await failure(handle.result(60))).outcome == "cancelled"
    assert await trail(flow, handle.run_id) == ["put undone", "put#2 undone", "put#3 undone", "go withdrawn"]


class Job:
    def __init__(self, name, pay):
        self.name, self.pay, self.calls = name, pay, 0

    def run(self):
        self.calls += 1
        self.pay({"name": self.name})


@pytest.mark.parametrize(
    "given_by", ["default", "closure", "partial", "template", "helper", "undo", "inner", "object", "method"]
)
async def test_a_loop_that_replays_in_another_order_pays_nobody_twice(flow, given_by):
    people, paid = [{"name": name, "letter": "x" * 9000} for name in ("ann", "bob")], []

    def pay(person):
        paid.append(person["name"])

    async def pay_through_a_helper(person):
        await step("pay", lambda: pay(person), undo=paid.clear)

    @flow.saga(durable=True)
    async def payroll() -> None:
        first, second = people  # as a set's order differs after a restart
        if given_by == "helper":
            await pay_through_a_helper(first)
        elif given_by == "undo":
            await step("pay", lambda: pay(people[0]), undo=lambda: paid.remove(first["name"]))
        else:
            runs = {
                "default": lambda one=first: pay(one),
                "closure": lambda: pay(first),
                "partial": partial(pay, first),
                "template": lambda text=t"{first}": pay(*text.values),
            }
            job, inner = Job(first["name"], pay), lambda: pay(first)
            runs |= {"inner": lambda: inner(), "object": lambda: job.run(), "method": job.run}
            await step("pay", runs[given_by], undo=paid.clear)
        await wait_for_event("go")
        await pay_through_a_helper(second)

    handle = await payroll.start()
    await parked(flow, handle.run_id)
    people.reverse()
    await flow.signal(handle.run_id, "go")
    run = await run_where(flow, handle.run_id, lambda run: run.flag)
    assert "step pay now has another value in" in run.flag and paid == ["ann"]


async def test_what_may_well_differ_at_a_replay_is_not_compared(flow):
    calls, wakings = [], itertools.count()

    @flow.saga(durable=True)
    async def order() -> int:
        api_token, tries, items = f"rotated-{next(wakings)}", 0, ["b", "a"]
        client, headers, dsn = Job("client", id), {"Authorization": api_token}, f"postgres://app:{api_token}@db/shop"

        def send():
            nonlocal tries
            tries += 1
            client.run()
            items.sort()
            headers.setdefault("User-Agent", "shop")
            calls.append(dsn + api_token)

        for _ in range(2):
            await step("send", send, undo=calls.clear)
        await wait_for_event("go")
        return len(calls)

    handle = await order.start()
    await parked(flow, handle.run_id)
    await flow.signal(handle.run_id, "go")
    assert await handle.result(20) == 2


async def test_a_secret_in_a_steps_name_is_masked_and_still_replays(flow):
    @flow.saga(durable=True)
    async def rotate(token: str) -> None:
        await step(f"revoke {token}", lambda: None, undo=lambda: None)
        await sleep(f"after {token}", 0)
        await wait_for_event("go")

    handle = await rotate.start("hunter2hunter2")
    await parked(flow, handle.run_id)
    await flow.signal(handle.run_id, "go")
    await handle.result(20)
    assert await trail(flow, handle.run_id) == ["revoke *** completed", "after *** completed", "go completed"]
