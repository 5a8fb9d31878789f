"""The command line on a terminal, with a person who says yes."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

from benchmarks.common import expect, seconds_each


def _run(words):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "sagaflow_mcp", *map(str, words)]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), open(ours, "r+b", 0) as terminal:
        os.close(theirs)
        terminal.write(b"y\n")
        printed = b""
        with suppress(OSError):  # Linux's way of saying that the command has ended
            while chunk := terminal.read(65536):
                printed += chunk
    return printed.decode()


async def command(*words, prints):
    """The seconds that a command takes, once it has printed what it should."""

    async def run():
        printed = await asyncio.to_thread(_run, words)
        expect(prints if prints in printed else printed, prints, f"what {words[0]} printed")

    return await seconds_each(run)
