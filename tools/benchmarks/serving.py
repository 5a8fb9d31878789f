"""A guarded write and a read through a real client, beside the same tools on a bare SDK server."""

import asyncio
import random
import socket
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from mcp import Client, StdioServerParameters

from benchmarks.common import HERE, compare, expect, interleaved, seconds_each

CALLS = 100


def over_stdio(journal):
    return Client(StdioServerParameters(command=sys.executable, args=[str(HERE / "desk.py"), str(journal)]))


@asynccontextmanager
async def over_http(journal):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = subprocess.Popen([sys.executable, HERE / "desk.py", str(journal), str(port)])
    try:
        for _ in range(300):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            await asyncio.sleep(0.1)
        async with Client(f"http://127.0.0.1:{port}/mcp") as client:
            yield client
    finally:
        server.terminate()
        server.wait()


async def writes(client, count=CALLS, note="monthly plan"):
    """Seconds for each write, once the server's own count shows that each one happened."""
    before = (await client.call_tool("count", {"invoice": 0})).structured_content["result"]
    seconds = await seconds_each(
        lambda: client.call_tool("charge", {"invoice": random.getrandbits(48), "cents": 1250, "note": note}), count
    )
    expect((await client.call_tool("count", {"invoice": 0})).structured_content["result"], before + count, "charges")
    return seconds


async def reads(client):
    return await seconds_each(lambda: client.call_tool("count", {"invoice": 4021}), CALLS)


async def measure(rounds, scratch):
    for name, connect in (("stdio", over_stdio), ("HTTP", over_http)):
        async with (
            connect("bare") as bare,
            connect(scratch / f"{name}.db") as ours,
            connect(f"floor:{scratch / name}-floor.db") as floor,
        ):
            times = await interleaved(
                4 * rounds, ours=partial(writes, ours), bare=partial(writes, bare), floor=partial(writes, floor)
            )
            compare(f"A write over {name}", times["ours"], times["bare"], "bare")
            compare("  its floor: two commits of bare sqlite3", times["floor"], times["bare"], "bare")
            times = await interleaved(4 * rounds, ours=partial(reads, ours), bare=partial(reads, bare))
            compare(f"A read over {name}", times["ours"], times["bare"], "bare")


def run(options):
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        asyncio.run(measure(options.rounds, Path(scratch)))
