"""A model's idempotency_key, a program's key, and a tool's business key."""

import pytest

PROGRAM = "sagaflow/idempotency-key"


async def test_a_key_replays_with_no_time_limit(desk, provider, clock):
    first = await desk.charge(idempotency_key="k")
    await desk.charge(2)
    clock.advance(days=900)
    again = await desk.charge(idempotency_key="k")
    assert (again.outcome, again.id, again.data["number"]) == ("replayed", first.id, 1)


async def test_a_key_with_other_arguments_or_another_tool_conflicts(desk, provider):
    await desk.charge(idempotency_key="k")
    assert (await desk.charge(2, idempotency_key="k")).outcome == "key_conflict"
    assert (await desk.set("A", idempotency_key="k")).outcome == "key_conflict"
    assert len(provider.ledger) == 1


async def test_a_key_is_let_go_when_its_step_fails_or_is_undone(desk, provider):
    provider.refuse("charge")
    await desk.charge(1, idempotency_key="k")
    second = await desk.charge(2, idempotency_key="k")
    await desk.undo(second.id)
    assert (second.outcome, (await desk.charge(3, idempotency_key="k")).outcome) == ("completed", "completed")


async def test_a_fresh_key_from_a_model_does_not_get_past_the_table(desk, provider, clock):
    await desk.charge(idempotency_key="one")
    assert (await desk.charge(idempotency_key="two")).outcome == "replayed"
    clock.advance(hours=1)
    assert (await desk.charge(idempotency_key="three")).outcome == "possible_duplicate"
    clock.advance(days=1)
    assert (await desk.charge(idempotency_key="two")).outcome == "replayed"
    assert provider.count("charge") == 1


async def test_a_programs_key_decides_alone(desk, provider):
    outcomes = [(await desk.charge(meta={PROGRAM: key})).outcome for key in "aba"]
    assert outcomes == ["completed", "completed", "replayed"]
    results = [await desk.flow.call("charge", {"invoice": 1, "cents": 100}, idempotency_key=key) for key in "bc"]
    assert [result.replayed for result in results] == [True, False]
    assert provider.count("charge") == 3


async def test_a_programs_key_does_not_get_past_unknown_or_a_rejection(desk, provider):
    provider.lose_reply("charge")
    assert [(await desk.charge(meta={PROGRAM: "a"})).outcome for _ in range(2)] == ["outcome_unknown"] * 2
    await desk.flow.reject((await desk.email(meta={PROGRAM: "b"})).id, by="reviewer")
    assert (await desk.email(meta={PROGRAM: "b"})).outcome == "rejected"
    assert len(provider.ledger) == 1


async def test_keys_are_per_tenant_and_server_but_not_per_actor(desk, open_desk):
    await desk.charge(idempotency_key="k")
    for other, outcome in [({"tenant": "t"}, "completed"), ({"name": "s"}, "completed"), ({"actor": "a"}, "replayed")]:
        assert (await (await open_desk(**other)).charge(idempotency_key="k")).outcome == outcome


async def test_a_tools_own_key_parameter_is_the_key_and_is_passed_on(desk):
    seen = []

    @desk.flow.step(undo=lambda: None)
    def pay(cents: int, idempotency_key: str) -> None:
        seen.append(idempotency_key)

    outcomes = [
        (await desk.call("pay", cents=cents, idempotency_key=key)).outcome
        for cents, key in [(1, "k"), (1, "k"), (2, "k"), (1, "fresh")]
    ]
    assert (outcomes, seen) == (["completed", "replayed", "key_conflict", "replayed"], ["k"])


@pytest.mark.parametrize("key", ["invoice", "invoice:{invoice}", lambda invoice: [invoice]])
async def test_a_business_key_has_no_window_and_holds_for_every_actor(open_desk, provider, clock, key):
    desk, colleague = [await open_desk(charge={"key": key}, actor=actor) for actor in ("one", "two")]
    first = await desk.charge()
    await desk.charge(2)
    clock.advance(days=900)
    assert (await colleague.charge()).outcome == "replayed"
    assert (await desk.charge(cents=999)).outcome == "key_conflict"
    assert (await desk.charge(meta={PROGRAM: "fresh"})).outcome == "replayed"
    assert (await desk.charge(saga_repeat_of=first.id)).outcome == "proposed"
    assert provider.count("charge") == 2


async def test_an_undone_business_key_is_free(open_desk):
    desk = await open_desk(charge={"key": "invoice"})
    await desk.undo((await desk.charge()).id)
    assert (await desk.charge(cents=999)).outcome == "completed"


@pytest.mark.parametrize("key", [" ", "k" * 513, "a\0b", ["k"], True])
async def test_a_malformed_key_runs_nothing(desk, provider, key):
    assert (await desk.charge(idempotency_key=key)).outcome == "invalid_arguments"
    assert (await desk.charge(meta={PROGRAM: key})).outcome == "invalid_arguments"
    assert provider.ledger == []
