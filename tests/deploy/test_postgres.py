"""The PostgreSQL driver: its tables, bad input, and a network that fails."""

import asyncio
import re
import sqlite3
import sys
import threading
import time
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagaflow_mcp import Limits, SagaFlow, SagaFlowError
from sagaflow_mcp.journal import queries, schema
from sagaflow_mcp.journal.journal import Journal
from sagaflow_mcp.journal.location import driver_for
from sagaflow_mcp.journal.postgres import wire
from sagaflow_mcp.journal.queries import Query
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.testing.clock import ManualClock
from tests.sagas.kit import Shop, until
from tools import servers


@pytest.fixture
async def open_journal():
    journals = []

    async def open_journal(url, **options):
        journals.append(journal := Journal(driver_for(url), **options))
        await journal.open()
        return journal

    yield open_journal
    for journal in journals:
        await journal.close()


def count_up(tx):
    count = int(tx.setting("count") or 0) + 1
    tx.put_setting("count", str(count))
    tx.put_setting("marker", "spoil-this-one")
    return count


async def test_both_journals_have_the_same_columns_and_format(url, postgres, open_journal):
    await open_journal(url)
    lite = sqlite3.connect(":memory:")
    lite.executescript(scripts := "".join(schema.migrations()))
    assert len(schema.migrations()) == len(schema.migrations(dialect="postgres"))
    for table in re.findall(r"CREATE TABLE (\w+)", scripts):
        columns = (
            f"SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 ORDER BY attnum"
        )
        assert postgres.sql(columns, url) == lite.execute("SELECT name FROM pragma_table_info(?)", (table,)).fetchall()
    lite.close()


async def test_replicas_that_start_and_write_at_once_take_turns(url, open_journal):
    async def count_to_30(journal):
        return [await journal.write(count_up, sync=False) for _ in range(30)]

    journals = await asyncio.gather(*(open_journal(url) for _ in range(4)))
    counts = await asyncio.gather(*map(count_to_30, journals))
    assert sorted(count for each in counts for count in each) == list(range(1, 121))


async def test_a_batch_never_runs_on_the_event_loop(url, open_journal):
    journal = await open_journal(url)
    assert await journal.write(lambda tx: threading.get_ident(), sync=False) != threading.get_ident()


async def test_a_statement_that_fails_spoils_only_its_own_transaction(url, open_journal):
    journal = await open_journal(url)

    def bad_write(tx):
        tx.put_setting("count", "100")
        tx.put("INSERT INTO saga_setting VALUES (?, ?)", ("count", "twice"))

    def bad_read(tx):
        return tx.read(Query("SELECT 1 / 0", (), list))

    writes = [journal.write(each) for each in (count_up, bad_write, count_up, bad_read, count_up)]
    results = await asyncio.gather(*writes, return_exceptions=True)
    assert results[::2] == [1, 2, 3]
    assert [type(error).__name__ for error in results[1::2]] == ["UniqueViolation", "DivisionByZero"]


@pytest.mark.parametrize("lost", ["lose_request", "lose_answer"])
async def test_a_commit_whose_fate_is_unknown_is_looked_up(url, relay, open_journal, lost):
    journal = await open_journal(relay.to(url))
    setattr(relay, lost, b"spoil-this-one")
    assert await journal.write(count_up) == 1
    assert (relay.lost, await journal.read(queries.setting("count"))) == (1, "1")


async def test_the_look_up_waits_for_the_database_while_new_writes_are_refused(url, relay, open_journal):
    journal = await open_journal(relay.to(url), wait=0.2)
    relay.lose_answer, relay.cut_on_loss = b"spoil-this-one", True
    kept = journal.write(count_up, keep=True)
    await until(lambda: relay.lost)
    for _ in range(3):
        with pytest.raises(JournalError):
            await journal.write(count_up)
    assert not kept.done()
    relay.mend()
    assert (await kept, await journal.write(count_up)) == (1, 2)


async def test_a_writer_that_stalls_with_the_lock_loses_it_and_writes_once(url, open_journal):
    stalled, other = await open_journal(f"{url}&lease=1"), await open_journal(url)
    holding, go_on = threading.Event(), threading.Event()

    def stall(tx):
        count = count_up(tx)
        holding.set()
        go_on.wait(60)
        return count

    late = stalled.write(stall)
    await until(holding.is_set)
    assert await other.write(count_up) == 1
    go_on.set()
    assert await late == 2


async def test_writes_are_refused_while_the_database_is_away_and_resume(url, relay):
    shop, flow = Shop(), SagaFlow("shop", journal=relay.to(url))
    shop.tool(flow)
    async with flow:
        await flow.call("put", {"item": "a"})
        relay.cut()
        with pytest.raises(SagaFlowError) as caught:
            await flow.call("put", {"item": "b"})
        assert caught.value.code == "not_recorded"
        assert servers.Postgres.PASSWORD not in str(caught.value)
        assert shop.log == ["+a"]
        relay.mend()
        await flow.call("put", {"item": "b"})
    assert shop.log == ["+a", "+b"]


async def test_a_server_starts_without_its_database(url, relay):
    relay.cut()
    shop, flow = Shop(), SagaFlow("shop", journal=relay.to(url))
    shop.tool(flow)
    async with flow:
        with pytest.raises(JournalError):
            await flow.call("put", {"item": "a"})
        relay.mend()
        await flow.call("put", {"item": "a"})
    assert shop.log == ["+a"]


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ("postgresql://sagaflow:hunter2@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://sagaflow@127.0.0.1:{port}/postgres?password=hunter2", "password authentication failed"),
        ("postgresql://sagaflow:test-only-password@127.0.0.1:{port}/absent", '"absent" does not exist'),
        ("postgresql://sagaflow:test-only-password@127.0.0.1:{port}/postgres?options=-csearch_path%3Dno", "no schema"),
        ("postgresql://sagaflow:hunter2%zz@127.0.0.1:{port}/postgres", "cannot be read"),
        ("postgresql://sagaflow:a@hunter2@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("postgresql://sagaflow:hunter2/a@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("postgresql://sagaflow:hunter2@127.0.0.1:{port}/postgres?colour=red", "cannot be read"),
        ("postgresql+psycopg://sagaflow:hunter2@127.0.0.1:{port}/postgres", "postgresql:// URL"),
        ("mysql://sagaflow:hunter2@127.0.0.1:{port}/postgres", "postgresql:// URL"),
    ],
)
async def test_a_wrong_url_is_explained_without_its_password(postgres, open_journal, wrong, said):
    with pytest.raises(JournalError, match=said) as caught:
        await open_journal(wrong.format(port=postgres.port))
    assert not re.search("hunter2|test-only", "".join(traceback.format_exception(caught.value)))


@pytest.mark.parametrize("lease", ["soon", "0", "-1", "nan", "inf"])
def test_a_wrong_lease_is_refused(url, lease):
    with pytest.raises(JournalError, match="number of seconds"):
        driver_for(f"{url}&lease={lease}")


def test_a_missing_extra_names_the_install_command(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "sagaflow_mcp.journal.postgres.driver", raising=False)
    with pytest.raises(JournalError, match=re.escape("pip install 'sagaflow-mcp[postgres]'")):
        SagaFlow("shop", journal=url)


async def test_a_newer_format_is_refused(url, postgres, open_journal):
    await open_journal(url)
    postgres.sql("UPDATE saga_format SET version = 99", url)
    with pytest.raises(JournalError, match="Upgrade sagaflow-mcp"):
        await open_journal(url)


async def test_a_replica_with_another_key_writes_nothing(url, monkeypatch):
    shop = Shop()
    async with SagaFlow("shop", journal=url):
        monkeypatch.setenv("SAGAFLOW_KEY", "another key, of the right length, but wrong")
    async with SagaFlow("shop", journal=url) as flow:
        shop.tool(flow)
        with pytest.raises(JournalError, match="SAGAFLOW_KEY"):
            await flow.call("put", {"item": "a"})
    assert shop.log == []


@given(*[st.text("\0\1\2\3a\\é")] * 2)
def test_the_escape_for_nul_is_reversible_and_keeps_order(one, other):
    assert "\0" not in wire.escape(one)
    assert wire._unescape(wire.escape(one)) == one
    assert (wire.escape(one) < wire.escape(other)) == (one < other)


async def test_awkward_text_and_large_values_round_trip(url, open_journal):
    text, journal = "a\0b\1\1\\u0000 ? $1 '; -- é😀", await open_journal(url)
    await journal.write(lambda tx: tx.put_setting(text, text))
    assert await journal.read(queries.setting(text)) == await journal.write(lambda tx: tx.setting(text)) == text
    shop, flow = Shop(), SagaFlow("shop", journal=url, limits=Limits(wait=60))
    shop.tool(flow)
    async with flow:
        for item in (text, text * 50_000):
            step_id = (await flow.call("put", {"item": item})).receipt["step_id"]
            again = await flow.call("put", {"item": item})
            assert (again.value, again.receipt["replayed"]) == (item, True)
            await flow.undo(step_id)
            assert shop.log[-2:] == [f"+{item}", f"-{item}"]
        with pytest.raises(SagaFlowError, match="not_found"):
            await flow.inspect("r\0")


async def test_search_stems_folds_accents_and_keeps_small_words(url):
    flow = SagaFlow("shop", journal=url)
    Shop().tool(flow)
    async with flow:
        for item in ("Refunded the café", "is not paid", "is paid", "請求書 4021"):
            await flow.call("put", {"item": item})
        found = {
            query: len((await flow.history(query))["steps"])
            for query in ("refunds", "CAFE", "not paid", "paid", "請求 4021", "a & !b:*", "absent")
        }
    assert found == {"refunds": 1, "CAFE": 1, "not paid": 1, "paid": 2, "請求 4021": 1, "a & !b:*": 0, "absent": 0}


async def test_times_come_from_the_server_whatever_the_replicas_clock_says(url, monkeypatch):
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 86400)
    flow = SagaFlow("shop", journal=url)
    Shop().tool(flow)
    async with flow:
        step = await flow.engine.step((await flow.call("put", {"item": "a"})).receipt["step_id"])
    assert abs(step.at - true_time()) < 3600


async def test_an_approval_wakes_another_replica_without_polling(url, monkeypatch):
    monkeypatch.setattr("sagaflow_mcp.engine.worker.TICK_SECONDS", 3600)
    shop, flow = Shop(), SagaFlow("shop", journal=url)
    shop.tool(flow, approve=True)
    async with flow, SagaFlow("front desk", journal=url) as front:
        await front.approve((await flow.call("put", {"item": "a"})).receipt["step_id"], by="reviewer")
        await until(lambda: shop.log == ["+a"])


async def test_a_wrong_guess_is_caught_before_anything_runs(url):
    """One replica has learnt that writes are not paused, and that it writes last. Then neither is so."""
    shop, ahead = Shop(), ManualClock(time.time() + 3600)
    flow, other = SagaFlow("shop", journal=url), SagaFlow("shop", journal=url, clock=ahead)
    shop.tool(flow), shop.tool(other)
    async with flow, other:
        order = [(await each.call("put", {"item": str(n)})).receipt for n, each in enumerate([flow, other] * 2)]
        listed = (await flow.history())["steps"]
        assert [step["step_id"] for step in reversed(listed)] == [receipt["step_id"] for receipt in order]
        await other.pause(by="operator")
        with pytest.raises(SagaFlowError, match="paused"):
            await flow.call("put", {"item": "paused"})
    assert shop.log == ["+0", "+1", "+2", "+3"]
