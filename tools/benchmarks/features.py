"""Everything that the other parts do not time, each beside a floor or beside a tenth of itself."""

import asyncio
import base64
import itertools
import os
import re
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import httpx2
import servers
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from benchmarks import whole_journal
from benchmarks.common import compare, expect, interleaved, seconds_each
from benchmarks.scale import console_of, load, serving
from benchmarks.serving import CALLS, over_stdio, writes
from benchmarks.sizes import tenfold
from benchmarks.terminal import command
from sagaflow_mcp import SagaFlow, wait_for_event
from sagaflow_mcp.engine.outbox import BATCH_EVENTS
from sagaflow_mcp.engine.webhook import Webhook
from sagaflow_mcp.engine.worker import TICK_SECONDS
from sagaflow_mcp.model.records import Event

RUN_STEPS = 5000
EVENTS = 20_000
DURABLE_RUNS = 100
PROPOSALS = 1000


class Shop:
    """A flow that counts its effects."""

    def __init__(self, journal, **options):
        self.journal, self.effects, self._numbers = journal, 0, itertools.count()
        flow = self.flow = SagaFlow("shop", journal=journal, **options)

        async def act(number: int) -> int:
            self.effects += 1
            return number

        charge = flow.step(undo=lambda number: None, name="charge")(act)
        flow.irreversible(name="send")(act)

        @flow.saga(durable=True)
        async def order(steps: int, wait: bool = False) -> None:
            for number in range(steps):
                await charge(number)
            if wait:
                await wait_for_event("go")

        self.order = order

    async def call(self, tool):
        return (await self.flow.call(tool, {"number": next(self._numbers)})).step_id

    async def timed(self, call, effects):
        before = self.effects
        seconds = await seconds_each(call)
        expect(self.effects - before, effects, "effects")
        return seconds

    async def parked_run(self, steps):
        """A durable run that has taken its steps, and given up its task to wait for an event."""
        wanted = self.effects + steps
        handle = await self.order.start(steps, wait=True)
        while self.effects < wanted or self.flow.engine.driving:
            await asyncio.sleep(0.01)
        return handle


async def replays(rounds, scratch):
    async def replayed(client):
        call = partial(client.call_tool, "charge", {"invoice": 1, "cents": 1, "idempotency_key": "once"})
        first = await call()
        seconds = await seconds_each(call, CALLS)
        expect((await call()).structured_content["result"], first.structured_content["result"], "the result")
        return seconds

    async with over_stdio(scratch / "replays.db") as client:
        times = await interleaved(rounds, again=partial(replayed, client), new=partial(writes, client))
    compare("A replayed duplicate over stdio", times["again"], times["new"], "a new write")


async def approvals(rounds, scratch):
    shop = Shop(scratch / "approvals.db")

    async def from_python(step_id):
        return partial(shop.flow.approve, step_id, by="reviewer")

    async def from_console(step_id):
        form = re.findall(r'name="(csrf|digest)" value="(\w+)"', (await browser.get(f"/steps/{step_id}")).text)
        return partial(browser.post, f"/steps/{step_id}/approve", data=dict(form))

    async def from_terminal(step_id):
        return partial(command, "approve", step_id, "--journal", shop.journal, prints="Done")

    async def approval(prepare):
        return await shop.timed(await prepare(await shop.call("send")), 1)

    async with shop.flow, console_of(shop.journal) as browser:
        write = partial(shop.timed, partial(shop.call, "charge"), 1)
        times = await interleaved(rounds, approval=partial(approval, from_python), write=write)
        compare("An approval from Python, carried out", times["approval"], times["write"], "a write")
        # These only change the journal, and the server finds that on its next look.
        for way, prepare in {"the console": from_console, "a terminal": from_terminal}.items():
            times = await interleaved(rounds, approval=partial(approval, prepare))
            compare(f"An approval from {way}, carried out", times["approval"], TICK_SECONDS, "between looks")


async def inboxes(rounds, scratch):
    async def measure(count):
        shop = Shop(scratch / f"inbox-{count}.db")
        async with shop.flow, console_of(shop.journal) as browser:
            *_, last = [await shop.call("send") for _ in range(count)]
            pending = partial(command, "pending", "--journal", shop.journal, prints=last)
            return await interleaved(rounds, inbox=partial(load, browser, "/", last), pending=pending)

    whole, tenth = await measure(PROPOSALS), await measure(PROPOSALS // 10)
    for name in whole:
        compare(f"{name} with {PROPOSALS:,} proposals", whole[name], tenth[name], "a tenth")


async def long_runs(rounds, scratch):
    shop = Shop(scratch / "long.db")
    flow = shop.flow

    async def resume(steps):
        await flow.signal(runs[steps].run_id, "go")
        return await shop.timed(runs[steps].result, 0)

    async def saga_show(steps):
        call = partial(flow.call, "saga_show", {"id": runs[steps].run_id})
        shown = (await call()).value
        expect(len(shown["steps"]) + shown.get("steps_not_listed", 0), steps + 1, "steps shown or counted")
        return await seconds_each(call)

    async def preview(steps):
        call = partial(flow.undo, runs[steps].run_id, preview=True)
        expect(len((await call())["undone"]), steps, "steps in the preview")
        return await shop.timed(call, 0)

    async def show(steps):
        return await command("show", runs[steps].run_id, "--journal", shop.journal, prints=f"charge#{steps}")

    async def page(steps):
        return await load(browser, f"/runs/{runs[steps].run_id}", "charge")

    async with flow, console_of(shop.journal) as browser:
        runs = {steps: await shop.parked_run(steps) for steps in (RUN_STEPS, RUN_STEPS // 10)}
        await tenfold(f"Resuming a run of {RUN_STEPS:,} steps", 1, resume, RUN_STEPS)
        jobs = {"saga_show": saga_show, "show": show, "The console's page": page, "An undo's preview": preview}
        for label, job in jobs.items():
            await tenfold(f"{label} of it", min(rounds, 3), job, RUN_STEPS)


async def outbox(rounds, scratch):
    async def deliver(count):
        journal, delivered = scratch / f"outbox-{count}.db", []
        shop = Shop(journal)
        async with shop.flow:
            for _ in range(count // 100):
                await asyncio.gather(*(shop.call("charge") for _ in range(100)))
        flow = Shop(journal, sink=delivered.extend).flow
        seconds = await seconds_each(flow.deliver)
        expect((len(delivered), await flow.deliver()), (count, 0), "events delivered, and left")
        await flow.engine.close()
        return seconds

    await tenfold(f"Delivering {EVENTS:,} queued events", 1, deliver, EVENTS)


async def webhook(rounds, scratch):
    received = []

    async def receive(request):
        received.append(await request.body())
        return Response(status_code=204)

    async def all_received(send):
        received.clear()
        seconds = await seconds_each(send)
        expect(len(received), BATCH_EVENTS, "events received")
        return seconds

    async def bare_posts():
        for event in events:
            await client.post(url, content=event.data_json)

    events = [Event("shop", f"r{n}", "r", "default", "agent", "saga.completed", 0, "{}") for n in range(BATCH_EVENTS)]
    async with serving(Starlette(routes=[Route("/", receive, methods=["POST"])])) as port:
        url = f"http://127.0.0.1:{port}/"
        signed = partial(Webhook(url, base64.b64encode(os.urandom(32)).decode()), events)
        async with httpx2.AsyncClient(trust_env=False) as client:
            times = await interleaved(
                rounds, ours=partial(all_received, signed), bare=partial(all_received, bare_posts)
            )
    compare(f"{BATCH_EVENTS} events to a webhook", times["ours"], times["bare"], "bare posts")


async def on_temporal(rounds, scratch):
    async def together(shop, count):
        await asyncio.sleep(1)  # Temporal goes on working in this process after a run's result is in
        batch = partial(shop.timed, lambda: asyncio.gather(*(shop.order(3) for _ in range(count))), 3 * count)
        return await seconds_each(batch, max(1, 20 // count)) / count

    with servers.temporal() as server:
        built_in = Shop(scratch / "built-in.db")
        with mock.patch.dict(os.environ, SAGAFLOW_TEMPORAL=server.address):
            temporal = Shop(scratch / "temporal.db")
        async with built_in.flow, temporal.flow:
            await temporal.order(3)  # by then its worker has connected
            for count in (1, DURABLE_RUNS):
                ours, base = (partial(together, shop, count) for shop in (temporal, built_in))
                times = await interleaved(min(rounds, 3), ours=ours, base=base)
                compare(f"A durable saga on Temporal, {count} at once", times["ours"], times["base"], "built in")


def run(options):
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        scratch = Path(folder)
        # In the real home, `doctor` would start the servers of real clients, and `copy` would leave a key.
        with mock.patch.dict(os.environ, HOME=folder, XDG_DATA_HOME=folder, XDG_CONFIG_HOME=folder):
            for measure in (replays, approvals, inboxes, long_runs, outbox, webhook, on_temporal):
                asyncio.run(measure(options.rounds, scratch))
            journals = whole_journal.Journals(options.folder, scratch)
            asyncio.run(whole_journal.on_sqlite(journals))
            asyncio.run(whole_journal.on_postgres(options.rounds, journals))
