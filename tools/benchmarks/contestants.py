"""One contestant's turn at a three-step saga. Prints sagas a second, once its effects are counted.

Run as: contestants.py NAME FOLDER SECONDS WORKLOAD...
"""

import asyncio
import itertools
import json
import logging
import os
import sqlite3
import sys
import time
from contextlib import suppress
from pathlib import Path

WORKLOADS = {"one": (1, False), "many": (64, False), "fails": (1, True)}
POSTGRES = os.environ.get("BENCH_POSTGRES")  # a URL, in place of a SQLite file
effects, undos = [], []
numbers = itertools.count()


class SoldOut(Exception):
    pass


def effect(number, position, fails):
    if fails and position == 2:
        raise SoldOut
    effects.append(number)
    return number


async def sagaflow(folder, journal=POSTGRES):
    from sagaflow_mcp import SagaError, SagaFlow

    flow = SagaFlow("bench", journal=journal or folder / "journal.db")

    async def cancel(booking: int) -> None:
        undos.append(booking)

    @flow.step(undo=cancel, refusals=(SoldOut,))
    async def book(number: int, position: int, fails: bool) -> int:
        return effect(number, position, fails)

    @flow.saga
    async def trip(number: int, fails: bool) -> None:
        for position in range(3):
            await book(number, position, fails)

    async def saga(number, fails):
        with suppress(SagaError):
            await trip(number, fails)

    return saga


async def agent_saga(folder):
    from agent_saga import ActionSemantics, Compensation, FileWAL, SagaContext

    wal = FileWAL(folder / "wal.jsonl")
    await wal.start()

    async def book(number, position, fails):
        return effect(number, position, fails)

    async def cancel(booking):
        undos.append(booking)

    def compensation(booking):
        return None if booking is None else Compensation(cancel, {"booking": booking}, handler="cancel")

    async def saga(number, fails):
        context = SagaContext(wal=wal)
        await context.begin()
        try:
            for position in range(3):
                arguments = {"number": number, "position": position, "fails": fails}
                await context.execute("book", ActionSemantics.COMPENSABLE, book, arguments, compensation)
        except SoldOut:
            await context.finish(aborted=True, clean=(await context.rollback()).clean)
        else:
            await context.finish()

    return saga


async def safeact(folder):
    from concurrent.futures import ThreadPoolExecutor

    from safeact import Saga, SagaFailed, get_store

    path = str(folder / "safeact.db")
    store = get_store(path)
    idle = sqlite3.connect(path)  # or each of its short connections would end with a checkpoint
    idle.execute("SELECT * FROM sqlite_master").fetchall()
    threads = ThreadPoolExecutor(8)

    def run(number, fails):
        with suppress(SagaFailed), Saga(str(number), store) as steps:
            for position in range(3):
                steps.step(effect, number, position, fails, compensate=undos.append)

    async def saga(number, fails, keep=idle):
        if len(asyncio.all_tasks()) <= 2:
            return run(number, fails)
        await asyncio.get_running_loop().run_in_executor(threads, run, number, fails)

    return saga


async def dbos(folder):
    from dbos import DBOS

    path = folder / "dbos.db"
    sqlite3.connect(path).execute("PRAGMA journal_mode = WAL").connection.close()
    DBOS(config={"name": "bench", "system_database_url": POSTGRES or f"sqlite:///{path}", "log_level": "CRITICAL"})

    @DBOS.step()
    async def book(number, position, fails):
        return effect(number, position, fails)

    @DBOS.step()
    async def cancel(booking):
        undos.append(booking)

    @DBOS.workflow()
    async def saga(number, fails):
        booked = []
        try:
            for position in range(3):
                booked.append(await book(number, position, fails))
        except SoldOut:
            for booking in reversed(booked):
                await cancel(booking)

    DBOS.launch()
    return saga


async def floor(folder):
    """No engine: bare sqlite3, each result committed with the next intent."""
    db = sqlite3.connect(folder / "floor.db", isolation_level=None)
    db.executescript(
        """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
        CREATE TABLE run (id INTEGER PRIMARY KEY, status TEXT);
        CREATE TABLE step (run INTEGER, seq INTEGER, status TEXT, result TEXT, PRIMARY KEY (run, seq));"""
    )

    def mark(number, position, status, result=None):
        db.execute("REPLACE INTO step VALUES (?, ?, ?, ?)", (number, position, status, json.dumps(result)))

    def sync():
        db.execute("COMMIT")
        db.execute("BEGIN IMMEDIATE")

    async def saga(number, fails):
        db.execute("BEGIN IMMEDIATE")
        db.execute("INSERT INTO run VALUES (?, 'running')", (number,))
        try:
            for position in range(3):
                mark(number, position, "started")
                sync()
                mark(number, position, "completed", effect(number, position, fails))
        except SoldOut:
            mark(number, 2, "failed")
            for position in (1, 0):
                mark(number, position, "undoing")
                sync()
                undos.append(number)
                mark(number, position, "undone")
        db.execute("UPDATE run SET status = 'closed' WHERE id = ?", (number,))
        db.execute("COMMIT")

    return saga


async def rate(saga, seconds, in_flight, fails):
    effects.clear()
    undos.clear()
    started, count = time.perf_counter(), 0

    async def keep_going():
        nonlocal count
        while time.perf_counter() - started < seconds:
            await saga(next(numbers), fails)
            count += 1

    await asyncio.gather(*(keep_going() for _ in range(in_flight)))
    elapsed = time.perf_counter() - started
    if (len(effects), len(undos)) != ((2 * count, 2 * count) if fails else (3 * count, 0)):
        raise SystemExit(f"{count} sagas made {len(effects)} effects and {len(undos)} undos")
    return count / elapsed


async def main(contestant, folder, seconds, *workloads):
    logging.disable(logging.CRITICAL)
    saga = await contestant(Path(folder))
    await rate(saga, 0.3, 1, False)
    print(json.dumps({one: await rate(saga, float(seconds), *WORKLOADS[one]) for one in workloads}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(globals()[sys.argv[1]], *sys.argv[2:]))
