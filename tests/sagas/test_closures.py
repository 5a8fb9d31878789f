"""Steps whose functions read the body's variables."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from sagaflow_mcp import Refused, sleep, step
from tests.sagas.kit import failure, parked


class Slotted:
    __slots__ = ("who",)

    def __getattr__(self, name):
        raise KeyError(name)


@pytest.fixture
def held():
    return set()


async def failing(flow, body, **options):
    @flow.saga(**options)
    async def book() -> None:
        await body()
        raise Refused("no crew")

    return (await book.attempt()).error


async def failing_after_a_replay(flow, clock, body):
    @flow.saga(durable=True)
    async def book() -> None:
        await body()
        await sleep("rest", 10)
        raise Refused("no crew")

    handle = await book.start()
    await parked(flow, handle.run_id)
    clock.advance(10)
    return await failure(handle.result(60))


@pytest.mark.parametrize("durable", [False, True])
async def test_an_undo_that_would_get_a_later_seat_is_stopped_and_its_step_stands(flow, held, durable):
    async def body():
        for seat in "ABC":
            await step("hold", lambda: held.add(seat), undo=lambda: held.discard(seat), undo_retry=1)  # noqa: B023

    error = await failing(flow, body, durable=durable)
    assert (error.outcome, error.undone, held) == ("failed", [], {"A"})
    assert "lambda seat=seat" in error.standing[0]["reason"]


async def test_parallel_steps_that_would_all_take_the_last_seat_take_none(flow, held):
    async def body():
        steps = []
        try:
            for seat in "AB":
                steps.append(step("hold", lambda: held.add(seat), undo=held.clear))  # noqa: B023
        finally:
            await asyncio.gather(*steps, return_exceptions=True)

    error = await failing(flow, body)
    assert ("reads the variable seat" in error.message, held) == (True, set())


async def test_a_variable_changed_after_its_only_step_is_noticed_by_the_undo(flow, held):
    held.add("B")  # somebody else's

    async def body():
        for seat in "AB":
            if seat not in held:
                await step("hold", lambda: held.add(seat), undo=lambda: held.discard(seat), undo_retry=1)  # noqa: B023

    assert ((await failing(flow, body)).outcome, held) == ("failed", {"A", "B"})


@pytest.mark.parametrize("durable", [False, True])
async def test_closures_that_get_the_right_values_are_left_alone(flow, held, durable):
    def hold(seat):
        if seat == "taken":
            raise Refused("taken")
        held.add(seat)
        return seat

    async def through_a_helper(seat):
        got = await step("helped", lambda: hold(seat), undo=lambda: held.discard(got))

    async def body():
        for seat in "AB":
            await step("by result", lambda: hold(seat), undo=lambda got: held.discard(got))  # noqa: B023
            await through_a_helper(seat.lower())
        for choice in ("taken", "C"):
            try:
                await step("first free", lambda: hold(choice), undo=lambda: held.discard(choice))  # noqa: B023
            except Refused:
                continue
        order = "d"
        order = await step("renamed", lambda: hold(order.upper()), undo=lambda: held.discard(order))
        count = 0

        def add():
            nonlocal count
            count += 1

        for _ in "12":
            await step("count", add, undo=lambda: held.discard(count))

    error = await failing(flow, body, durable=durable)
    assert (error.outcome, len(error.undone), held) == ("compensated", 8, set())


@pytest.mark.parametrize("shape", [list, tuple, lambda each: each])
async def test_the_coroutines_that_an_undo_returns_are_awaited(flow, held, shape):
    async def release(seat):
        held.discard(seat)

    async def body():
        await step("hold", lambda: held.update("AB"), undo=lambda: shape(release(seat) for seat in "AB"))

    assert ((await failing(flow, body)).outcome, held) == ("compensated", set())


@pytest.mark.parametrize("shape", ["named", "partial", "lambda", "listed"])
async def test_an_undo_that_returns_its_function_uncalled_has_not_undone(flow, held, shape):
    undos = {
        "named": lambda: held.clear,
        "partial": lambda: partial(held.discard, "A"),
        "lambda": lambda: lambda: held.clear(),
        "listed": lambda: [partial(held.discard, seat) for seat in "A"],
    }
    error = await failing(flow, lambda: step("hold", lambda: held.add("A"), undo=undos[shape]))
    assert (error.outcome, error.undone, held) == ("failed", [], {"A"})
    assert "without calling it" in error.standing[0]["reason"]


async def test_an_undo_may_return_a_function_that_it_removed(flow):
    handlers = {}
    error = await failing(flow, lambda: step("add", lambda: handlers.update(a=print), undo=lambda: handlers.pop("a")))
    assert (error.outcome, handlers) == ("compensated", {})


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("shape", ["key", "bound", "attribute", "nested", "whole", "half", "partial", "grown", "list"])
async def test_an_undo_whose_record_was_changed_in_place_is_stopped(flow, durable, shape):
    charged, refunded = [], []

    def charge(order):
        charged.append(order["who"])

    def refund(order):
        refunded.append(order["who"])

    async def body():
        order, record, batch, amounts = {"to": {}}, Slotted(), [], {}
        run, undo = {
            "key": (lambda: charged.append(order["who"]), lambda _: refunded.append(order["who"])),
            "bound": (lambda o=order: charged.append(o["who"]), lambda o=order: refunded.append(o["who"])),
            "attribute": (lambda: charged.append(record.who), lambda: refunded.append(record.who)),
            "nested": (lambda: charged.append(order["to"]["who"]), lambda: refunded.append(order["to"]["who"])),
            "whole": (lambda: charge(order), lambda: refund(order)),
            "half": (lambda: charge(order), lambda: refunded.append(order.get("who"))),
            "partial": (partial(charge, order), partial(refund, order)),
            "grown": (lambda: charged.append(max(amounts)), lambda: refunded.append(max(amounts))),
            "list": (lambda: charged.extend(batch), lambda: refunded.extend(batch)),
        }[shape]
        for who in "ab":
            order["who"] = order["to"]["who"] = record.who = who
            batch[:], amounts[who] = [who], 5
            await step("pay", run, undo=undo, undo_retry=1)

    error = await failing(flow, body, durable=durable)
    assert (error.outcome, error.undone, charged, refunded) == ("failed", ["pay#2"], ["a", "b"], ["b"])
    assert "its own copy" in error.standing[0]["reason"]


async def test_a_record_changed_in_place_is_noticed_for_a_replayed_step(flow, held, clock):
    async def body():
        order = {}
        for order["seat"] in "AB":
            await step("hold", lambda: held.add(order["seat"]), undo=lambda: held.remove(order["seat"]), undo_retry=1)

    error = await failing_after_a_replay(flow, clock, body)
    assert (error.undone, held) == (["hold#2"], {"A"}) and "its own copy" in error.standing[0]["reason"]


@pytest.mark.parametrize("batch", [["A"], {"A"}, {"A": 1}])
async def test_an_undo_whose_batch_was_emptied_has_not_undone(flow, held, batch):
    async def body():
        seats = batch.copy()
        await step("hold", lambda: held.update(seats), undo=lambda: held.difference_update(seats), undo_retry=1)
        seats.clear()

    assert ((await failing(flow, body)).outcome, held) == ("failed", {"A"})


async def test_changes_in_place_that_do_not_mislead_an_undo_are_left_alone(flow, held):
    def hold(order):
        held.add(order["seat"])
        return order["seat"]

    async def body():
        order, stock, stack, seats = {"seat": "A", "status": "new"}, {"left": 5}, [], ["C", "B"]
        await step("whole", lambda: hold(order), undo=lambda: held.discard(order["seat"]))
        order["status"], order["paid"] = "held", True
        await step("sorted", lambda: held.update(seats), undo=lambda: held.difference_update(seats))
        seats.sort()
        for seat in "DE":
            await step(
                "state", lambda: stock.update(left=stock["left"] - 1), undo=lambda: stock.update(left=stock["left"] + 1)
            )
            await step("stack", lambda: stack.append(1), undo=lambda: stack.pop())
            await step("each", lambda s=seat: held.add(order and s), undo=lambda s=seat: held.discard(order and s))
            order["status"] = seat
        draft = {"id": "f", "token": "old"}
        draft["id"] = await step(
            "renamed",
            lambda: draft["token"] and hold({"seat": draft["id"].upper()}),
            undo=lambda: draft["token"] and held.discard(draft["id"]),
        )
        draft["token"] = "new"

    error = await failing(flow, body)
    assert (error.outcome, len(error.undone), held) == ("compensated", 9, set())


async def test_a_step_that_returns_coroutines_is_not_said_to_have_happened(flow, held):
    async def hold(seat):
        held.add(seat)

    error = await failing(flow, lambda: step("hold", lambda: [hold(seat) for seat in "AB"], undo=held.clear))
    assert (error.code, held) == ("outcome_unknown", set()) and "hold() and never awaited it" in error.message


async def test_a_new_status_or_count_does_not_stop_an_undo(flow, held):
    def pay(order):
        held.add(receipt := order.attempts)
        return receipt

    def refund(order, receipt):
        held.remove(receipt)

    async def body():
        lines = [SimpleNamespace(seat=seat, state="new") for seat in "AB"]
        order, cache = SimpleNamespace(status="new", attempts=0), {"other": 1}
        await step(
            "lines",
            lambda: [held.add(one.seat) for one in lines],
            undo=lambda: [held.remove(one.seat) for one in lines],
        )
        await step("guarded", lambda: order.status and held.add("C"), undo=lambda: order.status and held.remove("C"))
        await step("evict", lambda: cache.pop("a", None), undo=lambda: cache.pop("a", None))
        for line in lines:
            await step("pay", lambda: pay(order), undo=lambda receipt: refund(order, receipt))
            line.state, order.status, order.attempts = "held", "held", order.attempts + 1
        cache.clear()

    error = await failing(flow, body)
    assert (error.outcome, len(error.undone), held) == ("compensated", 5, set())


async def test_a_result_kept_under_one_key_in_a_loop_is_not_undone_twice(flow):
    refunded = []

    async def body():
        kept = {}
        for who in "abc":
            kept["id"] = await step("pay", partial(str, who), undo=lambda: refunded.append(kept["id"]), undo_retry=1)

    assert ((await failing(flow, body)).undone, refunded) == (["pay#3"], ["c"])


@pytest.mark.parametrize("shape", ["listed", "keyed", "assigned", "returned"])
async def test_an_undo_needs_what_its_replayed_step_left_in_memory(flow, held, clock, shape):
    async def body():
        made, kept, seat, trail = [], {}, None, []

        def hold():
            nonlocal seat
            held.add(seat := "A")
            made.append(seat)
            kept["seat"] = seat
            trail.append("held")
            return seat

        undos = {
            "listed": lambda: [held.remove(one) for one in made],
            "keyed": lambda: held.discard(kept.get("seat")),
            "assigned": lambda: held.discard(seat),
            "returned": lambda got: (held.remove(got), trail.append("released")),
        }
        await step("hold", hold, undo=undos[shape], undo_retry=1)

    error = await failing_after_a_replay(flow, clock, body)
    assert (error.outcome, held) == (("compensated", set()) if shape == "returned" else ("failed", {"A"}))
    assert all("does not run again" in one["reason"] for one in error.standing)


async def test_a_result_that_answers_any_attribute_with_a_key_error_is_undone(flow, held):
    class Fields(dict):
        __getattr__ = dict.__getitem__

    def hold():
        held.add("A")
        return Fields(seat="A")

    error = await failing(flow, lambda: step("hold", hold, undo=lambda got: held.remove(got.seat)))
    assert (error.outcome, held) == ("compensated", set())
