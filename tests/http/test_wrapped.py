"""The console of a wrapped filesystem server, served by `wrap --http --auth`."""

import re
import subprocess
import sys

from tests.console.support import field
from tests.http.support import agent, caller, receipt, token
from tests.proxy.support import node_server


async def test_an_approver_sees_a_files_changed_lines_and_undoes_them(tmp_path, journal):
    (folder := tmp_path / "served").mkdir()
    notes, original = folder / "notes.txt", "kept\nold line\npassword=hunter2-planted\n"
    notes.write_text(original)
    entry = '[[tokens]]\nactor = "{0}"\nrole = "{0}"\ntenant = "north"\ntoken = "{1}"\n'
    (tmp_path / "auth.toml").write_text("".join(entry.format(r, token("north", r)) for r in ("agent", "approver")))
    options = ["--journal", journal, "--http", "--port", "0", "--auth", str(tmp_path / "auth.toml")]
    command = [sys.executable, "-m", "sagaflow_mcp", "wrap", *options, "--", *node_server("filesystem", folder)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stderr if (found := re.search(r"at (http\S+)/mcp", line)))
            async with agent(url, token("north", "agent")) as one, caller(url, token("north", "approver")) as web:
                written = await one.call_tool("write_file", {"path": str(notes), "content": "kept\nnew line\n"})
                step_id = receipt(written)["step_id"]
                page = await web.get(f"console/steps/{step_id}")
                assert re.search(r"<del[^>]*>[ |]*old line<", page.text) and "hunter2" not in page.text
                assert re.search(r"<ins[^>]*>[ |]*new line<", page.text)
                await web.post("console/undo", data={"csrf": field(page, "csrf"), "id": step_id, "confirmed": "yes"})
        finally:
            server.terminate()
    assert notes.read_text() == original
