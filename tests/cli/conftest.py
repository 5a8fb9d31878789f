import sys

import pytest

from sagaflow_mcp.cli.loading import load_flow
from tests.cli.support import DESK


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, scratch_home):
    """Where the desk's effects land. Commands run elsewhere, and use the default journal in the scratch home."""
    for name in ("desk", "cwd"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("DESK_DIR", str(tmp_path / "desk"))
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "NO_COLOR", "VISUAL"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "desk"


@pytest.fixture
def ledger(folder):
    path = folder / "ledger"
    return lambda: path.read_text("utf-8").splitlines() if path.exists() else []


@pytest.fixture
async def desk(folder, monkeypatch):
    """The desk as a live server in this process."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    async with load_flow(DESK) as flow:
        yield flow
    sys.modules.pop("desk", None)


@pytest.fixture
def do(desk):
    """Call one of the desk's writes, and return its step's id."""

    async def call(tool, **arguments):
        return (await desk.call(tool, arguments)).receipt["step_id"]

    return call
