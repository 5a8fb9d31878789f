"""Processes racing on one journal: one effect each, no takeover from the stopped, a quick one from the dead.

python tools/race.py [--processes 8] [--keys 300] [--stop-seconds 60]
"""

import argparse
import asyncio
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from sagaflow_mcp import SagaFlow, SagaFlowError

NOTICE_SECONDS_MAX = 2.0
# What the losers of a race are told. Any other error, such as a locked journal, fails the run.
LOSING_CODES = {"possible_duplicate", "run_closed"}


class Racer:
    """One process. Its effects are lines in a file of its own, which the journal knows nothing of."""

    def __init__(self, folder: Path, number: int) -> None:
        self.flow = flow = SagaFlow("race", journal=folder / "journal.db")
        self.answers: Counter[str] = Counter()
        self.charged: list[str] = []
        self.number = number

        def effect(line: str) -> str:
            with open(folder / f"ledger-{number}", "a", encoding="utf-8") as ledger:
                print(line, file=ledger)
            return line

        def take_back(line: str) -> None:
            effect(f"undo {line}")

        @flow.step(undo=take_back)
        async def charge(how: str, n: int) -> str:
            await asyncio.sleep(0.002)
            return effect(f"{how} {n}")

        @flow.step(undo=take_back, key=lambda n: n)
        def refund(n: int) -> str:
            return effect(f"refund {n}")

        @flow.irreversible
        def send(n: int) -> str:
            return effect(f"send {n}")

        @flow.step(undo=take_back, resource="the counter")
        def count(who: int, n: int) -> None:
            counter = folder / "counter"
            seen = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(seen + 1))

        async def wait_for_release(name: str) -> str:
            effect(name)
            while not (folder / "release").exists():
                await asyncio.sleep(0.05)
            return name

        # A takeover would run this one again at once, and so show in the ledger.
        flow.step(undo=take_back, retry_safe=True, name="hang_retry_safe")(wait_for_release)
        flow.step(undo=take_back, name="hang")(wait_for_release)

    async def attempt(self, call: Awaitable[Any]) -> Any:
        try:
            answer = await call
        except SagaFlowError as error:
            self.answers[error.code if error.code in LOSING_CODES else str(error)] += 1
            return None
        self.answers["ok"] += 1
        return answer

    async def write(self, keys: int) -> None:
        call = self.flow.call
        for n in range(keys):
            keyed, _, _, held, _ = await asyncio.gather(
                self.attempt(call("charge", {"how": "keyed", "n": n}, idempotency_key=f"order {n}")),
                self.attempt(call("charge", {"how": "identical", "n": n})),
                self.attempt(call("refund", {"n": n})),
                self.attempt(call("send", {"n": n})),
                self.attempt(call("count", {"who": self.number, "n": n})),
            )
            self.charged += [keyed.receipt["step_id"]] if keyed else []
            if held is not None:
                await self.attempt(self.flow.approve(held.receipt["step_id"], by="reviewer"))

    async def undo(self) -> None:
        for step_id in self.charged:
            await self.attempt(self.flow.undo(step_id))

    async def hang(self, tool: str, name: str) -> None:
        await self.attempt(self.flow.call(tool, {"name": name}))

    async def obey(self) -> None:
        """Each line of input is an order, answered by a line that counts the answers it got."""
        async with self.flow:
            print("{}", flush=True)
            while line := await asyncio.to_thread(sys.stdin.readline):
                order, *arguments = json.loads(line)
                await getattr(self, order)(*arguments)
                print(json.dumps(self.answers), flush=True)
                self.answers.clear()


@dataclass
class Findings:
    answers: Counter[str] = field(default_factory=Counter)
    effects: int = 0
    noticed_after: list[float] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Race:
    def __init__(self, folder: Path, racers: list[subprocess.Popen[str]]) -> None:
        self.folder, self.racers, self.findings = folder, racers, Findings()

    def tell(self, racer: subprocess.Popen[str], *order: Any) -> None:
        print(json.dumps(order), file=racer.stdin, flush=True)

    def hear(self, racer: subprocess.Popen[str]) -> None:
        assert racer.stdout is not None
        self.findings.answers.update(json.loads(racer.stdout.readline()))

    def all_do(self, racers: list[subprocess.Popen[str]], *order: Any) -> None:
        for racer in racers:
            self.tell(racer, *order)
        for racer in racers:
            self.hear(racer)

    def ledger(self) -> Counter[str]:
        return Counter(line for file in self.folder.glob("ledger-*") for line in file.read_text().splitlines())

    def database(self) -> closing[sqlite3.Connection]:
        """Plain SQL, because asking through the product would itself free a dead process's work."""
        return closing(sqlite3.connect(self.folder / "journal.db", timeout=60, isolation_level=None))

    def status(self, name: str) -> str:
        with self.database() as database:
            return str(database.execute("SELECT status FROM saga_step WHERE instr(args, ?)", (name,)).fetchone()[0])

    def expect(self, holds: bool, problem: str) -> None:
        self.findings.problems += [] if holds else [problem]

    def same_keys(self, keys: int) -> None:
        self.all_do(self.racers, "write", keys)
        self.all_do(self.racers, "undo")
        kinds = ("keyed", "identical", "refund", "send", "undo keyed")
        expected = Counter(f"{kind} {n}" for kind in kinds for n in range(keys))
        wait_until(lambda: not expected - self.ledger())
        ledger, counted = self.ledger(), int((self.folder / "counter").read_text())
        self.findings.effects = ledger.total()
        self.expect(ledger == expected, f"doubled: {list(ledger - expected)}, missing: {list(expected - ledger)}")
        self.expect(counted == keys * len(self.racers), f"writes to one resource overlapped: it counted {counted}")

    def stopped_process(self, seconds: float) -> None:
        racer, process = self.racers[0], psutil.Process(self.racers[0].pid)
        self.tell(racer, "hang", "hang_retry_safe", "stopped")
        wait_until(lambda: "stopped" in self.ledger())
        with self.database() as database:
            # Stopped with the write lock in hand, it would keep the others from even trying a takeover.
            database.execute("BEGIN IMMEDIATE")
            process.suspend()
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        time.sleep(seconds)
        self.expect(self.status("stopped") == "started", "a stopped process was taken over")
        process.resume()
        (self.folder / "release").touch()
        self.hear(racer)
        (self.folder / "release").unlink()
        done = (self.ledger()["stopped"], self.status("stopped"))
        self.expect(done == (1, "completed"), f"the stopped process's step ended as {done}")

    def dead_processes(self) -> None:
        """All but one, in turn, so that the last is noticed by a single survivor."""
        for number, racer in enumerate(self.racers[1:]):
            name = f"killed {number}."
            self.tell(racer, "hang", "hang", name)
            wait_until(lambda name=name: name in self.ledger())
            killed_at = time.monotonic()
            racer.kill()
            self.expect(wait_until(lambda name=name: self.status(name) == "unknown"), "a death was never noticed")
            self.findings.noticed_after.append(time.monotonic() - killed_at)
            self.expect(self.ledger()[name] == 1, "a dead process's step was run again")


def wait_until(condition: Callable[..., bool], seconds: float = 60) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@contextmanager
def started(folder: Path, processes: int) -> Iterator[list[subprocess.Popen[str]]]:
    command = [sys.executable, __file__, "--racer", str(folder)]
    racers = [
        subprocess.Popen([*command, str(number)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for number in range(processes)
    ]
    try:
        yield racers
    finally:
        for racer in racers:
            racer.kill()
            racer.communicate()


def run(folder: Path, processes: int, keys: int, stop_seconds: float) -> Findings:
    (folder / "counter").write_text("0")
    with started(folder, processes) as racers:
        race = Race(folder, racers)
        for racer in racers:
            race.hear(racer)
        race.same_keys(keys)
        race.stopped_process(stop_seconds)
        race.dead_processes()
    race.findings.problems += sorted(race.findings.answers.keys() - LOSING_CODES - {"ok"})
    return race.findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--keys", type=int, default=300)
    parser.add_argument("--stop-seconds", type=float, default=60)
    parser.add_argument("--racer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.racer:
        asyncio.run(Racer(Path(options.racer[0]), int(options.racer[1])).obey())
        return 0
    if options.processes < 2:
        parser.error("a race takes two processes or more")
    with tempfile.TemporaryDirectory() as folder:
        found = run(Path(folder), options.processes, options.keys, options.stop_seconds)
    print(f"{options.processes} processes, {found.effects:,} contested effects, answers: {dict(found.answers)}")
    print(f"Deaths were noticed after {', '.join(f'{seconds:.2f}' for seconds in found.noticed_after)} s")
    if max(found.noticed_after) > NOTICE_SECONDS_MAX:
        found.problems.append(f"a death took over {NOTICE_SECONDS_MAX:g} s to notice")
    passed = f"One effect each, and no takeover from a process stopped for {options.stop_seconds:g} s."
    print("\n".join(f"FAILED: {problem}" for problem in found.problems) or passed)
    return 1 if found.problems else 0


if __name__ == "__main__":
    sys.exit(main())
