"""The command line as its users meet it: a process, on a real terminal or with none."""

import asyncio
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from mcp import Client, StdioServerParameters

COMMAND = [sys.executable, "-m", "sagaflow_mcp"]
DESK = str(Path(__file__).with_name("desk.py"))
DEADLINE = 120


@dataclass
class Ran:
    status: int
    raw: str

    @property
    def text(self):
        """Without our own colours."""
        return re.sub(r"\x1b\[(\d+m|\?25[lh])", "", self.raw).replace("\r\n", "\n")

    def says(self, status, *phrases):
        assert self.status == status, self.text
        for phrase in phrases:
            assert phrase in self.text, self.text
        return self


def environment(changes):
    return {name: value for name, value in {**os.environ, **(changes or {})}.items() if value is not None}


def script(*args, env=None, command=COMMAND):
    """Run with no terminal, and a yes on its input, as an agent's shell might."""
    done = subprocess.run(
        [*command, *args], input="y\n", capture_output=True, encoding="utf-8", env=environment(env), timeout=DEADLINE
    )
    return Ran(done.returncode, done.stdout + done.stderr)


def person(*args, answers="y", env=None, meanwhile=lambda: None, command=COMMAND):
    """Run on a terminal. Each question takes the next answer, and one too many or too few fails. ! is Ctrl-C."""
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    env = environment({"COLUMNS": "200", **(env or {})})
    process = subprocess.Popen([*command, *args], stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    seen, asked, deadline = b"", 0, time.monotonic() + DEADLINE
    try:
        while select.select([ours], [], [], max(0, deadline - time.monotonic()))[0]:
            try:
                chunk = os.read(ours, 65536)
            except OSError:
                break
            if not chunk:
                break
            seen += chunk
            if seen.endswith(b"[y/N] "):
                assert asked < len(answers), seen.decode()
                meanwhile()
                if answers[asked] == "!":
                    # Python misses a signal that comes between the prompt and the read.
                    while psutil.Process(process.pid).status() == psutil.STATUS_RUNNING:
                        time.sleep(0.01)
                    process.send_signal(signal.SIGINT)
                else:
                    os.write(ours, f"{answers[asked].strip()}\n".encode())
                asked += 1
        ran = Ran(process.wait(10), seen.decode())
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    assert asked == len(answers), ran.text
    return ran


async def at_terminal(*args, **options):
    """The same, while a server in this process keeps running."""
    return await asyncio.to_thread(person, *args, **options)


@asynccontextmanager
async def agent(command=(*COMMAND, "serve", DESK), env=None):
    """A real client over stdio. Its calls return their receipts, or what the agent's own tools return."""
    server = StdioServerParameters(command=command[0], args=list(command[1:]), env=environment(env))
    async with Client(server) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            return (result.meta or {}).get("sagaflow/receipt") or result.structured_content

        yield call
