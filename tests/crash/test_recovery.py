"""Recovery failures that users of other saga libraries have reported."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from sagaflow_mcp import Limits, Refused, SagaError, SagaFlow, SagaFlowError, current_step
from sagaflow_mcp.engine import takeover

DYING = Path(__file__).with_name("dying.py")


def run_dying(journal, ledger, mode):
    return subprocess.run([sys.executable, DYING, journal, ledger, mode], capture_output=True, text=True)


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.02)


async def closed(flow, run_id):
    async def is_closed():
        return (await flow.inspect(run_id))["status"] != "running"

    await until(is_closed)
    return (await flow.inspect(run_id))["status"]


async def test_a_starting_server_leaves_live_work_alone(journal):
    ledger, entered, release = [], asyncio.Event(), asyncio.Event()

    def desk():
        flow = SagaFlow("desk", journal=journal)

        @flow.step(undo=lambda: ledger.append("refund"), retry_safe=True)
        async def charge() -> int:
            ledger.append("charge")
            entered.set()
            await release.wait()
            return 1

        return flow

    async with desk() as first:
        call = asyncio.ensure_future(first.call("charge"))
        await entered.wait()
        async with desk() as second:
            assert not await takeover.reap(second.engine)
            assert [step["status"] for step in (await second.history())["steps"]] == ["started"]
        release.set()
        assert (await call).status == "completed"
    assert ledger == ["charge"]


@pytest.mark.parametrize("name", ["saga_run_id", "saga_repeat_of", "idempotency_key", "program key"])
async def test_an_empty_id_is_refused_on_entry(journal, name):
    flow, ledger = SagaFlow("desk", journal=journal), []

    @flow.step(undo=lambda: None)
    async def charge() -> None:
        ledger.append("charge")

    async with flow:
        with pytest.raises(SagaFlowError, match="invalid_arguments"):
            await (
                flow.call("charge", idempotency_key="") if name == "program key" else flow.call("charge", {name: ""})
            )
        assert (await flow.history())["steps"] == []
    assert ledger == []


async def test_recovery_keeps_the_id_and_gives_up_on_work_that_kills_its_process(tmp_path):
    journal = str(tmp_path / "journal.db")  # its lock tells at once that a process is gone
    ledger = tmp_path / "ledger"
    run_id = run_dying(journal, ledger, "cancel").stdout.strip()
    codes = []
    while len(codes) < 8 and 0 not in codes:
        codes.append(run_dying(journal, ledger, "recover").returncode)
    assert codes == [9, 9, 0]
    assert ledger.read_text().split() == [f"{run_id}-1:undo"] * 3
    async with SagaFlow("desk", journal=journal, limits=Limits(recovery_attempts=1)) as flow:
        assert "no longer taken up" in (await flow.engine.run(run_id)).flag
        assert {step["run_id"] for step in (await flow.history())["steps"]} == {run_id}


async def test_cancelling_a_saga_does_not_cancel_its_undos(journal):
    flow, ledger = SagaFlow("desk", journal=journal), []
    undoing, release = asyncio.Event(), asyncio.Event()

    async def give_back(seat: int) -> None:
        undoing.set()
        await release.wait()
        ledger.append(seat)

    @flow.step(undo=give_back)
    async def hold(seat: int) -> int:
        return seat

    @flow.saga
    async def trip() -> None:
        await hold(1)
        await hold(2)
        raise Refused("no hotel")

    async with flow:
        caller = asyncio.ensure_future(trip())
        await undoing.wait()
        caller.cancel()
        await asyncio.wait([caller])
        release.set()
        assert await closed(flow, (await flow.history())["steps"][0]["run_id"]) == "compensated"
    assert caller.cancelled()
    assert ledger == [2, 1]


async def test_a_cancelled_saga_goes_on_unwinding_after_a_restart(tmp_path):
    journal = str(tmp_path / "journal.db")
    dead = run_dying(journal, tmp_path / "ledger", "cancel")
    assert dead.returncode == 9, dead.stderr
    flow, keys = SagaFlow("desk", journal=journal), []

    @flow.step(undo=lambda: keys.append(current_step().idempotency_key), undo_retry_safe=True)
    async def hold() -> str:
        raise AssertionError("an unwinding run never goes forward")

    @flow.saga
    async def trip() -> None:
        await hold()

    async with flow:
        assert await closed(flow, dead.stdout.strip()) == "cancelled"
    assert keys == (tmp_path / "ledger").read_text().split()


@pytest.mark.parametrize(("can_check", "outcome", "left"), [(True, "cancelled", []), (False, "failed", ["charge"])])
async def test_a_step_that_fails_after_its_effect_and_is_cancelled_is_not_counted_as_undone(
    journal, can_check, outcome, left
):
    flow, ledger, tries = SagaFlow("desk", journal=journal), [], []

    async def check() -> str:
        if len(tries) < 2:
            raise ConnectionError("the provider is down")
        return "charge"

    @flow.step(undo=lambda what: ledger.remove(what), retry_safe=True, retry=2, check=check if can_check else None)
    async def charge() -> str:
        tries.append(current_step().id)
        ledger[:] = ["charge"]
        if len(tries) == 2:
            assert await flow.cancel(current_step().run_id)
        raise ConnectionError("reset")

    @flow.saga
    async def order() -> None:
        await charge()

    async with flow:
        with pytest.raises(SagaError) as failure:
            await order()
        assert bool((await flow.engine.run(failure.value.run_id)).flag) == bool(left)
    assert (failure.value.outcome, ledger) == (outcome, left)
    assert [one["name"] for one in failure.value.standing] == left
