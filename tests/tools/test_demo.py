"""The demo as the wheel ships it, and the example as a user would copy it."""

import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from mcp import Client, StdioServerParameters

from sagaflow_mcp import SagaFlow
from tests.tools.kit import Agent

ROOT = Path(__file__).parents[2]


def test_the_demo_runs_from_the_wheel_and_leaves_nothing_behind(tmp_path, scratch_home):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site, scratch = tmp_path / "site", tmp_path / "a folder"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert (site / "sagaflow_mcp" / "demo" / "desk.py").exists()
    scratch.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "sagaflow_mcp", "demo"],
        cwd=scratch,
        env={**os.environ, "PYTHONPATH": str(site), "TMPDIR": str(scratch), "COLUMNS": "300"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    for seen in ["4021: [4900]", "[1500, -1500]", "kill -9", "4024: [9900]", "sent: []", "approved by reviewer"]:
        assert seen in done.stdout
    assert done.stdout.count("replayed") == 3
    assert [*scratch.iterdir(), *scratch_home.iterdir()] == []


async def test_the_example_desk(tmp_path, journal):
    copy = shutil.copy(ROOT / "examples" / "refund_desk.py", tmp_path)
    server = StdioServerParameters(command=sys.executable, args=[str(copy)], env={"SAGAFLOW_JOURNAL": journal})
    async with Client(server) as client, SagaFlow("reviewer", journal=journal) as reviewer:
        agent = Agent(client)
        untouched = await agent.ask("get_invoice", invoice=4021)
        refunds = [
            await agent.call("issue_refund", invoice=invoice, cents=cents)
            for invoice, cents in [(4021, 2000), (4021, 2000), (4021, 3000), (4021, -1), (4022, 60_000), (1, 1)]
        ]
        outcomes = ["completed", "replayed", "refused", "invalid_arguments", "proposed", "refused"]
        assert [reply.outcome for reply in refunds] == outcomes
        moved = await agent.call("set_address", invoice=4021, address="3 Third Street")
        changed = {**untouched, "refunded_cents": 2000, "address": "3 Third Street"}
        assert await agent.ask("get_invoice", invoice=4021) == changed
        await agent.undo(refunds[0].id, moved.id)
        assert await agent.ask("get_invoice", invoice=4021) == untouched

        email = await agent.call("send_email", invoice=4021, body="Sorry.")
        assert "first@example.com" in (await agent.show(email.id))["proposal"]["preview"]
        await reviewer.approve(email.id, by="reviewer")
        await agent.reaches(email.id, "completed")
    with closing(sqlite3.connect(tmp_path / "refund_desk.db")) as books:
        assert books.execute("SELECT * FROM sent_email").fetchall() == [("first@example.com", "Sorry.")]
