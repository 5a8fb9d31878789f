"""Steps whose functions read the body's variables."""

import asyncio

import pytest

from sagaflow_mcp import Refused, step


@pytest.fixture
def held():
    return set()


async def failing(flow, body, **options):
    @flow.saga(**options)
    async def book() -> None:
        await body()
        raise Refused("no crew")

    return (await book.attempt()).error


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
