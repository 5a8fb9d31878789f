"""`serve` and `worker` as processes: mistakes in their settings, and SIGTERM."""

import asyncio
import re
import subprocess
import sys

import pytest

from sagaflow_mcp.journal.location import driver_for
from sagaflow_mcp.model.errors import JournalError
from tests.http.support import ERAS, agent, receipt

DESK = """
import asyncio, pathlib
from sagaflow_mcp import SagaFlow

flow = SagaFlow("desk")

@flow.step(undo=lambda _: None)
async def slow() -> None:
    pathlib.Path("started").touch()
    await asyncio.sleep(6)  # longer than uvicorn is left to wait

if __name__ == "__main__":
    flow.run("streamable-http", port=0)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "desk.py").write_text(DESK)
    return tmp_path


def command(folder, *arguments):
    line = [sys.executable, "-m", "sagaflow_mcp", *arguments]
    return subprocess.run(line, cwd=folder, input="", capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("place", ["host=127.0.0.1 password=planted", "password = planted", "Host=db;Password=planted"])
def test_a_keyword_string_is_not_taken_for_a_file(place):
    with pytest.raises(JournalError, match="postgresql://") as refused:
        driver_for(place)
    assert "planted" not in str(refused.value)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "desk.py", "--journal", "postgresql+psycopg://u:planted@127.0.0.1/db"], "postgresql:// URL"),
        (["worker", "desk.py", "--journal", "sqlite:///journal.db"], "postgresql:// URL"),
        (["worker", "desk.py", "--temporal", "http://127.0.0.1:1"], "--temporal must be HOST:PORT"),
    ],
)
def test_a_mistaken_setting_is_one_line_that_names_it(folder, arguments, cause):
    done = command(folder, *arguments)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line and "desk.py" not in line and "planted" not in line


def test_serve_names_a_new_journal(folder):
    assert "typo.db (new)" in command(folder, "serve", "desk.py", "--journal", "typo.db").stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
@pytest.mark.parametrize("mode", ERAS)
async def test_a_call_in_flight_is_answered_after_sigterm(folder, mode):
    with subprocess.Popen([sys.executable, "desk.py"], cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stderr if (found := re.search(r"at (http\S+)/mcp", line)))
            async with asyncio.timeout(60), agent(url, mode=mode) as one:
                await one.list_tools()
                call = asyncio.create_task(one.call_tool("slow", {}))
                while not (folder / "started").exists():
                    await asyncio.sleep(0.05)
                server.terminate()
                assert receipt(await call)["status"] == "completed"
                await asyncio.to_thread(server.wait, 20)  # though the client is still there
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()


def test_a_worker_refuses_a_namespace_that_temporal_lacks(folder, temporal, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nope")
    done = command(folder, "worker", "desk.py", "--temporal", temporal.address)
    assert done.returncode == 1 and "no namespace 'nope'" in done.stderr and "Traceback" not in done.stderr
