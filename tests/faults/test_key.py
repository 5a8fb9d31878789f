"""Without its key a server answers history, and writes nothing until a person accepts a new one."""

import shutil

import pytest
from mcp import Client

from sagaflow_mcp import SagaFlowError
from tests.faults.support import Desk


@pytest.fixture
async def used(tmp_path):
    """A journal with a charge and a proposal that hold secrets, and a proposal that holds none."""
    desk = Desk(tmp_path / "journal.db")
    async with desk.flow:
        charged = await desk.charge(4021, password="first-planted")
        held = [await desk.flow.call("send", {"to": "ops", "password": word}) for word in ("other-planted", "")]
    return tmp_path / "journal.db", charged["step_id"], *(one.receipt["step_id"] for one in held)


@pytest.mark.parametrize("content", [None, b"", b"x" * 43, b"\xff\xfe\0"], ids=["gone", "empty", "other", "garbage"])
async def test_a_lost_key_stops_writes_and_nothing_else_until_it_is_restored(used, content):
    path, charged, *_ = used
    key = path.with_name("journal.db.key")
    original = key.read_bytes()
    key.unlink() if content is None else key.write_bytes(content)
    desk = Desk(path)
    async with Client(desk.flow.server) as client:
        refused = await client.call_tool("charge", {"invoice": 4021, "password": "first-planted"})
        assert refused.content[0].text.startswith("not_recorded")
        assert "sagaflow-mcp accept-key" in refused.content[0].text
        found = await client.call_tool("saga_history", {"query": "invoice 4021"})
        assert [step["step_id"] for step in found.structured_content["steps"]] == [charged]
        assert not (await client.call_tool("saga_show", {"id": charged})).is_error
        assert not (await client.call_tool("balance", {})).is_error
        assert (key.read_bytes() if key.exists() else None) == content

        key.write_bytes(original + b"\r\n")
        assert (await desk.charge(4021, password="first-planted"))["replayed"]
    assert desk.ledger == []


async def test_a_new_key_lets_writes_go_on_and_runs_nothing_with_a_lost_secret(used):
    path, charged, with_secret, without = used
    path.with_name("journal.db.key").unlink()
    desk = Desk(path)
    async with desk.flow:
        await desk.flow.engine.unlock(accept_new_key=True)
        await desk.charge(2)
        assert (await desk.flow.approve(without, by="reviewer"))["status"] == "completed"
        again = await desk.flow.approve(with_secret, by="reviewer")
        assert again["status"] == "proposed"
        assert "key that is lost" in str(again)
        assert (await desk.flow.reject(with_secret, by="reviewer"))["status"] == "rejected"
        [standing] = (await desk.flow.undo(charged))["standing"]
        assert "key that is lost" in standing["reason"]
    assert desk.ledger == [("charge", 2), ("send", "ops", "")]
    later = Desk(path)
    async with later.flow:
        await later.charge(3)


async def test_accepting_when_the_key_is_there_keeps_it(used):
    path, _, with_secret, _ = used
    desk = Desk(path)
    async with desk.flow:
        await desk.flow.engine.unlock(accept_new_key=True)
        await desk.flow.approve(with_secret, by="reviewer")
    assert desk.ledger == [("send", "ops", "other-planted")]


async def test_a_replica_takes_the_key_from_its_environment(used, tmp_path_factory, monkeypatch):
    path, _, with_secret, _ = used
    copy = tmp_path_factory.mktemp("replica") / "journal.db"
    shutil.copy(path, copy)
    monkeypatch.setenv("SAGAFLOW_KEY", path.with_name("journal.db.key").read_text())
    desk = Desk(copy)
    async with desk.flow:
        await desk.flow.approve(with_secret, by="reviewer")
    assert desk.ledger == [("send", "ops", "other-planted")]
    assert not copy.with_name("journal.db.key").exists()


@pytest.mark.parametrize("place", ["environment", "file"])
async def test_a_short_key_is_refused(tmp_path, monkeypatch, place):
    if place == "file":
        (tmp_path / "journal.db.key").write_text("short")
    else:
        monkeypatch.setenv("SAGAFLOW_KEY", "short")
    desk = Desk(tmp_path / "journal.db")
    async with desk.flow:
        with pytest.raises(SagaFlowError, match=r"32 (random )?characters"):
            await desk.charge(1)
    assert desk.ledger == []
