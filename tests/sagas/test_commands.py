"""`sagaflow-mcp signal` and `sagaflow-mcp schema`."""

import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from sagaflow_mcp import SagaFlow, wait_for_event
from sagaflow_mcp.cli import build_app
from tests.sagas.kit import parked


def invoke(*arguments, **options):
    return CliRunner().invoke(build_app(), arguments, **options)


def at_a_terminal(answer, *arguments):
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, f"{answer}\n".encode())
        command = [sys.executable, "-m", "sagaflow_mcp", *arguments]
        done = subprocess.run(command, stdin=terminal, stdout=terminal, stderr=terminal, timeout=120)
        os.write(terminal, b"the end")
        while not (done.stdout or "").endswith("the end"):
            done.stdout = (done.stdout or "") + os.read(keyboard, 65536).decode()
        return done
    finally:
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
async def test_signal_sends_only_what_a_person_confirms(journal):
    async with SagaFlow("shop", journal=journal) as flow:

        @flow.saga(durable=True)
        async def order() -> dict:
            return await wait_for_event("paid")

        handle = await order.start()
        await parked(flow, handle.run_id)
        send = ("signal", "--journal", journal, handle.run_id[:10], "paid")
        for arguments, said in [
            ((*send, "1"), "interactive terminal"),
            ((*send, "{oops"), "JSON"),
            (("signal", "--journal", journal, "r0", "paid"), "r0"),
        ]:
            refused = await asyncio.to_thread(invoke, *arguments, input="y\n")
            assert refused.exit_code and said in refused.output
        assert (await asyncio.to_thread(at_a_terminal, "", *send, "2")).returncode == 1
        sent = await asyncio.to_thread(at_a_terminal, "y", *send, '{"password": "open sesame"}')
        assert "waiting for: paid" in sent.stdout and "[y/N]" in sent.stdout and "sesame" not in sent.stdout
        assert await handle.result(60) == {"password": "open sesame"}


def tables(path):
    with closing(sqlite3.connect(path)) as database:
        return sorted(database.execute("SELECT name, sql FROM sqlite_master"))


async def test_62_the_printed_schema_is_the_one_that_is_executed_and_migrating_twice_is_harmless(tmp_path, shop):
    by_hand, by_flow = tmp_path / "by_hand.db", tmp_path / "by_flow.db"
    with closing(sqlite3.connect(by_hand)) as database:
        database.executescript(invoke("schema", "--table-prefix", "shop_").output)
    printed = tables(by_hand)
    for path in (by_hand, by_flow, by_flow):
        async with SagaFlow("shop", journal=path, table_prefix="shop_") as flow:
            shop.tool(flow)
            await flow.call("put", {"item": "a"})
        assert tables(path) == printed
    assert shop.log == ["+a", "+a"] and not any("saga_" in name for name, _ in printed)


def test_schema_prints_the_tables_for_postgresql():
    printed = invoke("schema", "--dialect", "postgres", "--table-prefix", "shop_").output
    assert "CREATE TABLE shop_step" in printed and "WITHOUT ROWID" not in printed


def test_schema_refuses_a_prefix_that_is_not_a_name_and_a_version_to_come():
    for arguments, said in [(("--table-prefix", "x; DROP"), "table prefix"), (("--since", "999"), "no version")]:
        refused = invoke("schema", *arguments)
        assert refused.exit_code == 2 and said in refused.output and "CREATE" not in refused.output
