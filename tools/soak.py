"""A long run of guarded calls: memory stays flat and the WAL bounded. Then, how soon an idle server exits.

python tools/soak.py [--calls 1000000]    (--calls 0 times only the exits)
"""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from mcp import Client
from mcp.types import CallToolResult

from sagaflow_mcp import Refused, SagaFlow, SagaFlowError

MIB = 1024 * 1024
ROUNDS = 20
IN_FLIGHT = 32
# At a million calls, a leak of ten bytes a call would pass this.
GROWTH_BYTES_MAX = 8 * MIB
WAL_BYTES_MAX = 32 * MIB
EXIT_SECONDS_MAX = 1.0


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


def serve(journal: Path, port: int) -> None:
    flow = Shop(journal).flow
    flow.run("streamable-http", host="127.0.0.1", port=port) if port else flow.run()


def start_server(journal: Path, port: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, __file__, "--serve", str(journal), str(port)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def seconds_to_exit(server: subprocess.Popen[bytes], end: Callable[[], None]) -> float:
    started = time.monotonic()
    end()
    try:
        server.wait(30)
    except subprocess.TimeoutExpired:
        return float("inf")
    return time.monotonic() - started


def stdio_exit(journal: Path, *, by_signal: bool) -> float:
    """After one write, so that the journal is open and the background work is going."""
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "soak", "version": "1"}}
    charge = {"name": "charge", "arguments": {"invoice": time.time_ns(), "cents": 5}}
    messages: list[dict[str, object]] = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": charge},
    ]
    with start_server(journal, 0) as server:
        assert server.stdin is not None and server.stdout is not None
        try:
            for message in messages:
                server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
                server.stdin.flush()
                if "id" in message:
                    answer = json.loads(server.stdout.readline())["result"]
            assert not CallToolResult.model_validate(answer).is_error, answer
            return seconds_to_exit(server, server.terminate if by_signal else server.stdin.close)
        finally:
            server.kill()


async def http_exit(journal: Path, mode: str) -> float:
    """With a client still connected. Under the older protocol it holds a stream open."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    seconds = float("inf")
    with start_server(journal, port) as server:
        try:
            sockets = psutil.Process(server.pid).net_connections
            while server.poll() is None and not any(one.status == psutil.CONN_LISTEN for one in sockets()):
                await asyncio.sleep(0.05)
            with suppress(ExceptionGroup):  # the client's goodbye finds nobody there
                async with Client(f"http://127.0.0.1:{port}/mcp", mode=mode) as client:
                    assert not (await client.call_tool("charge", {"invoice": time.time_ns(), "cents": 5})).is_error
                    seconds = await asyncio.to_thread(seconds_to_exit, server, server.terminate)
        finally:
            server.kill()
    return seconds


def exits(journal: Path) -> dict[str, float]:
    return {
        "stdio, stdin closed": stdio_exit(journal, by_signal=False),
        "stdio, SIGTERM": stdio_exit(journal, by_signal=True),
        "HTTP, SIGTERM": asyncio.run(http_exit(journal, "auto")),
        "HTTP with an open stream, SIGTERM": asyncio.run(http_exit(journal, "legacy")),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options, problems = parser.parse_args(), list[str]()
    if options.serve:
        serve(Path(options.serve[0]), int(options.serve[1]))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder) / "journal.db"
        if options.calls:
            _, problems = asyncio.run(soak(journal, options.calls, lambda sample: print(sample, flush=True)))
        for way, seconds in exits(journal).items():
            print(f"{way}: exited in {seconds:.2f} s")
            problems += [f"{way}: over {EXIT_SECONDS_MAX:g} s"] if seconds > EXIT_SECONDS_MAX else []
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "All within bounds.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
