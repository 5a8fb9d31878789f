"""A journal of a million steps, beside an empty one and one of ten thousand."""

import asyncio
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx2
import psutil

from benchmarks import large_journal
from benchmarks.common import command_seconds, compare, expect, interleaved, seconds_each
from benchmarks.serving import over_stdio, writes
from sagaflow_mcp import SagaFlow
from sagaflow_mcp.console import hosting
from sagaflow_mcp.console.local import LocalConsole
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.journal.location import driver_for
from sagaflow_mcp.model.search import Search

SEARCHES = {
    "a rare word": ({"query": f"what happened to invoice {large_journal.RARE_INVOICE}?"}, 10),
    "common words": ({"query": "monthly plan"}, 20),
    "a rare tool": ({"tool": "write_off"}, 10),
    "a common tool": ({"tool": "charge"}, 20),
    "a rare status": ({"status": "failed"}, 10),
    "a common status": ({"status": "completed"}, 20),
    "a common word and a rare status": ({"query": "monthly", "status": "failed"}, 10),
    "time": ({"since": "60d", "until": "50d"}, 20),
    "a common word and time": ({"query": "monthly", "since": "60d", "until": "50d"}, 20),
}


async def start(journal, memory):
    started = time.perf_counter()
    async with over_stdio(journal) as client:
        await client.list_tools()
        seconds = time.perf_counter() - started
        memory.append(max(child.memory_info().rss for child in psutil.Process().children()))
    return seconds


async def search(flow, filters, wanted):
    expect(len((await flow.history(**filters))["steps"]), wanted, f"steps found by {filters}")
    return await seconds_each(lambda: flow.history(**filters), 10)


async def console_pages(rounds, journal):
    engine = Engine(driver_for(journal), Config())
    await engine.open()
    console, (step, *_) = LocalConsole(engine), await engine.journal.search(Search())
    server = hosting.web_server(console.app)
    with hosting.listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx2.AsyncClient(trust_env=False, follow_redirects=True) as browser:
            home = str((await browser.get(console.link(listener.getsockname()[1]))).url).split("?")[0].rstrip("/")

            async def load(page, wanted):
                expect(wanted in (await browser.get(home + page)).raise_for_status().text, True, f"{wanted} on {page}")

            pages = {
                "/": "Inbox",
                "/timeline": step.id,
                "/timeline?query=monthly": step.id,
                f"/steps/{step.id}": "plan",
            }
            for page, wanted in pages.items():
                took = await interleaved(rounds, page=partial(seconds_each, partial(load, page, wanted)))
                print(f"Console page {page:31} {took['page'] * 1000:9.2f} ms")
        server.should_exit = True
        await serving
    await engine.close()


async def measure(rounds, scratch, small, large):
    ours, bare = [], []
    times = await interleaved(rounds, ours=partial(start, large, ours), bare=partial(start, "bare", bare))
    compare("Start to first tool list", times["ours"], times["bare"], "bare")
    print(f"Memory then: {max(ours) / 1e6:.0f} MB, bare {max(bare) / 1e6:.0f} MB, {max(ours) / max(bare):.2f}x")
    for label, words in (("log", ["log", "--journal", str(large)]), ("--help", ["--help"])):
        took = await interleaved(rounds, ours=partial(command_seconds, sys.executable, "-m", "sagaflow_mcp", *words))
        compare(f"sagaflow-mcp {label}", took["ours"], times["bare"], "bare start")

    for words in (["log", "invoice", "4021"], ["log", "--server", "desk", "--status", "failed"], ["pending"]):
        command = [sys.executable, "-m", "sagaflow_mcp", *words, "--journal", str(large)]
        took = await interleaved(rounds, ours=partial(command_seconds, *command))
        compare(f"sagaflow-mcp {' '.join(words)}"[:44], took["ours"], times["bare"], "bare start")

    async with SagaFlow("desk", journal=large) as big, SagaFlow("desk", journal=small) as little:
        for label, query in SEARCHES.items():
            times = await interleaved(rounds, big=partial(search, big, *query), little=partial(search, little, *query))
            compare(f"History by {label}", times["big"], times["little"], "10,000 steps")
        with big.scope(tenant="quiet"):
            times = await interleaved(rounds, big=partial(search, big, {}, 0), little=partial(search, little, {}, 0))
        compare("History of a quiet tenant", times["big"], times["little"], "10,000 steps")

    await console_pages(rounds, large)
    async with over_stdio(large) as full, over_stdio(scratch / "empty.db") as empty:
        times = await interleaved(4 * rounds, full=partial(writes, full), empty=partial(writes, empty))
        compare("A write over stdio", times["full"], times["empty"], "empty")


def run(options):
    small, _ = large_journal.of_size(options.folder, 10_000)
    large, size = large_journal.of_size(options.folder, 1_000_000)
    print(f"On disk: {size / 1_000_000:.0f} bytes a step, with its run, key, event and search index")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        asyncio.run(measure(options.rounds, Path(scratch), small, large))
