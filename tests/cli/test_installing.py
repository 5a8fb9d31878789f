import json
import shutil
import sys
from pathlib import Path

import pytest

from sagaflow_mcp.cli.clients import Client, files
from tests.cli.support import DESK, agent, person, script

PLAIN = """
from mcp.server import MCPServer
from mcp.types import ToolAnnotations
server = MCPServer("plain")
@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def peek() -> str: return "x"
@server.tool()
def launch() -> str: return "x"
server.run()
"""


@pytest.fixture
def plain(tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN)
    return {"command": sys.executable, "args": [str(tmp_path / "plain.py")]}


def test_every_client_has_a_file_in_the_home_folder(scratch_home):
    assert all(files.user_file(client).path.is_relative_to(scratch_home) for client in Client)


async def test_a_file_is_added_works_is_checked_and_is_removed(folder, ledger):
    shutil.copy(DESK, "desk.py")
    file = files.user_file("codex")
    install = ["install", "desk.py", "--client", "codex", "--env", f"DESK_DIR={folder}"]
    person(*install).says(0, "Held for your approval: write_note, send_email", "Recorded, undoable: charge")
    written, [entry] = file.path.read_bytes(), file.entries()
    person(*install, answers="").says(0, "already")
    assert file.path.read_bytes() == written
    async with agent(entry.command, env=entry.environment) as call:
        await call("charge", invoice=1, cents=5)
    assert ledger() == ["charge 1"]
    script("doctor").says(0, "desk in codex starts")
    Path("desk.py").unlink()
    script("doctor").says(1, "desk.py, which is not there", "uninstall")
    person("uninstall", "--client", "codex").says(0)
    assert file.entries() == []


def test_each_configured_server_is_asked_about(plain, scratch_home, tmp_path):
    remote = {"type": "http", "url": "https://example.invalid/mcp", "headers": {"A": "b"}}
    settings = {"mcpServers": {"a": plain, "remote": remote}, "projects": {str(tmp_path): {"mcpServers": {"b": plain}}}}
    path = scratch_home / ".claude.json"
    path.write_text(original := json.dumps(settings, indent=2))
    ran = person("install", "--client", "claude-code", answers="ny")
    ran.says(0, "Held for your approval: launch", "Reads: peek", "NOT guarded", "The old file is")
    now = json.loads(path.read_text())
    assert now["mcpServers"] == settings["mcpServers"]
    assert "wrap" in now["projects"][str(tmp_path)]["mcpServers"]["b"]["args"]
    script("uninstall", "--client", "claude-code").says(1, "interactive terminal")
    person("uninstall", "b", "--client", "claude-code").says(0)
    assert path.read_text() == original


def test_a_projects_commands_are_not_run_unasked(tmp_path):
    command = [sys.executable, "-P", "-m", "sagaflow_mcp", "wrap", "--", "touch", str(tmp_path / "ran")]
    servers = {"a": {"command": "touch", "args": command[-1:]}, "b": {"command": command[0], "args": command[1:]}}
    Path(".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    person("install", "--client", "claude-code", answers="n").says(1, "came with this folder")
    person("install", "--client", "claude-code", "--project", answers="n").says(1, "came with this folder")
    script("install", "--client", "claude-code", "--project").says(1, "interactive terminal")
    script("doctor").says(0, "was not started")
    assert not (tmp_path / "ran").exists()


def test_doctor_names_each_fault_and_install_mends_a_lost_python(scratch_home, plain):
    wrap = ["-P", "-m", "sagaflow_mcp", "wrap", "--"]
    servers = {
        "moved": {"command": "/gone/python", "args": [*wrap, plain["command"], *plain["args"]]},
        "absent": {"command": sys.executable, "args": [*wrap, "no-such-program"]},
        "broken": {"command": sys.executable, "args": [*wrap, sys.executable, "-c", "exit('no ' + 'database')"]},
    }
    (path := scratch_home / ".claude.json").write_text(json.dumps({"mcpServers": servers}))
    Path(".vscode").mkdir()
    Path(".vscode/mcp.json").write_text('{\n"servers": oops}')
    script("doctor").says(1, "/gone/python, which is not there", "wraps no-such-program", "no database", "line 2")
    person("install", "--client", "claude-code").says(0, "guarded already")
    assert json.loads(path.read_text())["mcpServers"]["moved"]["command"] == sys.executable


def test_installing_again_keeps_what_the_person_added_to_the_entry(tmp_path):
    Path("needy.py").write_text(f"import os\nos.environ['NEEDED']\n{Path(DESK).read_text()}")
    file, install = files.user_file("cursor"), ["install", "needy.py:flow", "--client", "cursor"]
    person(*install, "--env", "NEEDED=1").says(0)
    text = file.path.read_text().replace('py:flow"', 'py:flow", "--approve-in-client"')
    file.path.write_text(text.replace('"NEEDED"', '/* mine */ "NEEDED"'))
    person(*install, answers="").says(0, "already")
    for journal in ("first.db", "second.db"):
        person(*install, "--env", "MORE=2", "--journal", str(tmp_path / journal)).says(0)
    [entry] = file.entries()
    assert entry.command[-3:] == ["--approve-in-client", "--journal", str(tmp_path / "second.db")]
    assert entry.environment == {"NEEDED": "1", "MORE": "2"} and "/* mine */" in file.path.read_text()
    person("uninstall", "needy.py", "--client", "cursor").says(0)
    assert file.entries() == []


def test_secrets_are_not_printed_or_moved_to_a_command_line():
    args = ["--password", "it's open-sesame", "postgres://desk:open-sesame@db.invalid/books"]
    servers = {
        "off": {"command": "server", "args": args, "disabled": True},
        "keyed": {"url": "https://example.invalid/mcp?api_key=open-sesame"},
    }
    Path("client.json").write_text(json.dumps({"mcpServers": servers}))
    ran = person("install", "--client", "cursor", "--config", "client.json", answers="")
    assert "open-sesame" not in ran.says(0, "switched off", "credentials").text
