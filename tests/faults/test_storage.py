"""Each storage fault gets a clear error, runs no unrecorded write and damages nothing."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from mcp import Client

from sagaflow_mcp import SagaFlowError
from sagaflow_mcp.engine import history
from sagaflow_mcp.journal import schema
from sagaflow_mcp.journal.scanning import scan
from tests.faults.support import Desk, assert_sound, eventually, run_sql

ROOT = Path(__file__).parents[2]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file limits, modes and renames")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a journal #1 100% é.db"


async def use(path, invoices=(4021,)):
    desk = Desk(path)
    async with desk.flow:
        for invoice in invoices:
            await desk.charge(invoice, note="word " * 100)


async def assert_refuses(path, saying):
    """A client can connect and read, is told why nothing is written, and the file is left as it was."""
    before, desk = path.is_file() and path.read_bytes(), Desk(path)
    async with Client(desk.flow.server) as client:
        for tool, arguments in (("charge", {"invoice": 1}), ("saga_history", {})):
            reply = await client.call_tool(tool, arguments)
            assert reply.is_error
            assert reply.content[0].text.startswith("not_recorded")
            assert saying in reply.content[0].text
            assert str(path) in reply.content[0].text
        assert not (await client.call_tool("balance", {})).is_error
    assert desk.ledger == []
    assert (path.is_file() and path.read_bytes()) == before


@posix_only
@pytest.mark.parametrize(
    "scenario",
    [
        *("full_while_running", "full_at_the_start", "full_after_a_crash", "full_while_creating"),
        *("full_after_the_effect", "full_after_an_undo", "filling_up"),
        *("read_only", "read_only_folder", "read_only_after_a_crash"),
    ],
)
def test_a_full_or_read_only_disk(scenario, tmp_path):
    command = [sys.executable, "-m", "tests.faults.bad_disk", scenario, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr


async def test_a_locked_journal_refuses_writes_answers_history_and_recovers(path):
    desk = Desk(path, wait=0.3)
    async with desk.flow:
        await desk.charge(4021)
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(SagaFlowError, match=r"not_recorded: charge did not run.*locked by another program"):
                await desk.charge(2)
            assert await desk.statuses("invoice 4021") == ["completed"]
        await desk.charge(2)
    assert desk.ledger == [("charge", 4021), ("charge", 2)]


async def test_a_short_lock_is_waited_out_and_an_outcome_outlasts_a_long_one(path):
    desk = Desk(path, wait=1)
    async with desk.flow:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            asyncio.get_running_loop().call_later(0.01, other.rollback)
            desk.during_effect = lambda: other.execute("BEGIN IMMEDIATE")
            with pytest.raises(SagaFlowError, match=r"outcome_unknown: charge .* was run"):
                await desk.charge(1)
        await eventually(lambda: run_sql(path, "SELECT status FROM saga_step") == [("completed",)])
        assert (await desk.charge(1))["replayed"]
    assert desk.ledger == [("charge", 1)]


async def test_a_journal_that_another_program_holds_exclusively(path):
    await use(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("PRAGMA locking_mode = EXCLUSIVE")
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(SagaFlowError, match="locked by another program"):
            await Desk(path, wait=0.1).charge(1)


async def test_a_file_that_is_not_a_database(path):
    path.write_text("the quarterly report\n" * 50)
    await assert_refuses(path, "is not a SQLite database")


async def test_another_programs_database(path):
    run_sql(path, "CREATE TABLE customers (name TEXT)")
    await assert_refuses(path, "a database of another program")
    assert [file.name for file in path.parent.iterdir()] == [path.name]


async def test_a_folder_and_a_path_through_a_file(path):
    path.mkdir()
    await assert_refuses(path, "cannot be opened")
    (path / "file").touch()
    await assert_refuses(path / "file" / "journal.db", "cannot be opened")


async def test_a_journal_from_a_newer_version(path):
    await use(path)
    run_sql(path, "UPDATE saga_format SET version = 999")
    await assert_refuses(path, "has format 999")


@pytest.mark.parametrize("damage", ["cut short", "schema overwritten", "no version"])
async def test_a_damaged_journal(path, damage):
    await use(path)
    content = path.read_bytes()
    if damage == "no version":
        run_sql(path, "DELETE FROM saga_format")
    else:
        path.write_bytes(content[:9000] if damage == "cut short" else content[:100] + b"\xff" * 3996 + content[4096:])
    await assert_refuses(path, "is damaged")


@pytest.mark.parametrize("table", ["saga_step", "saga_key", "saga_run", "saga_setting", "saga_owner"])
async def test_damage_that_shows_only_when_a_table_is_used(path, table):
    await use(path)
    [(page,)] = run_sql(path, f"SELECT rootpage FROM sqlite_master WHERE name = '{table}'")
    [(page_size,)] = run_sql(path, "PRAGMA page_size")
    with path.open("r+b") as file:
        file.seek((page - 1) * page_size)
        file.write(b"\xff" * page_size)
    desk = Desk(path)
    async with desk.flow:
        with pytest.raises(SagaFlowError, match=r"not_recorded.*is damaged"):
            await desk.charge(2)
    assert desk.ledger == []


@posix_only
async def test_a_journal_that_is_moved_away_takes_no_write_until_it_is_back(path):
    desk = Desk(path)
    async with desk.flow:
        await desk.charge(1)
        path.rename(aside := path.with_name("aside"))
        with pytest.raises(SagaFlowError, match="was moved, replaced or deleted"):
            await desk.charge(2)
        assert desk.ledger == [("charge", 1)]
        aside.rename(path)
        await desk.charge(2)
    assert run_sql(path, "SELECT count(*) FROM saga_step") == [(2,)]


NEXT_FORMAT = "CREATE TABLE saga_more (n);\nUPDATE saga_step SET name = name || '!';\n"
DIES_MIGRATING = """
import os, pathlib, sqlite3, sys
from sagaflow_mcp.journal import schema
from sagaflow_mcp.journal.sqlite import SqliteDriver

scripts, connect = schema.migrations(), sqlite3.connect
schema.migrations = lambda prefix: [*scripts, sys.argv[3]]

def doomed(*args, **options):
    connection = connect(*args, **options)
    connection.execute("PRAGMA cache_size = 1")  # so that uncommitted pages reach the disk
    connection.set_trace_callback(lambda sql: sys.argv[2] in sql and os._exit(9))
    return connection

sqlite3.connect = doomed
SqliteDriver(pathlib.Path(sys.argv[1])).open(5)
"""


def die_migrating(path, at):
    assert subprocess.run([sys.executable, "-c", DIES_MIGRATING, path, at, NEXT_FORMAT], cwd=ROOT).returncode == 9


@pytest.mark.parametrize("at", ["journal_mode", "CREATE TABLE saga_turn", "COMMIT"])
async def test_a_process_that_dies_creating_the_journal_leaves_nothing_in_the_way(path, at):
    die_migrating(path, at)
    await use(path)
    assert_sound(path)


async def test_an_interrupted_or_failing_migration_changes_nothing_and_is_done_once_later(path, monkeypatch):
    await use(path)
    scripts, everything = schema.migrations(), "SELECT name FROM saga_step UNION ALL SELECT name FROM sqlite_master"
    before = run_sql(path, everything)
    die_migrating(path, "COMMIT")
    assert run_sql(path, everything) == before

    monkeypatch.setattr(schema, "migrations", lambda prefix: [*scripts, f"{NEXT_FORMAT}SELECT * FROM nowhere;\n"])
    with pytest.raises(SagaFlowError, match="cannot be opened: no such table"):
        await Desk(path).charge(2)
    assert run_sql(path, everything) == before

    record = f"UPDATE saga_format SET version = {len(scripts) + 1};\n"
    monkeypatch.setattr(schema, "migrations", lambda prefix: [*scripts, NEXT_FORMAT + record])
    await use(path, [2])
    await use(path, [3])
    assert run_sql(path, "SELECT name FROM saga_step ORDER BY position") == [("charge!",), ("charge",), ("charge",)]


CREATES = """
import asyncio, sys
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.journal.location import driver_for

async def create(path):
    engine = Engine(driver_for(path), Config(server="desk"))
    await engine.ready()
    print(engine.vault.hash("the same"), flush=True)
    await engine.close()

for line in sys.stdin:
    asyncio.run(create(line.strip()))
"""


def test_many_processes_creating_one_journal_get_one_schema_and_one_key(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    makers = [subprocess.Popen([sys.executable, "-c", CREATES], cwd=ROOT, **pipes) for _ in range(8)]
    try:
        for number in range(10):
            path = tmp_path / str(number) / "journal.db"
            for maker in makers:
                print(path, file=maker.stdin)
            [digest] = {maker.stdout.readline() for maker in makers}
            assert len(digest.strip()) == 32
            assert run_sql(path, "SELECT count(*) FROM saga_format") == [(1,)]
    finally:
        for maker in makers:
            maker.communicate(timeout=60)
    assert {maker.returncode for maker in makers} == {0}


async def test_a_search_without_the_index_gives_the_indexs_answers(path):
    desk = Desk(path)
    async with desk.flow:
        run_id = (await desk.flow.call("saga_begin", {"goal": "settle the Oslo account"})).value["run_id"]
        await desk.charge(7, note="filler " * 1000 + "café refunds", saga_run_id=run_id)
        await asyncio.gather(*(desk.charge(invoice, note=f"batch {invoice % 3}") for invoice in range(300)))
        await desk.flow.call("balance")
        await desk.flow.call("send", {"to": "ops"})
        engine = desk.flow.engine
        queries = ["oslo", "cafe refund", "batch 2", "invoice 7", "ops"]
        for asked in [*({"query": query} for query in queries), {"tool": "balance"}, {"tool": "charge", "limit": 280}]:
            search = history.search_for(engine, tenant="default", **asked)
            await history.bring_up_to_date(engine)
            indexed = await engine.journal.search(search)
            assert indexed
            assert await scan(engine.journal.read, search) == indexed
