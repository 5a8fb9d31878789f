"""What the next process makes of a saga whose process was killed."""

import asyncio
import sys
from pathlib import Path

import pytest

from sagaflow_mcp import SagaFlow
from tests.sagas.killable import declare
from tests.sagas.kit import run_where


async def killed(journal, folder, kind, kill_at):
    arguments = ["-m", "tests.sagas.killable", journal, str(folder / "ledger"), kill_at, kind]
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, cwd=Path(__file__).parents[2])
    assert await process.wait() not in (0, 1)
    return folder / "ledger"


@pytest.mark.parametrize(
    ("kind", "kill_at", "status", "effects"),
    [
        ("inline checked", "+b", "compensated", "+a +b -b -a"),
        ("inline", "+b", "failed", "+a +b -a"),
        ("durable checked", "+b", "completed", "+a +b +c"),
        ("durable checked", "before-b", "completed", "+a +b +c"),
        ("durable", "+b", "failed", "+a +b -a"),
        ("durable failing", "-b", "compensated", "+a +b +c -c -b -a"),
    ],
)
async def test_38_39_recovery_after_a_kill(journal, tmp_path, kind, kill_at, status, effects):
    if kill_at == "before-b" and journal.startswith("postgres"):  # a lost lease does not prove that "b" will not happen
        status, effects = "failed", "+a -a"
    ledger = await killed(journal, tmp_path, kind, kill_at)
    flow = SagaFlow("shop", journal=journal)
    order = declare(flow, ledger, kind)
    async with flow:
        run_id = (await flow.history())["steps"][0]["run_id"]
        assert (await run_where(flow, run_id, lambda run: not run.is_open)).status == status
        if status != "compensated":  # something stands, so the same request starts nothing
            assert (await order.attempt()).run_id == run_id
    assert ledger.read_text().split() == effects.split()


@pytest.mark.sqlite_only
async def test_a_retry_that_is_the_first_thing_after_a_kill_waits_for_the_undo_and_then_runs(journal, tmp_path):
    ledger = await killed(journal, tmp_path, "inline checked", "before-b")
    flow = SagaFlow("shop", journal=journal)
    try:
        assert (await declare(flow, ledger, "inline checked").attempt()).error is None
    finally:
        await flow.worker.close()
    assert ledger.read_text().split() == ["+a", "-a", "+a", "+b", "+c"]
