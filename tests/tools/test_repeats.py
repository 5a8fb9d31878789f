"""The repeat table, row by row, and what makes two calls identical."""

import asyncio
import uuid
from datetime import datetime
from decimal import Decimal

import pytest
from mcp import MCPError
from pydantic import BaseModel, Field

from sagaflow_mcp import Limits, SagaFlow
from tests.tools.kit import Agent, until


@pytest.mark.parametrize("days", [0, 400])
async def test_unknown_blocks_a_repeat_at_any_age(desk, provider, clock, days):
    provider.lose_reply("charge")
    first = await desk.charge()
    clock.advance(days=days)
    again = await desk.charge()
    assert (first.outcome, again.outcome, again.id) == ("outcome_unknown", "outcome_unknown", first.id)
    assert provider.count("charge") == 1


async def test_naming_an_unknown_step_makes_a_proposal(desk, provider):
    provider.lose_reply("charge")
    first = await desk.charge()
    again = await desk.charge(saga_repeat_of=first.id)
    assert (again.outcome, provider.count("charge")) == ("proposed", 1)
    await desk.flow.approve(again.id, by="reviewer")
    assert provider.count("charge") == 2


@pytest.mark.parametrize("ending", ["withdrawn", "expired", "rejected"])
async def test_unknown_still_blocks_after_a_proposed_repeat_came_to_nothing(desk, provider, clock, ending):
    provider.lose_reply("charge")
    first = await desk.charge()
    repeat = await desk.charge(saga_repeat_of=first.id)
    if ending == "withdrawn":
        await desk.undo(repeat.id)
    elif ending == "rejected":
        await desk.flow.reject(repeat.id, by="reviewer")
        assert (await desk.charge()).outcome == "rejected"
    clock.advance(days=8)
    assert (await desk.charge()).outcome == "outcome_unknown"
    assert provider.count("charge") == 1


async def test_an_unknown_undo_blocks_a_repeat(desk, provider, clock):
    first = await desk.charge()
    provider.lose_reply("refund")
    await desk.undo(first.id)
    clock.advance(days=30)
    again = await desk.charge()
    assert (again.outcome, again.id) == ("outcome_unknown", first.id)
    assert (await desk.charge(saga_repeat_of=first.id)).outcome == "proposed"
    assert provider.count("charge") == 1


async def test_a_repeat_waits_for_an_undo_then_runs(desk, provider):
    first = await desk.charge()
    gate = provider.hold("refund")
    undoing = asyncio.create_task(desk.undo(first.id))
    await gate.reached.wait()
    again = asyncio.create_task(desk.charge())
    assert not (await asyncio.wait([again], timeout=0.1))[0]
    gate.opened.set()
    await undoing
    assert (await again).outcome == "completed"
    assert [entry[0] for entry in provider.ledger] == ["charge", "refund", "charge"]


async def test_a_rejection_holds_for_twelve_hours_after_it_is_told(desk, provider, clock):
    first = await desk.email()
    await desk.flow.reject(first.id, by="reviewer", reason="wrong tone")
    clock.advance(days=2)
    again = await desk.email()
    assert again.outcome == "rejected"
    assert "reviewer" in again.text and "wrong tone" in again.text
    clock.advance(hours=11.9)
    assert (await desk.email()).outcome == "rejected"
    clock.advance(hours=0.2)
    later = await desk.email()
    assert (later.outcome, provider.ledger) == ("proposed", [])
    assert later.id != first.id


async def test_what_a_person_undid_is_not_done_again_without_them(desk, provider):
    first = await desk.charge()
    await desk.flow.undo(first.id, by="reviewer")
    again = await desk.charge()
    assert again.outcome == "rejected" and "reviewer" in again.text
    assert (await desk.charge(saga_repeat_of=first.id)).outcome == "proposed"
    assert provider.count("charge") == 1


async def test_a_refused_call_runs_again(desk, provider):
    provider.refuse("charge")
    assert [(await desk.charge()).outcome for _ in range(3)] == ["refused", "completed", "replayed"]
    assert provider.count("charge") == 1


async def test_what_the_agent_undid_runs_again(desk, provider):
    await desk.undo((await desk.charge()).id)
    assert (await desk.charge()).outcome == "completed"
    assert provider.count("charge") == 2


@pytest.mark.parametrize("ending", ["withdrawn", "expired"])
async def test_a_lapsed_proposal_is_proposed_afresh(desk, clock, ending):
    first = await desk.email()
    await desk.undo(first.id) if ending == "withdrawn" else clock.advance(days=7.1)
    again = await desk.email()
    assert (again.outcome, await desk.status(first.id)) == ("proposed", ending)
    assert again.id != first.id


@pytest.mark.parametrize(
    ("minutes", "outcome", "effects"),
    [(9.9, "replayed", 1), (10.1, "possible_duplicate", 1), (719, "possible_duplicate", 1), (721, "completed", 2)],
)
async def test_the_two_windows(desk, provider, clock, minutes, outcome, effects):
    await desk.charge()
    clock.advance(minutes=minutes)
    assert ((await desk.charge()).outcome, provider.count("charge")) == (outcome, effects)


async def test_the_windows_are_configurable(open_desk, clock):
    desk = await open_desk(limits=Limits(replay_window=5, duplicate_window=15))
    outcomes = []
    for _ in range(6):
        outcomes.append((await desk.charge()).outcome)
        clock.advance(4)
    assert outcomes == ["completed", "replayed", "possible_duplicate", "possible_duplicate", "completed", "replayed"]


async def test_the_windows_start_when_a_caller_is_first_told(desk, provider, clock):
    await desk.flow.approve((await desk.email()).id, by="reviewer")
    clock.advance(days=3)
    assert (await desk.email()).outcome == "replayed"
    clock.advance(minutes=11)
    assert ((await desk.email()).outcome, provider.count("email")) == ("possible_duplicate", 1)


async def test_a_named_repeat_runs_and_its_retry_does_not(desk, provider):
    first = await desk.charge()
    second, retry = [await desk.charge(saga_repeat_of=first.id) for _ in range(2)]
    assert (second.outcome, retry.outcome, retry.id) == ("completed", "replayed", second.id)
    assert provider.count("charge") == 2


async def test_naming_some_other_step_gets_nothing_past(desk, provider):
    other = await desk.charge(2)
    await desk.charge(1)
    assert (await desk.charge(1, saga_repeat_of=other.id)).outcome == "replayed"
    assert (await desk.charge(1, saga_repeat_of="nonsense")).outcome == "not_found"
    assert provider.count("charge") == 2


async def test_a_refused_repeat_does_not_make_the_first_forgotten(desk, provider):
    first = await desk.charge()
    provider.refuse("charge")
    assert (await desk.charge(saga_repeat_of=first.id)).outcome == "refused"
    assert ((await desk.charge()).id, provider.count("charge")) == (first.id, 1)


async def test_an_undone_repeat_does_not_make_the_first_forgotten(desk, provider):
    first = await desk.charge()
    await desk.undo((await desk.charge(saga_repeat_of=first.id)).id)
    assert ((await desk.charge()).id, provider.count("charge")) == (first.id, 2)


@pytest.mark.parametrize(
    ("idempotent", "found", "outcome"),
    [
        (False, "old", "completed"),
        (True, "old", "completed"),
        (True, "edited", "completed"),
        (False, "edited", "possible_duplicate"),
        (False, "A", "replayed"),
        (True, "A", "replayed"),
    ],
)
async def test_state_says_whether_a_write_is_still_in_place(open_desk, provider, idempotent, found, outcome):
    desk = await open_desk(address={"idempotent": idempotent})
    await desk.set("A")
    await desk.charge()
    provider.addresses[1] = found
    assert (await desk.set("A")).outcome == outcome
    assert provider.addresses[1] == ("A" if outcome == "completed" else found)


async def test_an_idempotent_tool_without_state_still_ends_at_a(open_desk, provider):
    desk = await open_desk(address={"state": None})
    assert [(await desk.set(address)).outcome for address in "ABAA"] == ["completed"] * 3 + ["replayed"]
    assert provider.addresses[1] == "A"


@pytest.mark.parametrize("resolved", [False, True])
async def test_it_ends_at_a_even_if_b_killed_its_server(served, resolved):
    served.crash("after plan B")
    async with served.client() as client:
        await Agent(client).call("set_plan", plan="A")
        with pytest.raises(MCPError):
            await Agent(client).call("set_plan", plan="B")
    if resolved:
        async with SagaFlow("operator", journal=served.journal) as operator:
            crashed = await until(lambda: _steps(operator, "unknown"))
            await operator.resolve(crashed[0]["step_id"], applied=True, by="reviewer")
    async with served.client() as client:
        assert (await Agent(client).call("set_plan", plan="A")).outcome == "completed"
    assert served.ledger == ["plan A", "plan B", "plan A"]


async def _steps(flow, status):
    return (await flow.history(status=status))["steps"]


@pytest.mark.parametrize(("first", "second"), [("one", "two"), ("one", None), (None, "one")])
async def test_runs_never_share_a_step(desk, provider, first, second):
    sagas = {"one": await desk.begin(), "two": await desk.begin(), None: None}
    earlier = await desk.charge(saga_run_id=sagas[first])
    again = await desk.charge(saga_run_id=sagas[second])
    assert (again.outcome, again.id, provider.count("charge")) == ("possible_duplicate", earlier.id, 1)


async def test_a_retry_in_the_same_saga_replays(desk, provider):
    run = await desk.begin()
    assert [(await desk.charge(saga_run_id=run)).outcome for _ in range(2)] == ["completed", "replayed"]


@pytest.mark.parametrize("resource", [None, "invoice:{invoice}"])
async def test_calls_in_flight_share_one_result_across_servers(open_desk, provider, resource):
    one, two = [await open_desk(charge={"resource": resource}) for _ in range(2)]
    replies = await asyncio.gather(*[desk.charge() for desk in (one, two) * 4])
    assert sorted(reply.outcome for reply in replies) == ["completed"] + ["replayed"] * 7
    assert len({reply.id for reply in replies}) == provider.count("charge") == 1


async def test_waiting_on_a_call_in_flight_ends_and_names_it(open_desk, provider):
    desk = await open_desk()
    impatient = await open_desk(limits=Limits(wait=0.5))
    await impatient.charge(9)
    gate = provider.hold("charge")
    first = asyncio.create_task(desk.charge())
    await gate.reached.wait()
    again = await impatient.charge()
    gate.opened.set()
    assert again.outcome == "in_progress" and (await first).id in again.text
    assert provider.ledger.count(("charge", 1, 100)) == 1


async def test_a_pending_proposal_is_shared(desk):
    first, again = await desk.email(), await desk.email()
    assert (again.outcome, again.id, again.receipt["replayed"]) == ("proposed", first.id, True)


@pytest.mark.parametrize(
    ("resource", "between", "outcome"),
    [
        (None, "write", "possible_duplicate"),
        (None, "refusal", "replayed"),
        (None, "read", "replayed"),
        ("invoice:{invoice}", "write", "replayed"),
        ("invoice:{invoice}", "write to it", "possible_duplicate"),
    ],
)
async def test_without_state_only_a_later_write_stops_a_replay(open_desk, provider, resource, between, outcome):
    desk = await open_desk(charge={"resource": resource})
    await desk.charge()
    if between == "refusal":
        provider.refuse("charge")
    if between == "read":
        await desk.call("get_address", customer=1)
    else:
        await desk.charge(1 if between == "write to it" else 2, 555)
    assert (await desk.charge()).outcome == outcome
    assert provider.ledger.count(("charge", 1, 100)) == 1


async def test_possible_duplicate_says_done_then_the_result_then_how_to_repeat(desk, clock):
    first = await desk.charge(4021)
    clock.advance(hours=1)
    text = (await desk.charge(4021)).text
    assert text.index("already done") < text.index("4021,") < text.index(f'saga_repeat_of="{first.id}"')


async def test_defaults_order_and_spelling_of_numbers_do_not_make_a_new_call(desk, provider):
    await desk.call("charge", invoice=1, cents=100)
    for arguments in [{"cents": 100, "invoice": 1}, {"invoice": 1.0, "cents": "100", "memo": ""}]:
        assert (await desk.call("charge", **arguments)).outcome == "replayed"


async def test_untyped_and_invented_values_do_not_make_a_new_call(desk):
    made = []

    class Order(BaseModel):
        extra: dict
        reference: str = Field(default_factory=lambda: uuid.uuid4().hex)

    @desk.flow.step(undo=lambda: None)
    def order(order: Order) -> None:
        made.append(order)

    await desk.call("order", order={"extra": {"a": 1, "b": [2.0]}})
    assert (await desk.call("order", order={"extra": {"b": [2], "a": 1.0}})).outcome == "replayed"
    assert (await desk.call("order", order={"extra": {"b": [2], "a": True}})).outcome == "completed"
    assert len(made) == 2


async def test_calls_that_differ_only_in_a_secret_are_different(open_desk, provider):
    desk = await open_desk(charge={"secrets": ["memo"]})
    assert [(await desk.charge(memo=memo)).outcome for memo in ("first-secret", "other-secret")] == ["completed"] * 2


@pytest.mark.parametrize("other", [{"name": "other"}, {"tenant": "other"}, {"actor": "other"}])
async def test_another_server_tenant_or_actor_is_not_identical(desk, open_desk, provider, other):
    await desk.charge()
    assert (await (await open_desk(**other)).charge()).outcome == "completed"
    assert provider.count("charge") == 2


@pytest.mark.parametrize("key", [None, "amount", "{amount}:{at}", lambda amount, at: (f"{amount}", at)])
async def test_the_spelling_of_an_amount_or_a_time_does_not_make_a_new_call(desk, key):
    paid = []

    @desk.flow.step(undo=paid.remove, **{"key": key} if key else {})
    def pay(amount: Decimal, at: datetime) -> Decimal:
        paid.append(amount)
        return amount

    for amount, at in ((50, "10:00:00Z"), ("50.0", "11:00:00+01:00"), ("50.00", "05:00:00-05:00"), (5, "10:00:00Z")):
        assert not (await desk.call("pay", amount=amount, at=f"2027-01-01T{at}")).is_error
    assert paid == [50, 5]
