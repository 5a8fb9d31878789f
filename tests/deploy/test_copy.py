"""`sagaflow-mcp copy`, and the command line on PostgreSQL."""

import asyncio
from pathlib import Path
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from sagaflow_mcp import SagaFlow, SagaFlowError, wait_for_event
from sagaflow_mcp.cli import build_app
from sagaflow_mcp.journal import pruning
from tests.sagas.kit import Shop, parked
from tools import servers


async def cli(*arguments, agrees=True):
    with patch("sagaflow_mcp.cli.common.confirm", return_value=agrees):
        return await asyncio.to_thread(CliRunner().invoke, build_app(), list(arguments))


def shop_on(journal, shop):
    flow = SagaFlow("shop", journal=journal)
    put = shop.tool(flow)

    @flow.irreversible
    async def send(to: str, password: str) -> None:
        shop.log.append(f"sent to {to} with {password}")

    @flow.saga(durable=True)
    async def order() -> str:
        await put("ordered")
        return await wait_for_event("paid")

    return flow, order


async def test_a_journal_moves_whole(journal, url):
    shop, large = Shop(), "invoice 4021 \0 " * 1000
    old, order = shop_on(journal, shop)
    async with old:
        keyed = await old.call("put", {"item": large}, idempotency_key="once")
        proposal = await old.call("send", {"to": "reviewer", "password": "open sesame"})
        run_id = (await order.start()).run_id
        await parked(old, run_id)
        history = await old.history()
        await old.history("indexed on the old journal")

    result = await cli("copy", journal, url)
    assert result.exit_code == 0, result.output
    assert "SAGAFLOW_KEY" in result.output and servers.Postgres.PASSWORD not in result.output

    new, order = shop_on(url, shop)
    async with new:
        assert await new.history() == history
        assert [step["step_id"] for step in (await new.history("4021"))["steps"]] == [keyed.receipt["step_id"]]
        again = await new.call("put", {"item": large}, idempotency_key="once")
        assert (again.receipt["replayed"], again.value) == (True, large)
        await new.approve(proposal.receipt["step_id"], by="reviewer")
        await new.signal(run_id, "paid", "in full")
        assert await order.handle(run_id).result(60) == "in full"
        await new.undo(keyed.receipt["step_id"])
    assert shop.log == [f"+{large}", "+ordered", "sent to reviewer with open sesame", f"-{large}"]
    async with shop_on(journal, shop)[0] as old:
        with pytest.raises(SagaFlowError, match="paused"):
            await old.call("put", {"item": "late"})


async def test_the_old_key_works_on_another_machine(journal, url, monkeypatch, tmp_path):
    shop = Shop()
    async with shop_on(journal, shop)[0] as old:
        await old.call("put", {"item": "a"})
    assert (await cli("copy", journal, url)).exit_code == 0
    monkeypatch.setenv("HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("SAGAFLOW_KEY", Path(f"{journal}.key").read_text())
    async with shop_on(url, shop)[0] as new:
        assert (await new.call("put", {"item": "a"})).receipt["replayed"]


async def test_a_copy_that_is_refused_changes_neither_journal(journal, url, tmp_path):
    shop = Shop()

    async def refused(said, *arguments, agrees=True):
        result = await cli("copy", *arguments, agrees=agrees)
        assert result.exit_code and said in result.output, result.output
        assert servers.Postgres.PASSWORD not in result.output

    async with shop_on(journal, shop)[0] as old:
        await old.call("put", {"item": "a"})
        await refused("Stop it first", journal, url)
    await refused("Nothing was changed", journal, url, agrees=False)
    await refused("no journal", str(tmp_path / "absent.db"), url)
    await refused("SOURCE must be", url, journal)
    await refused("SOURCE must be", journal, str(tmp_path / "other.db"))
    async with shop_on(url, shop)[0] as new:
        await new.call("put", {"item": "b"})
    await refused("not empty", journal, url)
    for place in (journal, url):
        async with shop_on(place, shop)[0] as flow:
            await flow.call("put", {"item": "c"})
            assert len((await flow.history())["steps"]) == 2


async def test_the_command_line_reads_and_prunes_a_postgres_journal(url, clock):
    flow = SagaFlow("shop", journal=url, clock=clock)
    Shop().tool(flow, approve=lambda item: item == "large")
    async with flow:
        done, held = [(await flow.call("put", {"item": item})).receipt["step_id"] for item in ("small", "large")]
        for arguments, shown in [
            (["log", "small"], done),
            (["show", done], "small"),
            (["pending"], held),
            (["export"], done),
        ]:
            result = await cli(*arguments, "--journal", url)
            assert result.exit_code == 0 and shown in result.output, result.output
        assert servers.Postgres.PASSWORD not in (await cli("doctor", "--journal", url)).output
        await pruning.prune(flow.engine.journal, clock.now() + 1)
        assert [step["step_id"] for step in (await flow.history("put"))["steps"]] == [held]
