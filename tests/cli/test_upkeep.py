import json
import sqlite3
import time
from contextlib import closing

import pytest

from sagaflow_mcp import SagaFlowError
from sagaflow_mcp.journal import pruning
from sagaflow_mcp.journal.location import default_path
from tests.cli.support import agent, at_terminal, person, script

TABLES = ("saga_run", "saga_step", "saga_key", "saga_words", "saga_blob", "saga_blob_use")


def counts():
    with closing(sqlite3.connect(default_path())) as connection:
        return {table: connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in TABLES}


async def ids(desk, query=None):
    return {step["step_id"] for step in (await desk.history(query))["steps"]}


async def test_prune_keeps_what_is_unsettled_or_holds_a_key(desk, do, ledger, folder):
    await do("charge", invoice=1, cents=5)
    kept = {await do("send_email", to="a"), await do("charge", invoice=2, cents=5, idempotency_key="once")}
    with pytest.raises(SagaFlowError) as unknown:
        await do("charge", invoice=3, cents=-1)
    run = (await desk.call("saga_begin", {"goal": "open"})).value["run_id"]
    kept |= {unknown.value.step.id, await do("write_note", name="a", text="shared " * 2000, saga_run_id=run)}
    await do("write_note", name="b", text="shared " * 2000)
    conflicted = await do("write_note", name="c", text="x")
    (folder / "c").write_text("mine")
    await desk.undo(conflicted)
    script("prune", "--preview").says(0, "0 runs")
    (await at_terminal("prune", "--older-than", "0s", answers="n")).says(1)
    (await at_terminal("prune", "--older-than", "0s")).says(0, "and 2 steps.")
    assert await ids(desk) == kept | {conflicted}
    assert (await desk.call("charge", {"invoice": 2, "cents": 5, "idempotency_key": "once"})).receipt["replayed"]
    assert not (await desk.undo(run))["standing"]
    assert ledger().count("charge 2") == 1


async def test_a_prune_leaves_nothing_of_what_it_deletes(desk, do, ledger):
    step = await do("write_note", name="a", text="large " * 2000)
    await do("charge", invoice=1, cents=5)
    assert await ids(desk, "large") == {step}
    assert all(counts().values())
    await pruning.prune(desk.engine.journal, time.time() + 1)
    assert not any(counts().values())
    await do("charge", invoice=1, cents=5)
    assert ledger().count("charge 1") == 2


async def test_a_backup_of_a_live_journal_is_a_journal(do, tmp_path):
    step = await do("charge", invoice=1, cents=5)
    copy = tmp_path / "copy.db"
    script("backup", str(copy)).says(0, "The key is not in the backup", f"{default_path()}.key")
    assert copy.stat().st_mode & 0o077 == 0
    assert json.loads(script("show", step, "--json", "--journal", str(copy)).raw)["result"] == 1
    script("doctor", "--journal", str(copy)).says(1, "accept-key")
    script("backup", str(copy)).says(1, "copy.db exists already, so no backup was made")
    script("backup", str(tmp_path / "whole.db"), "--with-key").says(0)
    script("doctor", "--journal", str(tmp_path / "whole.db")).says(0, "has its key")
    assert copy.exists()


async def test_a_person_can_go_on_without_the_key(ledger):
    async with agent() as call:
        await call("charge", invoice=1, cents=5)
    person("accept-key", answers="").says(0, "nothing to accept")
    default_path().with_name("journal.db.key").unlink()
    person("accept-key", answers="n").says(1)
    script("doctor").says(1, "accept-key")
    person("accept-key").says(0, "Accepted")
    script("doctor").says(0)


async def test_on_postgresql(postgres, monkeypatch, ledger):
    monkeypatch.setenv("SAGAFLOW_JOURNAL", postgres.new_journal())
    monkeypatch.setenv("SAGAFLOW_KEY", "k" * 32)
    async with agent() as call:
        await call("write_note", name="a", text="large " * 2000)
        email = (await call("send_email", to="a"))["step_id"]
        (await at_terminal("undo", "--since", "5m", "--tool", "write_note")).says(0, "Done")
    person("approve", email).says(3, "only a local journal's can be started")
    script("log", "large").says(0, "undone")
    person("prune", "--older-than", "0s").says(0, "2 runs and 1 step")
    script("log", "large").says(0, "No steps")
    script("doctor").says(0, "1 run waiting")
    script("backup", "copy.db").says(1, "pg_dump")
    assert ledger() == ["write a", "put back a"]
