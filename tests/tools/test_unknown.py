"""Unknown outcomes and how each settles; timeouts; cancellation."""

import asyncio
import threading

import pytest
from mcp.server.mcpserver.exceptions import ToolError

from sagaflow_mcp import Limits, Refused, Retry, SagaFlow, SagaFlowError
from tests.tools.kit import standing, until


def while_handling(behind):
    error = ToolError("it failed")
    error.__context__ = behind
    return error


@pytest.mark.parametrize(
    ("error", "outcome", "status"),
    [
        (Refused("no"), "refused", "failed"),
        (KeyError("no"), "refused", "failed"),
        (ToolError("no"), "refused", "failed"),
        (while_handling(KeyError()), "refused", "failed"),
        (while_handling(TimeoutError()), "outcome_unknown", "unknown"),
        (ValueError("no"), "outcome_unknown", "unknown"),
    ],
)
async def test_only_a_refusal_means_that_nothing_changed(open_desk, provider, error, outcome, status):
    desk = await open_desk(charge={"refusals": LookupError})
    provider.before["charge"].append(error)
    reply = await desk.charge()
    assert (reply.outcome, await desk.status(reply.id)) == (outcome, status)
    assert ("refusals=" in reply.text) == (status == "unknown")


@pytest.mark.parametrize("error", [SystemExit(1), asyncio.CancelledError(), ExceptionGroup("two", [OSError()])])
async def test_odd_exceptions_are_unknown_and_the_server_stays_up(desk, error):
    @desk.flow.step(undo=lambda: None)
    async def odd() -> None:
        raise error

    assert (await desk.call("odd")).outcome == "outcome_unknown"
    assert (await desk.charge()).outcome == "completed"


async def test_check_finds_that_it_happened(open_desk, provider):
    desk = await open_desk(charge={"check": provider.find_charge})
    provider.lose_reply("charge")
    reply = await desk.charge(7)
    assert (reply.outcome, reply.data["invoice"]) == ("completed", 7)
    await desk.undo(reply.id)
    assert provider.ledger == [("charge", 7, 100), ("refund", 7, 100)]


async def test_check_finds_that_it_did_not(open_desk, provider):
    desk = await open_desk(charge={"check": provider.find_charge})
    provider.lose_request("charge")
    assert [(await desk.charge()).outcome for _ in range(2)] == ["refused", "completed"]
    assert provider.count("charge") == 1


@pytest.mark.parametrize(("lose", "outcome"), [("lose_reply", "replayed"), ("lose_request", "completed")])
async def test_a_check_that_cannot_tell_yet_is_asked_again(open_desk, provider, lose, outcome):
    reachable = False

    def check(invoice, cents):
        if not reachable:
            raise ConnectionError
        return provider.find_charge(invoice, cents)

    desk = await open_desk(charge={"check": check})
    getattr(provider, lose)("charge")
    assert [(await desk.charge()).outcome for _ in range(2)] == ["outcome_unknown"] * 2
    reachable = True
    assert ((await desk.charge()).outcome, provider.count("charge")) == (outcome, 1)


async def test_retry_safe_runs_again_under_the_same_key(open_desk, provider):
    desk = await open_desk(charge={"retry_safe": True})
    provider.lose_reply("charge")
    assert (await desk.charge()).outcome == "completed"
    assert (provider.count("charge"), len(provider.keys), len(set(provider.keys))) == (1, 2, 1)


async def test_retry_safe_ends_when_the_provider_may_have_forgotten_the_key(open_desk, provider, clock):
    desk = await open_desk(charge={"retry_safe": True, "retry": 1})
    provider.lose_reply("charge")
    await desk.charge()
    clock.advance(hours=23.1)
    assert ((await desk.charge()).outcome, len(provider.keys)) == ("outcome_unknown", 1)


async def test_a_later_refusal_never_clears_unknown(open_desk, provider):
    desk = await open_desk(charge={"retry_safe": True})
    provider.lose_reply("charge")
    provider.before["charge"].append(None)
    provider.refuse("charge", times=50)
    first, again = await desk.charge(), await desk.charge()
    assert (first.outcome, again.outcome, again.id) == ("outcome_unknown", "outcome_unknown", first.id)


@pytest.mark.parametrize("lose", ["lose_reply", "lose_request"])
async def test_idempotent_runs_again_and_can_be_undone(desk, provider, lose):
    getattr(provider, lose)("set")
    first, again = await desk.set("A"), await desk.set("A")
    assert (first.outcome, again.is_error, provider.addresses[1]) == ("outcome_unknown", False, "A")
    assert (await desk.undo(again.id))["undone"] == [again.id]
    assert provider.addresses[1] == "old"


async def test_idempotent_does_not_run_over_someone_elses_edit(desk, provider):
    provider.lose_reply("set")
    first = await desk.set("A")
    provider.addresses[1] = "edited"
    assert (await desk.set("A")).outcome == "outcome_unknown"
    assert first.id in standing(await desk.undo(first.id))
    assert provider.addresses[1] == "edited"


async def test_retry_backs_off_on_refusals_but_never_repeats_a_doubt(open_desk, provider, clock):
    desk = await open_desk(charge={"retry": Retry(attempts=5, delay=1, jitter=0)})
    provider.refuse("charge", times=2)
    provider.lose_reply("charge")
    reply = await desk.charge()
    assert (reply.outcome, clock.slept[:2], provider.count("charge")) == ("outcome_unknown", [1, 2], 1)
    assert [one["outcome"] for one in (await desk.show(reply.id))["attempts"]] == ["failed", "failed", "unknown"]


async def test_a_person_says_that_it_did_not_happen(desk, provider):
    provider.lose_request("charge")
    await desk.flow.resolve((await desk.charge()).id, applied=False, by="reviewer")
    assert ((await desk.charge()).outcome, provider.count("charge")) == ("completed", 1)


@pytest.mark.parametrize("given", [{}, {"result": {"number": 1, "invoice": 1, "cents": 100}}])
async def test_a_person_says_that_it_happened(desk, provider, given):
    provider.lose_reply("charge")
    first = await desk.charge()
    await desk.flow.resolve(first.id, applied=True, by="reviewer", **given)
    again = await desk.charge()
    assert (again.outcome, again.receipt["undoable"]) == ("replayed", bool(given))
    await desk.undo(first.id)
    assert (provider.count("charge"), provider.count("refund")) == (1, int(bool(given)))


async def test_only_a_doubt_can_be_resolved(desk):
    done = await desk.charge()
    with pytest.raises(SagaFlowError, match="nothing to resolve"):
        await desk.flow.resolve(done.id, applied=False, by="reviewer")


@pytest.mark.parametrize("result", [object(), "not a number"])
async def test_a_bad_result_is_still_an_effect(desk, result):
    made = []

    @desk.flow.step(undo=lambda: None)
    def count() -> int:
        made.append(1)
        return result

    first, again = await desk.call("count"), await desk.call("count")
    assert (first.outcome, again.outcome, made) == ("completed", "replayed", [1])
    assert "Do not repeat it" in first.text


async def test_an_async_tool_past_its_timeout_is_unknown(open_desk, provider):
    desk = await open_desk(charge={"timeout": 0.05})
    provider.hold("charge", after_effect=True)
    first, again = await desk.charge(), await desk.charge()
    assert (first.outcome, again.outcome, await desk.status(first.id)) == ("outcome_unknown",) * 2 + ("unknown",)
    assert provider.count("charge") == 1


async def test_a_def_tool_past_its_timeout_is_in_flight_while_its_thread_lives(open_desk):
    desk, release, made = await open_desk(limits=Limits(wait=1)), threading.Event(), []

    @desk.flow.step(undo=lambda: None, timeout=0.2, retry_safe=True)
    def slow() -> int:
        release.wait(60)
        made.append(1)
        return 5

    try:
        first = await desk.call("slow")
        assert (first.outcome, await desk.status(first.id)) == ("outcome_unknown", "started")
        assert (await desk.call("slow")).outcome == "in_progress"
    finally:
        release.set()
    await desk.reaches(first.id, "completed")
    assert ((await desk.call("slow")).data["result"], made) == (5, [1])


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_cancelling_a_call_never_separates_the_effect_from_its_record(open_desk, provider, clock, mode):
    desk = await open_desk(client={"mode": mode})
    gate = provider.hold("charge", after_effect=True)
    call = asyncio.create_task(desk.charge())
    await gate.reached.wait()
    call.cancel()
    await asyncio.wait([call])
    await desk.found()
    gate.opened.set()
    await until(lambda: desk.found(status="completed"))
    assert ((await desk.charge()).outcome, provider.count("charge")) == ("replayed", 1)


async def test_a_caller_that_left_was_never_told_so_no_window_has_started(desk, provider, clock):
    gate = provider.hold("charge", after_effect=True)
    call = asyncio.create_task(desk.flow.call("charge", {"invoice": 1, "cents": 100}))
    await gate.reached.wait()
    call.cancel()
    await asyncio.wait([call])
    gate.opened.set()
    await until(lambda: desk.found(status="completed"))
    clock.advance(days=2)
    assert ((await desk.charge()).outcome, provider.count("charge")) == ("replayed", 1)


async def test_cancelling_an_undo_does_not_stop_it(desk, provider):
    first, second = await desk.charge(1), await desk.charge(2)
    gate = provider.hold("refund")
    undoing = asyncio.create_task(desk.undo(first.id, second.id))
    await gate.reached.wait()
    undoing.cancel()
    await asyncio.wait([undoing])
    gate.opened.set()
    await desk.reaches(first.id, "undone")
    assert provider.count("refund") == 2


async def test_a_closed_run_shows_what_stands_now(desk, provider):
    run_id = await desk.begin()
    provider.lose_reply("charge")
    lost = await desk.charge(saga_run_id=run_id)
    await desk.flow.resolve(lost.id, applied=True, by="reviewer", result={"number": 1, "invoice": 1, "cents": 100})
    [standing] = (await desk.show(run_id))["standing"]
    assert "Undo it, or keep it" in standing["reason"]
    await desk.undo(lost.id)
    assert (await desk.show(run_id))["standing"] == []


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_forgotten_await_or_a_vague_check_is_never_taken_for_success(journal):
    flow, charged = SagaFlow("desk", journal=journal), []

    async def send():
        charged.append("charge")
        return "receipt"

    async def look_up():
        raise Refused("no such charge")

    async def unawaited_check():
        return look_up()

    async def returned() -> str:
        return send()

    async def dropped() -> str:
        send()
        return "receipt"

    def lost() -> str:
        raise ConnectionError

    flow.step(undo=charged.clear)(returned)
    flow.step(undo=charged.clear)(dropped)
    for name, check in {"unawaited": unawaited_check, "none": lambda: None, "false": lambda: False}.items():
        flow.step(undo=charged.clear, check=check, name=name)(lost)
    async with flow:
        assert (await flow.call("returned")).value == "receipt"
        for name in ("dropped", "none", "false", "unawaited"):
            with pytest.raises(SagaFlowError) as raised:
                await flow.call(name)
            assert raised.value.code == ("refused" if name == "unawaited" else "outcome_unknown")
    assert charged == ["charge"]
