"""The whole journey from an installed package, outside the checkout, with a real client and a real server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.support import agent, person, script
from tests.proxy.support import node_server

ROOT = Path(__file__).parents[2]
# The package installer needs the real home, for its settings and its cache.
REAL_ENVIRONMENT = dict(os.environ)
UV = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def run(*command, cwd=None, env=REAL_ENVIRONMENT):
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(kind, place):
    source = place / "source"
    shutil.copytree(ROOT / "sagaflow_mcp", source / "sagaflow_mcp", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if kind == "wheel":
        run(UV, "build", "--wheel", "--out-dir", place, source)
        [package] = place.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], [*author, "commit", "-m", "Package"]):
            run("git", *words, cwd=source)
        package = f"git+{source.as_uri()}"
    run(UV, "venv", "--python", sys.executable, place / "venv")
    run(UV, "pip", "install", "--python", place / "venv", package)
    shutil.rmtree(source)
    return [str(place / "venv" / "bin" / "sagaflow-mcp")]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["wheel", "git"])
async def test_install_connect_write_quit_and_undo(kind, tmp_path, folder, scratch_home):
    claude = os.environ.get("SAGAFLOW_TEST_CLAUDE") or pytest.skip("needs Claude Code: source .ci/install/clients.sh")
    if UV is None:
        pytest.skip("needs uv, to install the package")
    filesystem, command = node_server("filesystem", folder), installed(kind, tmp_path)
    client = {"PATH": os.environ["PATH"], "HOME": str(scratch_home), "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    run(claude, "mcp", "add", "files", "--", *filesystem, env=client)

    person("install", "--client", "claude-code", command=command).says(0, "Recorded, undoable: write_file")
    [line] = [line for line in run(claude, "mcp", "list", env=client).splitlines() if line.startswith("files:")]
    assert "wrap" in line and line.endswith("Connected")

    [project] = json.loads((scratch_home / ".claude.json").read_text())["projects"].values()
    entry = project["mcpServers"]["files"]
    assert Path(entry["command"]).is_relative_to(tmp_path / "venv")
    original = {"notes.txt": b"one\r\ntwo\r\n", "photo.bin": bytes(range(256))}
    for name, content in original.items():
        (folder / name).write_bytes(content)
    async with agent([entry["command"], *entry["args"]]) as call:
        step = await call("write_file", path=str(folder / "notes.txt"), content="one\r\n2\r\n")
        await call("write_file", path=str(folder / "new.txt"), content="new")
        await call("move_file", source=str(folder / "photo.bin"), destination=str(folder / "moved.bin"))
    assert sorted(os.listdir(folder)) == ["moved.bin", "new.txt", "notes.txt"]
    script("show", step["step_id"], command=command).says(0, "| two", "| 2")

    person("undo", "--since", "10m", command=command).says(0, "Done: 3 steps undone")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == original
