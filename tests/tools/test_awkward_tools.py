"""Tools and hooks as people really write them: mutable values, rich types, methods, hooks that hang."""

import asyncio
import enum
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

import pytest

from sagaflow_mcp import Limits, Refused, current_step
from tests.tools.kit import standing


async def test_state_that_returns_a_live_object_is_a_snapshot(desk):
    row, seen = {"tags": ["old"]}, []

    def put_back():
        row["tags"] = current_step().before["tags"]

    @desk.flow.step(undo=put_back, state=lambda: row)
    async def tag(name: str) -> None:
        row["tags"].append(name)
        seen.append(list(current_step().before["tags"]))

    step = await desk.call("tag", name="new")
    assert ((await desk.undo(step.id))["undone"], row, seen) == ([step.id], {"tags": ["old"]}, [["old"]])


async def test_a_tool_that_changes_its_arguments_does_not_change_what_is_retried_or_recorded(desk):
    seen = []

    @desk.flow.step(undo=lambda: seen.append(current_step().args["order"]), retry=2)
    async def ship(order: dict[str, Any]) -> None:
        seen.append({"items": list(order["items"])})
        order["items"].pop()
        if len(seen) == 1:
            raise Refused("busy")

    step = await desk.call("ship", order={"items": [1, 2]})
    assert (await desk.call("ship", order={"items": [1, 2]})).outcome == "replayed"
    await desk.undo(step.id)
    assert seen == [{"items": [1, 2]}] * 3


class Speed(enum.Enum):
    FAST = "fast"


@dataclass
class Parcel:
    due: date
    price: Decimal


@pytest.mark.parametrize(
    ("annotation", "sent", "respelt", "value"),
    [
        (set[int], [0, 8, 16], [16, 8, 0], {0, 8, 16}),
        (Decimal, "1.50", "1.5", Decimal("1.5")),
        (Decimal, 100, "100.00", Decimal(100)),
        (float, 1e22, 10**22, 1e22),
        (float, "inf", "Infinity", float("inf")),
        (Speed, "fast", "fast", Speed.FAST),
        (bytes, "abc", "abc", b"abc"),
        (dict[int, str], {"1": "a"}, '{"1": "a"}', {1: "a"}),
        (tuple[int, str], [1, "a"], [1.0, "a"], (1, "a")),
        (Parcel, {"due": "2027-01-02", "price": 2}, {"price": "2.0", "due": "2027-01-02"}, Parcel(date(2027, 1, 2), 2)),
    ],
)
async def test_rich_types_are_one_call_and_come_back_as_themselves(desk, annotation, sent, respelt, value):
    seen = []

    @desk.flow.step(undo=seen.append, approve=True)
    def keep(given: annotation) -> annotation:
        seen.append(given)
        return given

    first, again = [await desk.flow.call("keep", {"given": one}) for one in (sent, respelt)]
    assert again.step_id == first.step_id
    await desk.flow.approve(first.step_id, by="reviewer")
    await desk.flow.undo(first.step_id, by="reviewer")
    assert seen == [value, value]


async def test_methods_are_tools_and_hooks(desk):
    class Shelf:
        def __init__(self):
            self.books = set()

        def add(self, title: str) -> str:
            self.books.add(title)
            return title

        async def look(self) -> set[str]:
            return set(self.books)

    shelf = Shelf()
    desk.flow.step(undo=shelf.books.remove, state=shelf.look)(shelf.add)
    steps = [await desk.call("add", title=str(n)) for n in range(12)]
    assert ((await desk.undo(*[step.id for step in steps]))["standing"], shelf.books) == ([], set())


async def test_an_undo_past_the_timeout_is_in_doubt_and_the_rest_go_on(open_desk, provider):
    desk = await open_desk(charge={"timeout": 0.5})
    address, charge = await desk.set("A"), await desk.charge()
    provider.hold("refund", after_effect=True)
    report = await desk.undo(address.id, charge.id)
    assert (report["undone"], list(standing(report)), provider.count("refund")) == ([address.id], [charge.id], 1)


async def test_a_check_past_the_timeout_leaves_the_outcome_unknown(open_desk, provider):
    desk = await open_desk(charge={"timeout": 0.1, "check": asyncio.Event().wait})
    provider.lose_reply("charge")
    assert (await desk.charge()).outcome == "outcome_unknown"


async def test_a_timeout_is_unknown_even_if_its_type_is_listed_as_a_refusal(open_desk, provider):
    desk = await open_desk(charge={"timeout": 0.05, "refusals": OSError})
    provider.hold("charge", after_effect=True)
    assert [(await desk.charge()).outcome for _ in range(2)] == ["outcome_unknown"] * 2
    assert provider.count("charge") == 1


async def test_waiting_for_a_resource_ends_and_names_the_holder(desk, open_desk, provider):
    impatient = await open_desk(limits=Limits(wait=0.5))
    await impatient.charge()
    gate = provider.hold("set")
    first = asyncio.create_task(desk.set("A"))
    await gate.reached.wait()
    second = await impatient.set("B")
    gate.opened.set()
    await first
    assert second.outcome == "in_progress" and "set_address" in second.text
    assert provider.addresses[1] == "A"


async def test_a_preview_of_an_open_saga_leaves_it_open(desk, provider):
    run = await desk.begin()
    charge, email = await desk.charge(saga_run_id=run), await desk.email(saga_run_id=run)
    preview = await desk.undo(run, preview=True)
    assert (preview["undone"], preview["withdrawn"]) == ([charge.id], [email.id])
    assert (await desk.ask("saga_commit", run_id=run))["proposals"] == [email.id]


async def test_one_step_of_an_open_saga_can_be_undone_and_the_saga_goes_on(desk, provider):
    run = await desk.begin()
    mistake, email = await desk.charge(1, saga_run_id=run), await desk.email(saga_run_id=run)
    await desk.undo(mistake.id, email.id)
    await desk.charge(2, saga_run_id=run)
    assert (await desk.ask("saga_commit", run_id=run))["status"] == "completed"
    assert [entry[:2] for entry in provider.ledger] == [("charge", 1), ("refund", 1), ("charge", 2)]
