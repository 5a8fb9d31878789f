"""What sleeping durable runs cost in memory, and how soon those that fall due start again.

python tools/bench_durable.py [--sleeping 100000] [--due 1000] [--rounds 3] [--folder DIR]

Exits with 1 unless the sleepers add under 50 MB, and the due runs all start within a second (the median round).
"""

import argparse
import asyncio
import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from sagaflow_mcp import SagaFlow, sleep
from sagaflow_mcp.engine.clock import Clock

MEGABYTES_MAX, SECONDS_MAX = 50, 1.0
HOUR, YEAR = 3600, 365 * 86400
STARTED_TOGETHER = 1000


class SkippingClock(Clock):
    """Real time, which can also jump."""

    skipped = 0.0

    def now(self) -> float:
        return time.time() + self.skipped


def megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


async def measure(journal: Path, sleeping: int, due: int, rounds: int) -> bool:
    clock = SkippingClock()
    flow = SagaFlow("bench", journal=journal, clock=clock)
    woke: list[float] = []

    @flow.saga(durable=True)
    async def nap(number: int, seconds: int) -> None:
        await sleep("nap", seconds)
        woke.append(time.perf_counter())

    async def put_to_sleep(count: int, seconds: int) -> None:
        for first in range(0, count, STARTED_TOGETHER):
            numbers = range(first, min(first + STARTED_TOGETHER, count))
            await nap.start_all({"number": number, "seconds": seconds} for number in numbers)
            await at_rest()

    async def at_rest() -> None:
        while flow.engine.driving:
            await asyncio.sleep(0.01)

    async with flow:
        await nap(0, 0)
        before, began = megabytes(), time.perf_counter()
        await put_to_sleep(sleeping, YEAR)
        added, rate = megabytes() - before, sleeping / (time.perf_counter() - began)
        print(f"{sleeping:,} sleeping runs add {added:.1f} MB; {len(asyncio.all_tasks())} tasks are alive")
        print(f"they were started and put to sleep at {rate:,.0f} a second")
        delays = []
        for _ in range(rounds):
            await put_to_sleep(due, HOUR)
            woke.clear()
            clock.skipped += HOUR
            fell_due, cpu = time.perf_counter(), time.process_time()
            while len(woke) < due:
                await asyncio.sleep(0.01)
            delays.append(woke[-1] - fell_due)
            cpu = time.process_time() - cpu
            print(f"{due:,} due runs are all past their sleep in {delays[-1]:.2f} s ({cpu:.2f} s of CPU)")
            await at_rest()
    return added < MEGABYTES_MAX and statistics.median(delays) < SECONDS_MAX


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sleeping", type=int, default=100_000)
    parser.add_argument("--due", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where the scratch journal goes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        met = asyncio.run(measure(Path(scratch) / "journal.db", options.sleeping, options.due, options.rounds))
    print("both targets are met" if met else "a target is missed")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
