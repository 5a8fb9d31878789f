"""`flow.actions`. A number is that of the sagaflow-js behaviour that the test covers."""

from dataclasses import dataclass

import pytest

from sagaflow_mcp import Budget, Proposed, UsageError, current_step
from tests.sagas.kit import failure, proposal, run_where, trail


@dataclass
class Hold:
    seat: str


class Seats:
    venue = "hall"

    def __init__(self, log):
        self.log = log

    async def reserve(self, seat: str, *extras, note="", **more) -> Hold:
        self.log.append(("reserve", seat, extras, note, more))
        return Hold(seat)

    def release(self, hold):
        self.log.append(("release", hold, current_step().args["seat"]))

    def print_ticket(self, seat) -> None:
        self.log.append(("print", seat))

    def available(self, seat):
        return seat != "1A"


def serve(flow, log, **writes):
    service = Seats(log)
    seats = flow.actions(service, reserve={"undo": service.release, "resource": "seat:{seat}"}, **writes)

    @flow.saga
    async def book(seat: str) -> str:
        assert seats.available(seat)
        hold = await seats.reserve(seat, 1, note='["text"]', row=2)
        if writes:
            await seats.print_ticket(seat)
        return hold.seat

    return seats, book


async def test_55_listed_writes_are_steps_that_a_later_process_can_undo(make_flow):
    log = []
    async with make_flow() as flow:
        run_id = (await serve(flow, log)[1].attempt("2B")).run_id
        assert await trail(flow, run_id) == ["Seats.reserve completed"]
        assert "Seats.reserve" not in [tool.name for tool in await flow.server.list_tools()]
    async with make_flow() as flow:
        serve(flow, log)
        assert (await flow.undo(run_id))["standing"] == []
    assert log == [("reserve", "2B", (1,), '["text"]', {"row": 2}), ("release", Hold("2B"), "2B")]


async def test_54_outside_a_saga_it_is_the_object(flow):
    log = []
    seats, _ = serve(flow, log, print_ticket=None)
    seats.venue = "park"
    assert (await seats.reserve("2B"), seats.print_ticket("2B"), seats.venue) == (Hold("2B"), None, "park")
    assert len(log) == 2 and (await flow.history())["steps"] == []


async def test_a_write_with_no_undo_waits_for_a_person(flow):
    log = []
    run_id = (await serve(flow, log, print_ticket=None)[1].attempt("2B")).run_id
    assert len(log) == 1
    await flow.approve(await proposal(flow), by="reviewer")
    await run_where(flow, run_id, lambda run: not run.is_open)
    assert log[1:] == [("print", "2B")]


async def test_a_write_with_no_undo_can_be_let_through(flow):
    log = []
    await serve(flow, log, print_ticket={"undo": None, "approve": False})[1]("2B")
    assert log[1:] == [("print", "2B")]


@pytest.mark.parametrize(
    ("writes", "named"),
    [
        ({"print_ticket": {"announce": print}}, "no decision about its undo"),
        ({"reserv": None}, "no method 'reserv'"),
        ({"print_ticket": "release"}, "must be a function"),
    ],
)
def test_a_mistaken_list_is_refused_and_registers_nothing(make_flow, writes, named):
    flow = make_flow()
    with pytest.raises(UsageError, match=named):
        flow.actions(Seats([]), {"reserve": print, **writes})
    flow.actions(Seats([]), reserve=print)


def test_two_objects_of_one_class_need_names(make_flow):
    flow = make_flow()
    flow.actions(Seats([]), reserve=print)
    with pytest.raises(UsageError, match="name="):
        flow.actions(Seats([]), reserve=print)
    flow.actions(Seats([]), reserve=print, name="balcony")


async def test_an_argument_that_is_not_json_is_named_and_nothing_runs(flow):
    log = []
    seats, _ = serve(flow, log)

    @flow.saga
    async def odd() -> None:
        await seats.reserve("2B", note=object())

    assert "note: it cannot be stored" in str(await failure(odd())) and log == []


async def test_an_amount_that_is_left_out_spends_its_default(make_flow):
    class Till:
        def pay(self, cents: int = 60) -> None: ...

    async with make_flow(budgets=[Budget(limit=100, period=3600, sum_of="cents")]) as flow:
        till = flow.actions(Till(), pay={"undo": None, "approve": False})

        @flow.saga
        async def pay_twice() -> list[bool]:
            return [isinstance(await till.pay(), Proposed) for _ in range(2)]

        assert await pay_twice() == [False, True]
