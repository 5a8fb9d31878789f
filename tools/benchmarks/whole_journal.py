"""Jobs that go through a whole journal, on 100,000 steps and on 10,000, and how long they hold up other writers."""

import asyncio
import shutil
import sqlite3
import uuid
from contextlib import closing
from functools import partial

from servers import Postgres

from benchmarks import large_journal, scale
from benchmarks.common import compare, expect, seconds_each
from benchmarks.serving import over_stdio, writes
from benchmarks.sizes import tenfold
from benchmarks.terminal import command
from sagaflow_mcp import SagaFlow
from sagaflow_mcp.journal.indexing import INDEXED_UP_TO

STEPS = 100_000


class Journals:
    """Fresh copies of the kept journals, since most of these jobs change them."""

    def __init__(self, folder, scratch):
        self.kept = {steps: large_journal.of_size(folder, steps)[0] for steps in (STEPS // 10, STEPS)}
        self.scratch = scratch

    def new_path(self):
        return self.scratch / uuid.uuid4().hex

    def copy(self, steps):
        path = self.new_path()
        for suffix in ("", ".key"):
            shutil.copy(f"{self.kept[steps]}{suffix}", f"{path}{suffix}")
        return path

    def unindexed(self, steps):
        path = self.copy(steps)
        with closing(sqlite3.connect(path)) as journal, journal:
            journal.execute("DELETE FROM saga_words")
            journal.execute("DELETE FROM saga_setting WHERE name = ?", (INDEXED_UP_TO,))
        return path


def count_steps(path):
    with closing(sqlite3.connect(path)) as journal:
        return journal.execute("SELECT count(*) FROM saga_step").fetchone()[0]


async def prune(journal, steps):
    seconds = await command("prune", "--older-than", "12h", "--journal", journal, prints=f"Deleted {steps:,} runs")
    await command("log", "--until", "12h", "--journal", journal, prints="No steps")
    return seconds


async def first_search(path):
    return await command("log", large_journal.RARE_INVOICE, "--journal", path, prints="write_off")


async def export(journals, steps):
    path = journals.new_path()
    seconds = await command("export", "-o", path, "--journal", journals.kept[steps], prints="Wrote")
    expect(path.read_bytes().count(b"\n"), steps, "lines exported")
    path.unlink()
    return seconds


async def backup(journals, steps):
    path = journals.new_path()
    seconds = await command("backup", path, "--journal", journals.kept[steps], prints="Backed up")
    expect(count_steps(path), steps, "steps backed up")
    path.unlink()
    return seconds


async def doctor(journals, steps):
    return await command("doctor", "--journal", journals.kept[steps], prints="can be read and written")


async def longest_write(label, path, job):
    async with over_stdio(path) as client:
        await writes(client, 1)
        running, waits = asyncio.create_task(job(path)), []
        while not running.done():
            waits.append(await writes(client, 1))
            await asyncio.sleep(0.01)
        compare(f"The longest write during {label}", max(waits), await running, "all of it")


async def on_sqlite(journals):
    await tenfold("prune", 1, lambda steps: prune(journals.copy(steps), steps), STEPS)
    await longest_write("prune", journals.copy(STEPS), partial(prune, steps=STEPS))
    await tenfold(
        "The first search of unindexed steps", 1, lambda steps: first_search(journals.unindexed(steps)), STEPS
    )
    await longest_write("that search", journals.unindexed(STEPS), first_search)
    for job in (export, backup, doctor):
        await tenfold(job.__name__, 1, partial(job, journals), STEPS)


async def on_postgres(rounds, journals):
    with Postgres() as server:
        urls = {steps: server.new_journal() for steps in journals.kept}

        async def copy(steps):
            seconds = await command("copy", journals.copy(steps), urls[steps], prints=f"{steps:,} steps")
            expect(server.sql("SELECT count(*) FROM saga_words", urls[steps]), [(steps,)], "steps indexed")
            return seconds

        await tenfold("copy to PostgreSQL, with indexing", 1, copy, STEPS)
        async with SagaFlow("desk", journal=urls[STEPS]) as big, SagaFlow("desk", journal=urls[STEPS // 10]) as little:
            await scale.compare_searches(rounds, big, little, "PostgreSQL: ")
            flows = {STEPS: big, STEPS // 10: little}
            await tenfold("PostgreSQL: showing a step", rounds, lambda steps: show(flows[steps]), STEPS)
        await tenfold("PostgreSQL: prune", 1, lambda steps: prune(urls[steps], steps), STEPS)


async def show(flow):
    [step, *_] = (await flow.history(tool="write_off"))["steps"]
    expect((await flow.inspect(step["step_id"]))["arguments"]["invoice"], large_journal.RARE_INVOICE, "the invoice")
    return await seconds_each(lambda: flow.inspect(step["step_id"]), 10)
