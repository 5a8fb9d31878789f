"""Pruning goes a batch at a time, and whatever happens between two batches counts."""

from functools import partial

import pytest

from sagaflow_mcp import SagaFlow, SagaFlowError
from sagaflow_mcp.engine import undo_requests
from sagaflow_mcp.journal import pruning
from sagaflow_mcp.journal.pruning import Pruned


@pytest.fixture
def made():
    return []


@pytest.fixture
async def flow(journal, clock, made, monkeypatch):
    monkeypatch.setattr(pruning, "_BATCH_ROWS", 1)
    flow = SagaFlow("desk", journal=journal, clock=clock)

    async def put(item: str) -> str:
        made.append(item)
        clock.advance(1)  # so that runs are pruned in the order of the calls
        return item

    step = flow.step(undo=lambda item: made.remove(item))(put)
    flow.step(undo=lambda item: made.remove(item), key="item", name="put_once")(put)

    @flow.read
    async def look() -> int:
        return len(made)

    @flow.saga
    async def three(item: str) -> None:
        for number in range(3):
            await step(f"{item}{number}")
        await look()

    async with flow:
        yield flow


async def listed(flow, query=None):
    return [step["step_id"] for step in (await flow.history(query, reads=True))["steps"]]


async def put(flow, item, tool="put", **more):
    return (await flow.call(tool, {"item": item, **more})).step_id


async def prune(flow, clock, monkeypatch, after_first_batch):
    write, happenings = pruning._write, [after_first_batch]

    async def write_then_act(journal, function):
        result = await write(journal, function)
        if happenings:
            await happenings.pop()()
        return result

    monkeypatch.setattr(pruning, "_write", write_then_act)
    clock.advance(days=100)
    return await pruning.prune(flow.engine.journal, clock.now() - 86400)


async def test_the_preview_counts_what_goes_and_old_reads_go_too(flow, clock):
    await flow.call("three", {"item": "a"})
    await flow.call("look")
    await flow.undo(await put(flow, "b"))
    await flow.history()
    clock.advance(days=100)
    await flow.call("look")
    await put(flow, "c")
    everything, before = await listed(flow), clock.now() - 86400
    assert await pruning.prunable(flow.engine.journal, before) == Pruned(runs=3, steps=7)
    assert await listed(flow) == everything
    assert await pruning.prune(flow.engine.journal, before) == Pruned(runs=3, steps=7)
    assert await listed(flow) == everything[:2]


async def test_an_interrupted_prune_leaves_whole_runs(flow, clock, monkeypatch, made):
    await flow.call("three", {"item": "a"})
    second = (await flow.call("three", {"item": "b"})).receipt["run_id"]

    async def interrupt():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        await prune(flow, clock, monkeypatch, interrupt)
    assert (len(await listed(flow, "a1")), len(await listed(flow, "b1"))) == (0, 1)
    assert len((await flow.undo(second))["undone"]) == 3
    await flow.call("three", {"item": "a"})  # its key is still there, and leads nowhere
    assert made == ["a0", "a1", "a2"] * 2


async def test_a_step_undone_meanwhile_is_kept(flow, clock, monkeypatch):
    _, second, _ = [await put(flow, item) for item in "abc"]
    assert await prune(flow, clock, monkeypatch, partial(flow.undo, second)) == Pruned(2, 2)
    assert await listed(flow) == [second]


async def test_a_step_whose_undo_is_queued_meanwhile_is_kept(flow, clock, monkeypatch):
    _, second, _ = [await put(flow, item) for item in "abc"]
    await flow.worker.stop()
    queue = partial(undo_requests.queue, flow.engine, undo_requests.Request(ids=[second], by="reviewer"))
    assert await prune(flow, clock, monkeypatch, queue) == Pruned(2, 2)
    assert await listed(flow) == [second]


async def test_a_call_made_again_meanwhile_keeps_its_key(flow, clock, monkeypatch, made):
    for item in "ab":
        await put(flow, item)
    assert await prune(flow, clock, monkeypatch, partial(put, flow, "a")) == Pruned(2, 2)
    assert (await flow.call("put", {"item": "a"})).replayed
    assert made == ["a", "b", "a"]


@pytest.mark.parametrize("approved", [False, True])
async def test_a_lasting_key_can_still_fall_back_on_the_step_before_a_repeat(flow, clock, made, approved):
    first = await put(flow, "a", "put_once")
    clock.advance(days=100)
    again = await put(flow, "a", "put_once", saga_repeat_of=first)
    if approved:
        await flow.approve(again, by="reviewer")
    assert await pruning.prune(flow.engine.journal, clock.now() - 86400) == Pruned(0, 0)
    await (flow.undo(again, by="reviewer") if approved else flow.reject(again, by="reviewer"))
    with pytest.raises(SagaFlowError, match="rejected"):
        await put(flow, "a", "put_once")
    clock.advance(days=1)
    assert (await put(flow, "a", "put_once"), made) == (first, ["a"])


async def test_a_step_that_takes_a_lasting_key_meanwhile_is_kept(flow, clock, monkeypatch, made):
    _, second = [await put(flow, item) for item in "ab"]
    write, retry = pruning._write, partial(put, flow, "b", idempotency_key="once")

    async def write_then_retry(journal, function):
        result = await write(journal, function)
        await retry()
        return result

    monkeypatch.setattr(pruning, "_write", write_then_retry)
    clock.advance(1)
    assert await pruning.prune(flow.engine.journal, clock.now()) == Pruned(1, 1)
    assert (await retry(), made) == (second, ["a", "b"])
