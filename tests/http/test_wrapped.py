"""A wrapped filesystem server, served by `wrap --http --auth`."""

import re
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.cli.support import COMMAND, at_terminal
from tests.console.support import field
from tests.http.support import agent, caller, receipt, token
from tests.proxy.support import node_server, text


@pytest.fixture
def serving(tmp_path, journal):
    """Serves the folder that holds its own authentication file, and gives the address."""
    entry = '[[tokens]]\nactor = "{0}"\nrole = "{0}"\ntenant = "north"\ntoken = "{1}"\n'
    (tmp_path / "auth.toml").write_text("".join(entry.format(r, token("north", r)) for r in ("agent", "approver")))

    @contextmanager
    def served(port=0):
        options = ["--journal", journal, "--http", "--port", str(port), "--auth", str(tmp_path / "auth.toml")]
        command = [*COMMAND, "wrap", *options, "--", *node_server("filesystem", tmp_path)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                yield next(found[1] for line in server.stderr if (found := re.search(r"at (http\S+)/mcp", line)))
            finally:
                server.terminate()

    return served


async def test_an_approver_sees_a_files_changed_lines_and_undoes_them(tmp_path, serving):
    notes, original = tmp_path / "notes.txt", "kept\nold line\npassword=hunter2-planted\n"
    notes.write_text(original)
    with serving() as url:
        async with agent(url, token("north", "agent")) as one, caller(url, token("north", "approver")) as web:
            written = await one.call_tool("write_file", {"path": str(notes), "content": "kept\nnew line\n"})
            step_id = receipt(written)["step_id"]
            page = await web.get(f"console/steps/{step_id}")
            assert re.search(r"<del[^>]*>[ |]*old line<", page.text) and "hunter2" not in page.text
            assert re.search(r"<ins[^>]*>[ |]*new line<", page.text)
            await web.post("console/undo", data={"csrf": field(page, "csrf"), "id": step_id, "confirmed": "yes"})
    assert notes.read_text() == original


async def test_the_approvers_tokens_are_out_of_an_agents_reach(serving):
    with serving() as url:
        async with agent(url, token("north", "agent")) as one:
            for tool, more in [("read_text_file", {}), ("write_file", {"content": ""})]:
                result = await one.call_tool(tool, {"path": "auth.toml", **more})
                assert result.is_error and "sagaflow's own" in text(result)


async def test_started_again_for_an_undo_it_opens_no_port(tmp_path, journal, serving):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with serving(port) as url:
        async with agent(url, token("north", "agent")) as one:
            step_id = receipt(await one.call_tool("write_file", {"path": "new.txt", "content": "x"}))["step_id"]
    with socket.create_server(("127.0.0.1", port)):
        (await at_terminal("undo", step_id, "--journal", journal)).says(0)
    assert not (tmp_path / "new.txt").exists()
