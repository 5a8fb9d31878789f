"""A journal of a million steps, beside an empty one and one of ten thousand."""

import asyncio
import re
import sys
import tempfile
import time
from contextlib import asynccontextmanager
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

SEARCHES = {
    "a rare word": ({"query": f"what happened to invoice {large_journal.RARE_INVOICE}?"}, 10),
    "common words": ({"query": "monthly plan"}, 20),
    "a rare tool": ({"tool": "write_off"}, 10),
    "a common tool": ({"tool": "charge"}, 20),
    "a rare status": ({"status": "failed"}, 10),
    "a common status": ({"status": "completed"}, 20),
    "a common word and a rare status": ({"query": "monthly", "status": "failed"}, 10),
    "a quiet server": ({"server": "annex"}, 0),
    "a quiet actor": ({"actor": "reviewer"}, 0),
    "a busy server and actor": ({"server": "desk", "actor": "agent"}, 20),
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


async def compare_searches(rounds, big, little, prefix=""):
    async def both(label, *query):
        times = await interleaved(rounds, big=partial(search, big, *query), little=partial(search, little, *query))
        compare(f"{prefix}History by {label}", times["big"], times["little"], "10,000 steps")

    for label, query in SEARCHES.items():
        await both(label, *query)
    with big.scope(tenant="quiet"), little.scope(tenant="quiet"):
        await both("a quiet tenant", {}, 0)


@asynccontextmanager
async def serving(app):
    """The port on which a web app is served."""
    server = hosting.web_server(app)
    with hosting.listen("127.0.0.1", 0) as listener:
        task = asyncio.create_task(server.serve([listener]))
        yield listener.getsockname()[1]
        server.should_exit = True
        await task


@asynccontextmanager
async def console_of(journal):
    """A browser that has signed in to the console of a process with no tools."""
    engine = Engine(driver_for(journal), Config())
    await engine.open()
    console = LocalConsole(engine)
    async with serving(console.app) as port:
        link = console.link(port)
        async with httpx2.AsyncClient(
            base_url=link.partition("?")[0], trust_env=False, follow_redirects=True
        ) as browser:
            await browser.get(link)
            yield browser
    await engine.close()


async def load(browser, page, wanted):
    async def get():
        expect(wanted in (await browser.get(page)).raise_for_status().text, True, f"{wanted} on {page}")

    return await seconds_each(get)


async def console_pages(rounds, journal):
    async with console_of(journal) as browser:
        step_id = re.findall(r"/steps/([\w-]+)", (await browser.get("/timeline")).text)[0]
        pages = {"/": "Inbox", "/timeline": step_id, "/timeline?query=monthly": step_id, f"/steps/{step_id}": "plan"}
        for page, wanted in pages.items():
            took = await interleaved(rounds, page=partial(load, browser, page, wanted))
            print(f"Console page {page:31} {took['page'] * 1000:9.2f} ms")


async def measure(rounds, scratch, small, large):
    ours, bare = [], []
    times = await interleaved(rounds, ours=partial(start, large, ours), bare=partial(start, "bare", bare))
    compare("Start to first tool list", times["ours"], times["bare"], "bare")
    print(f"Memory then: {max(ours) / 1e6:.0f} MB, bare {max(bare) / 1e6:.0f} MB, {max(ours) / max(bare):.2f}x")
    commands = ("--help", "log", "log invoice 4021", "log --server desk --status failed", "pending")
    timers = {
        line: partial(command_seconds, sys.executable, "-m", "sagaflow_mcp", *line.split(), "--journal", str(large))
        for line in commands[1:]
    }
    timers["--help"] = partial(command_seconds, sys.executable, "-m", "sagaflow_mcp", "--help")
    took = await interleaved(rounds, bare=partial(start, "bare", []), **timers)
    for line in commands:
        compare(f"sagaflow-mcp {line}"[:44], took[line], took["bare"], "bare start")

    async with SagaFlow("desk", journal=large) as big, SagaFlow("desk", journal=small) as little:
        await compare_searches(rounds, big, little)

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
