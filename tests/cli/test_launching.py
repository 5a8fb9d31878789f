"""Approval and undo after the client has quit."""

import asyncio
import json
import shutil
import socket
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import pytest
from mcp import Client

from sagaflow_mcp.engine import decisions
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.engine.launching import Launcher, NotCarriedOut
from sagaflow_mcp.engine.started import StartedServer
from sagaflow_mcp.journal.location import driver_for
from tests.cli.support import COMMAND, DEADLINE, DESK, agent, at_terminal, person, script


def status(step):
    return json.loads(script("show", step, "--json").raw)["status"]


async def test_the_server_is_started_for_the_work_and_stopped(ledger, folder, tmp_path):
    file = str(shutil.copy(DESK, tmp_path / "own_desk.py"))
    async with agent([*COMMAND, "serve", file]) as call:
        await call("write_note", name="a", text="x")
        email = (await call("send_email", to="a"))["step_id"]
    person("undo", "--since", "10m", "--tool", "write_note", env={"OTHER_API_TOKEN": "only here"}).says(
        0, "Done: 1 step undone"
    )
    person("approve", email).says(0, "Done")
    assert ledger() == ["write a", "put back a", "email a x1"]
    assert not [one for one in psutil.process_iter(["cmdline"]) if file in (one.info["cmdline"] or ())]


async def test_under_another_target_it_stays_queued_for_the_real_server(ledger, tmp_path):
    async with agent() as call:
        charge = (await call("charge", invoice=1, cents=5))["step_id"]
        email = (await call("send_email", to="a"))["step_id"]
    production = {"DESK_DIR": str(tmp_path / "production")}
    for command, step in (("approve", email), ("undo", charge)):
        ran = person(command, step, env=production).says(3, "DESK_DIR differs", "stays queued")
        assert "Done" not in ran.text and production["DESK_DIR"] not in ran.text
    assert ledger() == ["charge 1"] and not (tmp_path / "production").exists()
    async with agent() as call, asyncio.timeout(DEADLINE):
        await call("look")
        while len(ledger()) < 3:
            await asyncio.sleep(0.05)
    assert sorted(ledger()) == ["charge 1", "email a x1", "refund 1"]


async def test_missing_variables_are_asked_about_and_others_take_force(ledger, tmp_path):
    async with agent(env={"MAIL_TOKEN": "abc"}) as call:
        first, second = [(await call("send_email", to=to))["step_id"] for to in "ab"]
    person("approve", first, answers="yn").says(3, "MAIL_TOKEN is missing here")
    assert ledger() == []
    person("approve", first, answers="yy").says(0, "approved already", "Done")
    person("approve", second, "--force", answers="yy", env={"MAIL_TOKEN": "new"}).says(0, "MAIL_TOKEN differs", "Done")
    assert ledger() == ["email a x1", "email b x1"]


async def test_an_undo_names_the_variable_that_it_lacks(ledger, folder):
    async with agent() as call:
        note = (await call("write_note", name="a", text="x"))["step_id"]
    ran = person("undo", note, "--force", env={"DESK_DIR": None})
    ran.says(3, "DESK_DIR is missing here", "Set the variables as they were and ask again.")
    assert status(note) == "completed"
    person("undo", note).says(0)
    assert ledger() == ["write a", "put back a"] and not (folder / "a").exists()


async def test_a_forced_undo_works_with_a_rotated_token_and_not_in_another_place(ledger, folder, tmp_path):
    async with agent(env={"MAIL_TOKEN": "abc"}) as call:
        note = (await call("write_note", name="a", text="x"))["step_id"]
    elsewhere = {"MAIL_TOKEN": "abc", "DESK_DIR": str(tmp_path)}
    person("undo", note, "--force", answers="yy", env=elsewhere).says(1, "under this other target")
    assert ledger() == ["write a"]
    person("undo", note, "--force", answers="yy", env={"MAIL_TOKEN": "new"}).says(0, "MAIL_TOKEN differs")
    assert ledger() == ["write a", "put back a"] and not (folder / "a").exists()


async def test_a_variable_in_a_clients_file_is_found(ledger, folder, scratch_home):
    async with agent() as call:
        email = (await call("send_email", to="a"))["step_id"]
    servers = {name: {"command": "x", "env": {"DESK_DIR": place}} for name, place in (("a", "no"), ("b", str(folder)))}
    (scratch_home / ".claude.json").write_text(json.dumps({"mcpServers": servers}))
    person("approve", email, env={"DESK_DIR": None}).says(0, "Done")
    assert ledger() == ["email a x1"]


async def test_a_server_that_sets_its_own_variables_is_checked_once_it_is_up(ledger, folder, tmp_path):
    file, setting = tmp_path / "dotenv_desk.py", tmp_path / "setting"
    file.write_text(f"import os\nos.environ['DESK_DIR'] = open({str(setting)!r}).read()\n{Path(DESK).read_text()}")
    setting.write_text(str(folder))
    async with agent([sys.executable, str(file)], env={"DESK_DIR": None}) as call:
        email = (await call("send_email", to="a"))["step_id"]
    setting.write_text(str(tmp_path / "production"))
    person("approve", email).says(3, "DESK_DIR differs")
    setting.unlink()
    person("approve", email).says(3, "did not start", "FileNotFoundError")
    setting.write_text(str(folder))
    person("approve", email, env={"DESK_DIR": None}).says(0, "Done")
    assert ledger() == ["email a x1"] and not (tmp_path / "production").exists()


async def test_a_server_that_dies_in_the_work_is_not_done_and_not_repeated(ledger):
    async with agent() as call:
        email = (await call("send_email", to="crash"))["step_id"]
    ran = person("approve", email)
    assert ran.status == 1 and "may or may not have happened" in ran.text, ran.text
    assert (status(email), ledger()) == ("unknown", ["email crash x1"])


async def test_a_server_that_a_client_has_just_started_does_the_work(ledger):
    async with agent(env={"MAIL_TOKEN": "abc"}) as call:
        email = (await call("send_email", to="a"))["step_id"]
    async with agent(env={"MAIL_TOKEN": "abc"}):
        (await at_terminal("approve", email)).says(0, "Done")
    assert ledger() == ["email a x1"]


async def test_serve_over_http_on_a_named_journal(ledger, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    journal = ["--journal", str(tmp_path / "named.db")]
    server = await asyncio.create_subprocess_exec(*COMMAND, "serve", f"{DESK}:flow", "--port", str(port), *journal)
    try:
        async with asyncio.timeout(DEADLINE):
            while not psutil.Process(server.pid).net_connections("tcp"):
                await asyncio.sleep(0.1)
        async with Client(f"http://127.0.0.1:{port}/mcp") as client:
            await client.call_tool("charge", {"invoice": 1, "cents": 5})
    finally:
        server.terminate()
        await server.wait()
    person("undo", "--since", "5m", *journal).says(0, "Done")
    assert ledger() == ["charge 1", "refund 1"]


def test_serve_names_what_is_wrong():
    script("serve", "absent.py").says(2, "There is no file")
    script("serve", f"{DESK}:other").says(2, "no SagaFlow called other", "flow")


async def test_an_undo_that_fails_under_another_target_leaves_the_step_with_its_own(folder):
    async with agent() as call:
        run = (await call("saga_begin", goal="notes"))["run_id"]
        await call("write_note", name="a", text="x", saga_run_id=run)
        (folder / "a").write_text("first")
        step = (await call("write_note", name="a", text="second", saga_run_id=run))["step_id"]
    person("cancel", run, answers="yy", env={"DESK_DIR": None}).says(1, "Still standing")
    person("undo", step).says(0, "Done")
    assert (folder / "a").read_text() == "first"


async def test_a_server_that_fails_to_start_does_not_show_its_credentials(tmp_path):
    file, variables = Path(shutil.copy(DESK, tmp_path / "own_desk.py")), {"MAIL_TOKEN": "open-sesame-42"}
    async with agent([*COMMAND, "serve", str(file)], env=variables) as call:
        email = (await call("send_email", to="a"))["step_id"]
    file.write_text("import os\nraise SystemExit('the provider refused ' + os.environ['MAIL_TOKEN'])")
    person("approve", email, env=variables).says(3, "the provider refused ***")


async def test_a_server_that_dies_before_it_is_seen_leaves_its_step_unknown(ledger, monkeypatch):
    async with agent() as call:
        email = (await call("send_email", to="crash"))["step_id"]
    monkeypatch.setattr(StartedServer, "includes", lambda server, pid: False)
    async with AsyncExitStack() as stack:
        stack.push_async_callback((engine := Engine(driver_for(), Config())).close)
        step = await decisions.approve(engine, email, by="reviewer")
        with pytest.raises(NotCarriedOut):
            await (await stack.enter_async_context(Launcher(engine))).carry_out(step.run_id)
        assert ((await engine.step(email)).status, ledger()) == ("unknown", ["email crash x1"])
