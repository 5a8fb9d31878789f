"""A long run of guarded calls in one process: memory must stay flat and the write-ahead log bounded.

python tools/soak.py [--calls 1000000]
"""

import argparse
import asyncio
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from sagaflow_mcp import Refused, SagaFlow, SagaFlowError

MIB = 1024 * 1024
ROUNDS = 20
IN_FLIGHT = 32
# At a million calls, a leak of ten bytes a call would pass this.
GROWTH_BYTES_MAX = 8 * MIB
WAL_BYTES_MAX = 32 * MIB


@dataclass
class Sample:
    calls: int
    memory: int
    wal: int  # the largest seen since the sample before
    journal: int

    def __str__(self) -> str:
        sizes = f"memory {self.memory / MIB:.1f} MiB, WAL {self.wal / MIB:.1f} MiB"
        return f"{self.calls:>9,} calls: {sizes}, journal {self.journal / MIB:,.0f} MiB"


class Shop:
    """Of twenty calls, eleven are plain writes; the rest read, repeat, are refused, set state, undo or search."""

    def __init__(self, journal: Path) -> None:
        self.flow = flow = SagaFlow("soak", journal=journal)
        self.effects: Counter[str] = Counter()
        self.expected: Counter[str] = Counter()

        async def refund(_: int) -> None:
            self.effects["refund"] += 1

        async def nothing(_: object) -> None:
            return None

        @flow.step(undo=refund)
        async def charge(invoice: int, cents: int) -> int:
            if cents <= 0:
                raise Refused("nothing to charge")
            self.effects["charge"] += 1
            return invoice

        @flow.step(undo=nothing, state=nothing_yet, resource="customer:{customer}")
        async def note(customer: int, text: str) -> None:
            self.effects["note"] += 1

        @flow.read
        async def look(invoice: int) -> int:
            return invoice

    async def twenty_calls(self, number: int) -> None:
        call = self.flow.call
        for invoice in range(20 * number, 20 * number + 11):
            await call("charge", {"invoice": invoice, "cents": 5})
        for _ in range(2):
            keyed = await call("charge", {"invoice": number, "cents": 7}, idempotency_key=f"order {number}")
        for _ in range(4):
            await call("look", {"invoice": number})
        await call("note", {"customer": number, "text": "called back"})
        try:
            await call("charge", {"invoice": number, "cents": 0})
        except SagaFlowError as error:
            if error.code != "refused":
                raise
        if number % 1000 == 999:
            await call("saga_history", {"query": f"invoice {number}"})
        elif number % 10 == 0:
            await call("saga_undo", {"ids": [keyed.receipt["step_id"]]})
            self.expected["refund"] += 1
        else:
            await call("saga_show", {"id": keyed.receipt["step_id"]})
        self.expected.update(charge=12, note=1)


async def nothing_yet() -> None:
    return None


async def soak(journal: Path, calls: int, tell: Callable[[Sample], None]) -> tuple[list[Sample], list[str]]:
    """The samples taken, and what is wrong with them."""
    shop, wal, samples = Shop(journal), Path(f"{journal}-wal"), list[Sample]()
    per_round = max(1, calls // 20 // ROUNDS)

    async def caller(numbers: range) -> int:
        largest = 0
        for number in numbers:
            await shop.twenty_calls(number)
            largest = max(largest, wal.stat().st_size)
        return largest

    async with shop.flow:
        for start in range(0, ROUNDS * per_round, per_round):
            end = start + per_round
            sizes = await asyncio.gather(*(caller(range(start + lane, end, IN_FLIGHT)) for lane in range(IN_FLIGHT)))
            samples.append(Sample(20 * end, psutil.Process().memory_info().rss, max(sizes), journal.stat().st_size))
            tell(samples[-1])
    growth = samples[-1].memory - samples[ROUNDS // 5].memory  # caches fill during the first fifth
    problems = [f"memory grew by {growth / MIB:.1f} MiB"] if growth > GROWTH_BYTES_MAX else []
    if (largest := max(sample.wal for sample in samples)) > WAL_BYTES_MAX:
        problems.append(f"the WAL reached {largest / MIB:.1f} MiB")
    if shop.effects != shop.expected:
        problems.append(f"the effects were {dict(shop.effects)}, and should be {dict(shop.expected)}")
    return samples, problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    calls = parser.parse_args().calls
    with tempfile.TemporaryDirectory() as folder:
        _, problems = asyncio.run(soak(Path(folder) / "journal.db", calls, lambda sample: print(sample, flush=True)))
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "Memory is flat and the WAL is bounded.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
