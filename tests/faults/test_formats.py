"""A journal of each format opens whole: its history reads, and its unfinished work can be finished."""

import re
import shutil
from dataclasses import asdict

import pytest

from sagaflow_mcp import Limits, SagaFlow, SagaFlowError
from sagaflow_mcp.journal import schema
from tests.faults.support import assert_sound, eventually, run_sql
from tools.make_fixture import FOLDER, KEY, LONG_NOTE, PASSWORD, desk


@pytest.fixture(params=range(1, len(schema.migrations()) + 1), ids="format {}".format)
def old(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SAGAFLOW_KEY", KEY)
    return shutil.copy(FOLDER / f"format-{request.param}.db", tmp_path / "old.db")


async def test_once_opened_it_has_the_schema_of_a_fresh_journal(old, tmp_path):
    """If this fails, a migration was edited. Add a new one, and run tools/make_fixture.py."""
    found = []
    for path in (old, tmp_path / "fresh.db"):
        async with SagaFlow("other", journal=path):
            found.append(run_sql(path, "SELECT name, sql FROM sqlite_master ORDER BY name"))
    assert found[0] == found[1] != []


async def test_its_history_reads(old):
    async with desk(old, [], {}) as flow:
        steps = (await flow.history(limit=100, reads=True))["steps"]
        assert len(steps) == 15
        statuses = {"completed", "failed", "unknown", "undone", "undo_failed", "proposed", "rejected", "withdrawn"}
        assert {step["status"] for step in steps} == {*statuses, "started"}
        for step in steps:
            assert "arguments" in await flow.inspect(step["step_id"])
            assert not step["run_id"] or await flow.explain(step["run_id"])
        for query, count in {"needle": 1, "tromsø": 1, "settle account": 3, "indexed": 1, "declined": 3}.items():
            assert len((await flow.history(query))["steps"]) == count, query
        first = (await flow.inspect(steps[-1]["step_id"]))["arguments"]
        assert first == {"invoice": 1, "note": LONG_NOTE, "password": "***"}


async def test_its_keys_secrets_runs_and_events_still_work(old):
    ledger, address, events = [], {"now": "Tromsø"}, []
    async with desk(old, ledger, address, sink=events.extend) as flow:

        async def only(query, **filters):
            await eventually(lambda: found(query, **filters))
            [step] = await found(query, **filters)
            return step

        async def found(query, **filters):
            return (await flow.history(query, **filters))["steps"]

        arguments = {"invoice": 1, "note": LONG_NOTE, "password": PASSWORD}
        replay = (await flow.call("charge", arguments, idempotency_key="order 1")).receipt
        assert replay["replayed"]
        with pytest.raises(SagaFlowError, match="outcome_unknown"):
            await flow.call("charge", {"invoice": 3, "note": "time out"})
        await flow.undo(replay["step_id"])
        await flow.undo((await only("tromsø"))["step_id"])
        await flow.approve((await only("ops"))["step_id"], by="reviewer")
        await flow.signal((await only(None, tool="order"))["run_id"], "packed")
        await flow.approve((await only("warehouse", status="proposed"))["step_id"], by="reviewer")
        await only(None, tool="order", status="completed")
        await eventually(lambda: {"invoice": 8} in [event.data for event in events])
    assert ledger == [("refund", 1, PASSWORD), ("send", "ops", PASSWORD), ("send", "warehouse", "")]
    assert address == {"now": "Bergen"}
    assert_sound(old)


def test_it_says_nothing_of_the_machine_that_wrote_it(old):
    assert run_sql(old, "SELECT * FROM saga_owner") == []
    assert run_sql(old, "SELECT source, launch FROM saga_target") == [("desk.py", None)]
    assert set(run_sql(old, "SELECT actor FROM saga_step UNION SELECT actor FROM saga_run")) <= {
        ("agent",),
        ("reviewer",),
    }
    assert not re.search(rb"/(?:tmp|home|Users|root|work|var)/|[A-Z]:\\\\", old.read_bytes())
    assert PASSWORD.encode() not in old.read_bytes()


def test_the_manual_names_every_limit_and_the_current_format():
    page = (FOLDER.parents[2] / "docs" / "journal.md").read_text(encoding="utf-8")
    units = {"": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "MiB": 2**20}
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) ?(\w*?)s? \|", page, re.MULTILINE)
    assert {name: int(number.replace(",", "")) * units[unit] for name, number, unit in rows} == asdict(Limits())
    assert f"the format's number, now {len(schema.migrations())}." in page
