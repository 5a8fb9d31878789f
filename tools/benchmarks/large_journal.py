"""Journals of many steps, written through the journal's own statements a batch at a time."""

import asyncio
import random
import time
import zlib
from functools import partial

from sagaflow_mcp.engine import closing
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.journal import schema
from sagaflow_mcp.journal.indexing import INDEXED_UP_TO
from sagaflow_mcp.journal.location import driver_for
from sagaflow_mcp.model.records import Key, Step, step_id
from sagaflow_mcp.model.values import encode
from sagaflow_mcp.testing.clock import ManualClock

DAYS = 100
BATCH = 500
RARE_INVOICE = 4021


def add_calls(engine, first, total, tx):
    chance = random.Random(first)
    for number in range(first, first + BATCH):
        rare = number % (total // 10) == 7  # ten of them, spread through the journal, whatever its size
        tool = "write_off" if rare else chance.choice(["charge", "charge", "set_address", "send_reminder"])
        invoice = RARE_INVOICE if rare else chance.randrange(10**6, 10**9)
        args = encode({"invoice": invoice, "cents": chance.randrange(10**4, 10**5), "note": "monthly plan"})
        run = engine.new_run("call", tool, "default", "agent", tx.now)
        tx.add_run(run)
        row = (0, step_id(run.id, 1), run.id, 1, "desk", "", "default", "agent", tool, tool, "step")
        outcome = {
            "undoable": 1,
            "ended_at": tx.now,
            "told_at": tx.now,
            "result": encode({"receipt": f"rc{10**7 + number}"}),
        }
        step = tx.add_step(Step(*row, "failed" if rare else "completed", tx.now, args, **outcome))
        tx.put_key(Key(engine.vault.hash(tool, args), step.id, engine.vault.hash(args), 0))
        closing.close(tx, run, "compensated" if rare else "completed")


async def fill(path, steps):
    clock = ManualClock(time.time() - (DAYS + 1) * 86400)
    engine = Engine(driver_for(path), Config(server="desk", clock=clock))
    await engine.unlock()
    for first in range(0, steps, BATCH):
        await engine.journal.write(partial(add_calls, engine, first, steps), sync=False)
        clock.advance(days=DAYS * BATCH / steps)
    await engine.journal.index()
    await engine.close()


def of_size(folder, steps):
    """The journal and its size when new. It is kept until the schema or the search index changes."""
    layout = zlib.crc32("".join([*schema.migrations(), INDEXED_UP_TO]).encode())
    path, done = folder / f"steps-{steps}.db", folder / f"steps-{steps}-{layout:x}.done"
    if not done.exists():
        for stale in [path, *folder.glob(f"{path.name}-*"), *folder.glob(f"steps-{steps}-*.done")]:
            stale.unlink(missing_ok=True)
        asyncio.run(fill(path, steps))
        done.write_text(str(path.stat().st_size))
    return path, int(done.read_text())
