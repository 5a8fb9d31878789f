"""Whether cost is linear: each job beside a tenth of itself."""

import asyncio
import os
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from mcp import Client, StdioServerParameters

from benchmarks.common import compare, expect, interleaved, seconds_each
from benchmarks.serving import over_stdio, writes

FILESYSTEM = ["npx", "--yes", "@modelcontextprotocol/server-filesystem"]


async def undo_steps(client, count):
    run_id = (await client.call_tool("saga_begin", {"goal": "bill everyone"})).structured_content["run_id"]
    standing = (await client.call_tool("count", {"invoice": 0})).structured_content["result"]
    for _ in range(count):
        await client.call_tool("charge", {"invoice": random.getrandbits(48), "cents": 1, "saga_run_id": run_id})
    seconds = await seconds_each(lambda: client.call_tool("saga_undo", {"ids": [run_id]}))
    expect((await client.call_tool("count", {"invoice": 0})).structured_content["result"], standing, "charges left")
    return seconds


async def large_argument(client, size):
    return await writes(client, 1, random.randbytes(size // 2).hex(" ", 4)[:size])


async def snapshot_and_undo(client, path, size):
    content = random.randbytes(size)
    path.write_bytes(content)

    async def overwrite_then_undo():
        written = await client.call_tool("write_file", {"path": str(path), "content": str(random.random())})
        await client.call_tool("saga_undo", {"ids": [written.meta["sagaflow/receipt"]["step_id"]]})

    seconds = await seconds_each(overwrite_then_undo)
    expect(path.read_bytes() == content, True, "the file is restored")
    return seconds


async def copy_and_restore(folder, size):
    """The floor under a snapshot: the file is copied aside and copied back, each time with a sync."""
    path, aside = folder / "plain.bin", folder / f"aside-{random.getrandbits(48)}"
    path.write_bytes(random.randbytes(size))

    async def there_and_back():
        for source, target in ((path, aside), (aside, path)):
            with open(target, "wb") as file:
                file.write(source.read_bytes())
                file.flush()
                os.fsync(file.fileno())

    return await seconds_each(there_and_back)


async def tenfold(label, rounds, job, size):
    times = await interleaved(rounds, whole=partial(job, size), tenth=partial(job, size // 10))
    compare(label, times["whole"], times["tenth"], "a tenth")


async def measure(rounds, scratch):
    async with over_stdio(scratch / "journal.db") as client:
        await tenfold("Undoing 1,000 steps", rounds, partial(undo_steps, client), 1000)
        await tenfold("A 5 MB argument", rounds, partial(large_argument, client), 5_000_000)
    served = scratch / "served"
    served.mkdir()
    wrap = ["-m", "sagaflow_mcp", "wrap", "--journal", str(scratch / "wrap.db"), "--", *FILESYSTEM, str(served)]
    async with Client(StdioServerParameters(command=sys.executable, args=wrap, env=dict(os.environ))) as client:
        job = partial(snapshot_and_undo, client, served / "large.bin")
        await tenfold("Overwriting and restoring a 100 MB file", rounds, job, 100_000_000)
    await tenfold("  its floor: two synced copies", rounds, partial(copy_and_restore, scratch), 100_000_000)


def run(options):
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        asyncio.run(measure(options.rounds, Path(scratch)))
