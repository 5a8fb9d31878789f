"""Time calls through `wrap` and through a minimal pass-through proxy on the SDK, in interleaved rounds.

Both are real processes over stdio, and the journal is on disk and synced. Exits 1 if a target is missed.
The filesystem rows need `source .ci/install/servers.sh`.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import anyio
from mcp import Client, StdioServerParameters
from mcp.server import MCPServer, Server
from mcp.server.stdio import stdio_server

SERVERS = Path(os.environ.get("SAGAFLOW_TEST_SERVERS") or Path.home() / ".cache/sagaflow-ci/servers")
FILESYSTEM = SERVERS / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
POLICY = 'tools.get.kind = "read"\ntools.put.undo = { tool = "drop", args = { key = "args.key" } }'
READ, WRITE = 1.15, 1.6
Case = tuple[str, str, Callable[[int], dict[str, Any]], float | None]


def connect(command: list[str]) -> Client:
    return Client(StdioServerParameters(command=command[0], args=command[1:]), cache=None, validate_tool_results=False)


def serve_store() -> None:
    """An upstream that does next to nothing, so that the proxy's share of the time is at its largest."""
    server, store = MCPServer("store", log_level="ERROR"), dict[str, str]()

    @server.tool()
    async def get(key: str) -> str:
        return store.get(key, "")

    @server.tool()
    async def put(key: str, value: str) -> str:
        store[key] = value
        return key

    @server.tool()
    async def drop(key: str) -> str:
        return store.pop(key)

    server.run()


async def pass_through(command: list[str]) -> None:
    async with connect(command) as upstream:

        async def call_tool(_: Any, params: Any) -> Any:
            return await upstream.session.call_tool(params.name, params.arguments)

        server = Server("pass-through", on_list_tools=lambda *_: upstream.list_tools(), on_call_tool=call_tool)
        async with stdio_server() as streams:
            await server.run(*streams, server.create_initialization_options())


async def compare(upstream: list[str], wrap: list[str], cases: list[Case], rounds: int, calls: int) -> bool:
    numbers, met = itertools.count(), True
    async with AsyncExitStack() as stack:
        plain = await stack.enter_async_context(connect([sys.executable, __file__, "pass-through", *upstream]))
        guarded = await stack.enter_async_context(connect([*wrap, "--", *upstream]))

        async def median(client: Client, case: Case) -> float:
            times = []
            for _ in range(calls if case[3] else 1):
                arguments, began = case[2](next(numbers)), time.perf_counter()
                result = await client.session.call_tool(case[1], arguments)
                times.append(time.perf_counter() - began)
                assert not result.is_error, result
                if client is guarded and case[3] == WRITE:
                    receipt = (result.meta or {})["sagaflow/receipt"]
                    assert receipt["undoable"] and not receipt["replayed"], receipt
            return statistics.median(times) * 1000

        for case in cases:
            timed: dict[int, list[float]] = {0: [], 1: []}
            for number in range(rounds + 1):
                for side in (number % 2, 1 - number % 2):
                    timed[side].append(await median((plain, guarded)[side], case))
            base, ours = timed[0][1:], timed[1][1:]  # the first round warms up
            ratios = [mine / theirs for mine, theirs in zip(ours, base, strict=True)]
            ratio, target = statistics.median(ratios), case[3]
            met &= target is None or ratio <= target
            print(
                f"{case[0]:24} pass-through {statistics.median(base):7.2f} ms   wrap {statistics.median(ours):7.2f} ms"
                f"   {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" + (f"   target {target}x" if target else "")
            )
    return met


async def measure(folder: Path, rounds: int, calls: int) -> bool:
    (policy := folder / "policy.toml").write_text(POLICY)
    (served := folder / "served").mkdir()
    (served / "small.txt").write_text("x" * 1000)
    (served / "large.txt").write_text("x" * 5 * 2**20)
    wrap = [sys.executable, "-m", "sagaflow_mcp", "wrap", "--journal", str(folder / "journal.db")]
    store: list[Case] = [
        ("store: read", "get", lambda _: {"key": "a"}, READ),
        ("store: write", "put", lambda number: {"key": str(number), "value": "v"}, WRITE),
    ]
    files: list[Case] = [
        ("filesystem: read 1 kB", "read_text_file", lambda _: {"path": "small.txt"}, READ),
        ("filesystem: overwrite", "write_file", lambda n: {"path": "small.txt", "content": f"{n:1000}"}, WRITE),
        ("filesystem: read 5 MB", "read_text_file", lambda _: {"path": "large.txt"}, None),
    ]
    met = await compare([sys.executable, __file__, "store"], [*wrap, "--config", str(policy)], store, rounds, calls)
    return await compare(["node", str(FILESYSTEM), str(served)], wrap, files, rounds, calls) and met


def main() -> None:
    if sys.argv[1:2] == ["store"]:
        return serve_store()
    if sys.argv[1:2] == ["pass-through"]:
        return anyio.run(pass_through, sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--calls", type=int, default=100, help="in each round")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not anyio.run(measure, Path(folder), options.rounds, options.calls))


if __name__ == "__main__":
    main()
