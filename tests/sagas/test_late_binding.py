"""Lazy imports, annotations that are read only when asked for, frozen dicts and sentinels."""

import sys
from datetime import datetime
from types import ModuleType
from typing import TYPE_CHECKING

import pytest
from pydantic import SecretStr

from sagaflow_mcp import Refused, SagaError, UsageError, current_step, step
from tests.sagas.kit import failure

if TYPE_CHECKING:
    from nowhere import Receipt

HOTELS = """
from sagaflow_mcp import SagaFlow

log = []

def cancel(room):
    log.append(f"-{room}")

@SagaFlow("mail", journal=":memory:").irreversible
def send(to: str) -> None:
    log.append(to)
"""
TRIPS = """
import asyncio
from sagaflow_mcp import step
lazy import hotels
lazy from hotels import cancel, send

async def trip() -> None:
    await step("first", lambda: 1, undo=cancel)
    await step("second", lambda: 2, undo=hotels.cancel)

async def notify() -> None:
    await asyncio.get_running_loop().run_in_executor(None, send, "all")
"""
BILLING = """
from shop import flow, refunded

@flow.step(undo=refunded.append)
def charge(cents: int) -> int:
    return cents
"""
ORDERS = """
lazy from billing import charge

@flow.saga
async def order() -> None:
    await charge(5)
"""


@pytest.fixture
def trips(tmp_path, monkeypatch):
    """Loads the module afresh, as a new process would: its lazy imports have not been used."""
    (tmp_path / "hotels.py").write_text(HOTELS)
    (tmp_path / "trips.py").write_text(TRIPS)
    monkeypatch.syspath_prepend(tmp_path)

    def load(name):
        exec(compile(TRIPS, tmp_path / "trips.py", "exec"), namespace := {"__name__": "trips"})
        return namespace[name]

    yield load
    del sys.modules["hotels"]


async def test_a_later_process_finds_an_undo_behind_a_lazy_import(make_flow, trips):
    async with make_flow() as first:
        run_id = (await first.saga(trips("trip")).attempt()).run_id
    async with make_flow() as second:
        second.saga(trips("trip"))
        await second.undo([run_id], by="reviewer")
    assert sys.modules["hotels"].log == ["-2", "-1"]


async def test_a_later_process_finds_a_tool_whose_module_it_has_not_imported(make_flow, tmp_path, monkeypatch):
    (tmp_path / "billing.py").write_text(BILLING)
    monkeypatch.syspath_prepend(tmp_path)
    refunded = []

    def start():
        sys.modules.pop("billing", None)
        monkeypatch.setitem(sys.modules, "shop", shop := ModuleType("shop"))
        shop.flow, shop.refunded = make_flow(), refunded
        exec(ORDERS, vars(shop))
        return shop

    async with (shop := start()).flow:
        run_id = (await shop.order.attempt()).run_id
    async with start().flow as later:
        await later.undo(run_id)
    del sys.modules["billing"]
    assert refunded == [5]


async def test_a_lazily_imported_tool_is_not_handed_to_a_thread(flow, trips):
    with pytest.raises(SagaError, match="gives send to run_in_executor"):
        await flow.saga(trips("notify"))()
    assert sys.modules["hotels"].log == []


async def test_hooks_may_name_a_type_that_only_a_type_checker_knows(flow):
    held = set()

    def release(seat: Receipt) -> None:
        held.remove(seat)

    def is_held(wanted: Receipt) -> bool:
        return wanted in held

    @flow.step(undo=release, state=is_held)
    def hold(wanted: str) -> str:
        held.add(wanted)
        return wanted

    class Seats:
        def hold(self, wanted: Receipt) -> Receipt:
            return hold(wanted)

    seats = flow.actions(Seats(), hold=release)

    @flow.saga
    async def book() -> None:
        await hold("A")
        await seats.hold("B")
        await step("hold", lambda: hold("C"), undo=release)
        raise Refused("no crew")

    assert (len((await failure(book())).undone), held) == (3, set())


async def test_a_secret_in_a_frozen_dict_reaches_the_undo_and_is_not_shown(flow):
    undone = []

    @flow.step(undo=undone.append)
    def issue():
        return frozendict(code=SecretStr("planted-4021"))

    answer = await flow.call("issue", {})
    await flow.undo([answer.step_id], by="reviewer")
    assert undone == [{"code": "planted-4021"}] and "planted" not in str(await flow.inspect(answer.step_id))


async def test_a_tool_whose_own_type_is_not_defined_is_refused_by_name(flow):
    def charge() -> Receipt: ...

    with pytest.raises(UsageError, match=r"charge cannot be a tool.*Receipt"):
        flow.step(undo=print)(charge)


@pytest.mark.parametrize("mistake", ["refilled", "emptied"])
async def test_a_change_inside_a_frozen_dict_stops_an_undo(flow, mistake):
    refunded = []

    @flow.saga
    async def order() -> None:
        request = frozendict(line={}, seats=["a"])
        for request["line"]["who"] in "ab" if mistake == "refilled" else "a":
            await step(
                "pay",
                lambda: [request["line"]["who"], *request["seats"]],
                undo=lambda: refunded.extend(request["line"]["who"] for _ in request["seats"]),
                undo_retry=1,
            )
        if mistake == "emptied":
            request["seats"].clear()
        raise Refused("no crew")

    assert ((await failure(order())).outcome, refunded) == ("failed", ["b"] if mistake == "refilled" else [])


async def test_an_argument_left_to_its_sentinel_default_stays_left_out(flow):
    unset, seen = sentinel("unset"), []

    @flow.step(undo=lambda: seen.append(("undo", current_step().args["note"])))
    def edit(due: datetime, note: str | None = unset) -> None:
        seen.append(("run", note))

    left_out = {"due": "2027-01-01T00:00:00Z"}
    first, again, _ = [await flow.call("edit", given) for given in (left_out, left_out, {**left_out, "note": None})]
    await flow.undo(first.step_id)
    assert again.replayed and seen == [("run", unset), ("run", None), ("undo", unset)]
