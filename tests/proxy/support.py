"""Finding the real servers, and acting as an agent and as a person."""

import asyncio
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

from sagaflow_mcp.engine import decisions, undo_requests

# Read at import, before each test gets its scratch HOME.
SERVERS = Path(os.environ.get("SAGAFLOW_TEST_SERVERS") or Path.home() / ".cache/sagaflow-ci/servers")
NODE = shutil.which("node") or shutil.which("node", path=SERVERS / "node/bin")
SAGAFLOW = [sys.executable, "-m", "sagaflow_mcp"]


def node_server(name, *arguments):
    script = SERVERS / f"node_modules/@modelcontextprotocol/server-{name}/dist/index.js"
    if not (NODE and script.exists()):
        pytest.skip(f"server-{name} is not installed: source .ci/install/servers.sh")
    return [NODE, str(script), *map(str, arguments)]


def git_server():
    program = shutil.which("mcp-server-git", path=os.pathsep.join([str(SERVERS / "git/bin"), sys.prefix + "/bin"]))
    if not program:
        pytest.skip("mcp-server-git is not installed: source .ci/install/servers.sh")
    return [program]


def receipt(result):
    return result.meta["sagaflow/receipt"]


def text(result):
    return "\n".join(block.text for block in result.content if block.type == "text")


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (found := condition()):
            await asyncio.sleep(0.02)
    return found


def picture(root):
    """Every name under a folder, with its bytes, mode, link target, and the names that share its inode."""
    paths = [Path(parent, name) for parent, folders, files in os.walk(root) for name in folders + files]
    found = {path: path.lstat() for path in paths}
    return {
        str(path.relative_to(root)): (
            about.st_mode,
            os.readlink(path) if path.is_symlink() else path.read_bytes() if stat.S_ISREG(about.st_mode) else None,
            sorted(str(other.relative_to(root)) for other in paths if found[other].st_ino == about.st_ino),
        )
        for path, about in found.items()
    }


class Agent:
    def __init__(self, client, proxy=None):
        self.client, self.proxy = client, proxy

    async def call(self, tool, /, **arguments):
        return await self.client.call_tool(tool, arguments)

    async def do(self, tool, /, **arguments):
        """The id of a step that ran."""
        result = await self.call(tool, **arguments)
        assert receipt(result)["status"] == "completed", text(result)
        return receipt(result)["step_id"]

    async def held(self, tool, /, **arguments):
        result = await self.call(tool, **arguments)
        assert receipt(result)["status"] == "proposed", text(result)
        return result

    async def undo(self, *ids):
        result = await self.call("saga_undo", ids=list(ids))
        assert not result.is_error, text(result)
        return result.structured_content

    async def undo_all(self, *ids):
        assert (await self.undo(*ids))["standing"] == []

    async def steps(self):
        return (await self.call("saga_history")).structured_content["steps"]

    async def approve(self, result):
        engine = self.proxy.engine
        step = await decisions.approve(engine, receipt(result)["step_id"], by="reviewer")
        return await decisions.carried_out(engine, step)

    async def undo_as_person(self, step_id, *, force=False):
        request = undo_requests.Request(ids=[step_id], tenant="default", by="reviewer", force=force)
        return await undo_requests.undo(self.proxy.engine, request)


FIXTURE = [sys.executable, str(Path(__file__).with_name("fixture_server.py"))]
UNDOABLE = """
[tools.open_ticket]
undo = { tool = "close_ticket", args = { id = "result.id" } }
refusals = "No such"
"""
WITH_STATE = UNDOABLE + """state = { tool = "list_tickets", select = "contains(result, args.title)" }\n"""


class Ledger:
    """What a desk server has really done."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def __call__(self, kind):
        return [entry[kind] for entry in self.entries() if kind in entry]

    def entries(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def server(self, *flags):
        """A legacy server that starts in a moment."""
        return [sys.executable, "-S", str(Path(__file__).with_name("desk_server.py")), str(self.path), *flags]
