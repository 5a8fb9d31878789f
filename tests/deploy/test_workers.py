"""`sagaflow-mcp worker`, and what Temporal adds."""

import asyncio
import re
import runpy
import sys

import pytest
from temporalio.client import Client

from sagaflow_mcp import SagaFlow, UsageError, sleep
from tests.conftest import started
from tests.deploy.replica_site import SERVER, Site
from tests.sagas.kit import Shop, run_where, trail, until
from tools import servers


async def history_of(temporal, run_id):
    handle = (await Client.connect(temporal.address)).get_workflow_handle(run_id)
    await handle.result()
    return await handle.fetch_history()


@pytest.fixture
async def starter(url, tmp_path, monkeypatch):
    """Starts runs of replica.py's saga, and leaves them all to workers."""
    monkeypatch.setenv("REPLICA_FOLDER", str(tmp_path))
    monkeypatch.setenv("SAGAFLOW_JOURNAL", url)
    served = runpy.run_path(str(SERVER))

    async def leave_it(run):
        pass

    served["flow"].engine.wake = leave_it
    async with served["flow"] as flow:
        yield flow, served["trip"]


async def test_a_saga_on_temporal_survives_its_worker_being_killed(starter, url, temporal, command, tmp_path):
    (flow, trip), site = starter, Site(tmp_path)
    plans = {
        "after-checked-hotel": ["flight", "checked-hotel", "car"],
        "after-train": ["bus", "train", "never"],
        "undone-ferry": ["taxi", "ferry", "sold-out"],
    }
    for name in plans:
        site.hold(name)
    runs = [(await trip.start(items)).run_id for items in plans.values()]
    doomed = command("worker", SERVER, "--temporal", temporal.address, SAGAFLOW_JOURNAL=f"{url}&lease=3")
    for name in plans:
        await site.holder(name, [doomed])
    doomed.kill()
    heir = command("worker", SERVER, "--temporal", temporal.address)

    ends = [(await run_where(flow, run_id, lambda run: not run.is_open)).status for run_id in runs]
    assert ends == ["completed", "failed", "failed"]
    assert [(await trail(flow, run_id))[-3:] for run_id in runs] == [
        ["book completed", "book_checked completed", "book#2 completed"],
        ["a moment completed", "book undone", "book#2 unknown"],
        ["book undone", "book#2 undo_failed", "book#3 failed"],
    ]
    by = {pid: sorted(effect for effect, _, at in site.lines if at == str(pid)) for pid in (doomed.pid, heir.pid)}
    assert by[doomed.pid] == ["+bus", "+checked-hotel", "+ferry", "+flight", "+taxi", "+train", "-ferry"]
    assert by[heir.pid] == ["+car", "-bus", "-taxi"]
    for run_id in runs:
        events = (await history_of(temporal, run_id)).events
        assert max(event.activity_task_started_event_attributes.attempt for event in events) > 1
    heir.terminate()
    assert await asyncio.to_thread(heir.wait, 60) == 0


async def test_a_worker_on_the_built_in_engine_finishes_its_step_when_told_to_stop(starter, command, tmp_path):
    (_, trip), site = starter, Site(tmp_path)
    site.hold("after-flight")
    handle, worker = await trip.start(["flight"]), command("worker", SERVER)
    (await site.holder("after-flight", [worker])).terminate()
    site.release("after-flight")
    assert await asyncio.to_thread(worker.wait, 60) == 0
    assert await handle.result(60) == ["flight"]


async def test_temporal_supplies_the_timer_and_never_sees_the_data(journal, temporal, monkeypatch):
    monkeypatch.setenv("SAGAFLOW_TEMPORAL", temporal.address)
    monkeypatch.setattr("sagaflow_mcp.engine.worker.TICK_SECONDS", 3600)
    flow = SagaFlow("shop", journal=journal)
    put = Shop().tool(flow)

    @flow.saga(durable=True)
    async def order(item: str) -> str:
        await sleep("grace", 2)
        return await put(item)

    async with flow:
        run_id = (await order.start("confidential")).run_id
        assert (await run_where(flow, run_id, lambda run: not run.is_open)).status == "completed"
        history = await history_of(temporal, run_id)
    assert any(event.HasField("timer_fired_event_attributes") for event in history.events)
    assert not any(b"confidential" in event.SerializeToString() for event in history.events)


async def test_while_temporal_is_away_runs_wait_and_other_work_goes_on(journal, monkeypatch, caplog):
    port = servers.free_port()
    monkeypatch.setenv("SAGAFLOW_TEMPORAL", f"127.0.0.1:{port}")
    shop, flow = Shop(), SagaFlow("shop", journal=journal)
    put = shop.tool(flow)

    @flow.saga(durable=True)
    async def order() -> str:
        return await put("durable")

    async with flow:
        handle = await order.start()
        await flow.call("put", {"item": "plain"})
        await until(lambda: "waiting for Temporal" in caplog.text)
        assert shop.log == ["+plain"]
        with started(lambda: servers.temporal(port)):
            assert await handle.result(90) == "durable"
            await flow.worker.stop()


@pytest.mark.parametrize("address", ["localhost", "http://localhost:7233", "user:hunter2@localhost:7233"])
def test_a_wrong_address_is_refused(monkeypatch, address):
    monkeypatch.setenv("SAGAFLOW_TEMPORAL", address)
    with pytest.raises(UsageError, match=r"^SAGAFLOW_TEMPORAL must be HOST:PORT, such as localhost:7233\.$"):
        SagaFlow("shop")


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setenv("SAGAFLOW_TEMPORAL", "localhost:7233")
    monkeypatch.setitem(sys.modules, "temporalio", None)
    monkeypatch.delitem(sys.modules, "sagaflow_mcp.engine.temporal.dispatcher", raising=False)
    with pytest.raises(UsageError, match=re.escape("pip install 'sagaflow-mcp[temporal]'")):
        SagaFlow("shop")
