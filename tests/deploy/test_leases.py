"""A replica that is cut off may be alive, so nothing that it could still send is sent again."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from sagaflow_mcp import Refused, Retry, SagaError, SagaFlow, SagaFlowError, current_step
from sagaflow_mcp.journal import queries
from tests.conftest import started
from tests.sagas.kit import Shop, until
from tools import servers


@pytest.fixture
async def replicas(url, relay):
    """Two replicas with the same tools. The first reaches the database through the relay."""
    async with AsyncExitStack() as stack:

        async def start(add_tools):
            flows = []
            for journal in (f"{relay.to(url)}&lease=1", url):
                flows.append(flow := SagaFlow("shop", journal=journal))
                add_tools(flow)
                await flow.__aenter__()
                stack.push_async_exit(flow)
            return flows

        yield start


async def only_step(flow, status):
    return (await until(lambda: flow.engine.journal.read(queries.steps_with_status(status, None, 1))))[0]


async def cut_off(relay, healthy):
    relay.cut()

    async def is_alone():
        return len(await healthy.engine.journal.read(queries.owners())) == 1

    await until(is_alone)


async def never_arrived():
    raise Refused("the provider has not seen it")


@pytest.mark.parametrize(
    "options", [{}, {"check": never_arrived}, {"idempotent": True}, {"idempotent": True, "state": lambda: "unmoved"}]
)
async def test_its_step_is_not_run_again_and_its_late_outcome_settles_it(replicas, relay, options):
    shop = Shop()
    gate = shop.hold("a")
    first, second = await replicas(lambda flow: shop.tool(flow, **options))
    call = asyncio.create_task(first.call("put", {"item": "a"}))
    await shop.reached["a"].wait()
    del shop.gates["a"]  # so a second run would go straight through
    await cut_off(relay, second)
    with pytest.raises(SagaFlowError, match="outcome_unknown"):
        await second.call("put", {"item": "a"})
    assert shop.log == []
    gate.set()
    relay.mend()
    assert (await call).receipt["status"] == "completed"
    if "state" not in options:
        assert (await second.call("put", {"item": "a"})).receipt["replayed"]
    assert shop.log == ["+a"]


async def test_a_retry_safe_step_is_run_again_under_its_key(replicas, relay):
    keys, gate = [], asyncio.Event()

    async def charge() -> str:
        keys.append(current_step().idempotency_key)
        if len(keys) == 1:
            await gate.wait()
        return "receipt"

    first, second = await replicas(lambda flow: flow.step(undo=lambda _: None, retry_safe=True)(charge))
    call = asyncio.create_task(first.call("charge"))
    await until(lambda: keys)
    await cut_off(relay, second)
    assert (await second.call("charge")).value == "receipt"
    gate.set()
    relay.mend()
    await call
    assert len(keys) == 2 and len(set(keys)) == 1


async def test_its_saga_starts_nothing_more_and_it_goes_on_as_a_new_owner(replicas, relay):
    shop, gate, sagas = Shop(), asyncio.Event(), []

    def add_tools(flow):
        put = shop.tool(flow)

        @flow.saga
        async def order() -> None:
            await put("a")
            await gate.wait()
            await put("b")

        sagas.append(order)

    first, second = await replicas(add_tools)
    old_owner, running = first.engine.owner, asyncio.create_task(sagas[0]())
    await only_step(second, "started")
    await until(lambda: has_completed_step(second))
    await cut_off(relay, second)
    await until(lambda: shop.log == ["+a", "-a"])
    relay.mend()
    gate.set()
    with pytest.raises(SagaError):
        await running
    await until(lambda: first.engine.owner != old_owner)
    await first.call("put", {"item": "c"})
    assert shop.log == ["+a", "-a", "+c"]


async def has_completed_step(flow):
    return (await flow.history(status="completed"))["steps"]


async def test_a_turn_lost_with_the_lease_does_not_pass_to_the_new_owner(replicas, relay):
    """The state was read before another replica wrote, so an undo from it would lose that write."""
    address, reading, gate = ["old"], asyncio.Event(), asyncio.Event()

    async def read() -> str:
        seen = address[0]
        if not reading.is_set():
            reading.set()
            await gate.wait()
        return seen

    async def move(to: str) -> None:
        address[0] = to

    first, second = await replicas(lambda flow: flow.step(undo=lambda _: None, state=read)(move))
    old_owner, call = first.engine.owner, asyncio.create_task(first.call("move", {"to": "stale"}))
    await reading.wait()
    await cut_off(relay, second)
    await second.call("move", {"to": "newer"})
    relay.mend()
    await until(lambda: first.engine.owner != old_owner)
    gate.set()
    with pytest.raises(SagaFlowError, match=r"not_recorded.*lease"):
        await call
    assert address == ["newer"]


async def test_it_does_not_retry_a_step_that_was_taken_from_it(replicas, relay):
    tries, gate = [], asyncio.Event()

    async def charge() -> None:
        tries.append(1)
        await gate.wait()
        raise Refused("busy")

    first, second = await replicas(lambda flow: flow.step(undo=lambda _: None, retry=Retry(delay=0))(charge))
    call = asyncio.create_task(first.call("charge"))
    await until(lambda: tries)
    await cut_off(relay, second)
    relay.mend()
    gate.set()
    with pytest.raises(SagaFlowError, match="refused"):
        await call
    assert len(tries) == 1


async def test_its_undo_is_not_repeated_though_state_shows_that_it_has_not_happened(replicas, relay):
    balance, refunds, gate = [0], [], asyncio.Event()

    async def charge() -> None:
        balance[0] += 5

    async def refund(_) -> None:
        refunds.append(1)
        if len(refunds) == 1:
            await gate.wait()
        balance[0] -= 5

    first, second = await replicas(lambda flow: flow.step(undo=refund, state=lambda: balance[0])(charge))
    step_id = (await first.call("charge")).receipt["step_id"]
    await second.worker.stop()  # so that the undo starts on the first
    undoing = asyncio.create_task(first.undo(step_id))
    await until(lambda: refunds)
    second.worker.start()
    await cut_off(relay, second)
    for _ in range(2):
        assert "may or may not" in (await second.undo(step_id))["standing"][0]["reason"]
    relay.mend()
    gate.set()
    await asyncio.gather(undoing, return_exceptions=True)
    assert (await only_step(second, "undone")).id == step_id
    assert (balance, len(refunds)) == ([0], 1)


async def test_a_tool_that_blocks_the_loop_keeps_its_lease(replicas, url, postgres):
    renewals = set()

    async def block() -> None:
        deadline = time.monotonic() + 60
        while len(renewals) < 8 and time.monotonic() < deadline:
            renewals.update(postgres.sql("SELECT renewed_at FROM saga_lease WHERE length = '1 s'", url))
            time.sleep(0.1)

    first, _ = await replicas(lambda flow: flow.step(undo=lambda _: None)(block))
    await first.call("block")
    assert len(renewals) >= 8


async def test_a_restart_keeps_leases_and_a_crash_ends_them():
    shop = Shop()
    with started(servers.Postgres) as own:
        flow = SagaFlow("shop", journal=own.new_journal())
        shop.tool(flow)
        async with flow:
            for item, crash in (("a", False), ("b", True)):
                owner, gate = flow.engine.owner, shop.hold(item)
                call = asyncio.create_task(flow.call("put", {"item": item}))
                await shop.reached[item].wait()
                await asyncio.to_thread(own.stop, crash=crash)
                gate.set()
                await asyncio.to_thread(own.start)
                assert (await call).receipt["status"] == "completed"
                if crash:
                    await until(lambda owner=owner: flow.engine.owner != owner)
                await flow.call("put", {"item": f"after {item}"})
                assert (flow.engine.owner != owner) == crash
    assert shop.log == ["+a", "+after a", "+b", "+after b"]


async def test_a_saga_does_not_complete_on_outcomes_that_a_crash_lost():
    shop = Shop()
    with started(lambda: servers.Postgres(wal_writer_delay="10s")) as own:
        flow = SagaFlow("shop", journal=own.new_journal())
        put = shop.tool(flow)

        @flow.saga
        async def order() -> None:
            await put("a")
            own.stop(crash=True)
            own.start()

        async with flow:
            with pytest.raises(SagaFlowError):
                await order()

            async def has_ended():
                return not (await flow.engine.run(run_id)).is_open

            run_id = (await flow.history(tool="put"))["steps"][0]["run_id"]
            await until(has_ended)
            ending = ((await flow.engine.run(run_id)).status, shop.log)
    assert ending in [("failed", ["+a"]), ("compensated", ["+a", "-a"])]  # by whether the outcome had reached the disk
