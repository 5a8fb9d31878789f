"""Lazy imports, annotations that are read only when asked for, and frozen dicts."""

import sys
from typing import TYPE_CHECKING

import pytest
from pydantic import SecretStr

from sagaflow_mcp import Refused, SagaError, step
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
