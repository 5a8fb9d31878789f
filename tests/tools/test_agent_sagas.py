"""Sagas that an agent opens, writes to and commits."""

import asyncio

import pytest

from sagaflow_mcp import Limits
from tests.tools.kit import standing


async def test_a_committed_saga_completes_once_and_takes_no_more(desk, provider):
    run = await desk.begin()
    assert (await desk.charge(saga_run_id=run)).run_id == run
    for _ in range(2):
        assert await desk.ask("saga_commit", run_id=run) == {"run_id": run, "status": "completed", "proposals": []}
    assert ((await desk.charge(2, saga_run_id=run)).outcome, len(provider.ledger)) == ("run_closed", 1)


async def test_a_refusal_unwinds_in_reverse_and_the_error_lists_it(desk, provider):
    run = await desk.begin()
    done = [await desk.charge(1, saga_run_id=run), await desk.set("A", saga_run_id=run)]
    email = await desk.email(saga_run_id=run)
    provider.refuse("charge")
    failed = await desk.charge(2, saga_run_id=run)
    assert failed.outcome == "refused" and all(step.id in failed.text for step in done)
    assert provider.ledger[2:] == [("put_back", 1, "old"), ("refund", 1, 100)]
    assert (await desk.status(run), await desk.status(email.id)) == ("compensated", "withdrawn")
    assert (await desk.call("saga_commit", run_id=run)).outcome == "run_closed"


async def test_an_unknown_step_unwinds_the_rest_and_the_run_is_not_compensated(desk, provider):
    run = await desk.begin()
    await desk.charge(1, saga_run_id=run)
    provider.lose_reply("charge")
    doubt = await desk.charge(2, saga_run_id=run)
    trail = await desk.show(run)
    assert (doubt.outcome, trail["status"], list(standing(trail))) == ("outcome_unknown", "failed", [doubt.id])
    assert provider.ledger[2:] == [("refund", 1, 100)]


async def test_keep_leaves_the_saga_open_for_another_try(desk, provider):
    run = await desk.begin(on_failure="keep")
    await desk.charge(1, saga_run_id=run)
    provider.refuse("charge")
    assert [(await desk.charge(2, saga_run_id=run)).outcome for _ in range(2)] == ["refused", "completed"]
    assert ((await desk.ask("saga_commit", run_id=run))["status"], provider.count("refund")) == ("completed", 0)


async def test_a_saga_with_a_doubt_cannot_be_committed(desk, provider):
    run = await desk.begin(on_failure="keep")
    provider.lose_reply("charge")
    doubt = await desk.charge(saga_run_id=run)
    assert (await desk.call("saga_commit", run_id=run)).outcome == "outcome_unknown"
    await desk.flow.resolve(doubt.id, applied=True, by="reviewer")
    assert (await desk.ask("saga_commit", run_id=run))["status"] == "completed"


async def test_bad_arguments_duplicates_and_reads_unwind_nothing(desk, provider):
    @desk.flow.read
    def broken() -> int:
        raise ValueError("no")

    await desk.charge(9)
    run = await desk.begin()
    await desk.charge(1, saga_run_id=run, idempotency_key="k")
    assert (await desk.charge("x", saga_run_id=run)).outcome == "invalid_arguments"
    assert (await desk.charge(9, saga_run_id=run)).outcome == "possible_duplicate"
    assert (await desk.charge(3, saga_run_id=run, idempotency_key="k")).outcome == "key_conflict"
    assert (await desk.call("broken", saga_run_id=run)).is_error
    assert (await desk.status(run), provider.count("refund")) == ("running", 0)


async def test_steps_in_flight_settle_before_undos_run_in_reverse_start_order(desk, provider):
    run = await desk.begin()
    gate = provider.hold("charge")
    slow = asyncio.create_task(desk.charge(1, saga_run_id=run))
    await gate.reached.wait()
    await desk.charge(2, saga_run_id=run)
    undoing = asyncio.create_task(desk.undo(run))
    while (await desk.show(run)).get("phase") != "unwinding":
        await asyncio.sleep(0.01)
    assert (await desk.charge(3, saga_run_id=run)).outcome == "run_closed"
    assert provider.count("refund") == 0
    gate.opened.set()
    await asyncio.gather(slow, undoing)
    assert [entry[:2] for entry in provider.ledger] == [("charge", 2), ("charge", 1), ("refund", 2), ("refund", 1)]


async def test_irreversible_steps_run_last_once_committed_and_all_approved(desk, provider):
    run = await desk.begin()
    first, second = [await desk.email(body, saga_run_id=run) for body in "ab"]
    await desk.flow.approve(first.id, by="reviewer")
    await desk.charge(saga_run_id=run)
    assert second.id in (await desk.ask("saga_commit", run_id=run))["proposals"]
    assert provider.count("email") == 0
    await desk.flow.approve(second.id, by="reviewer")
    await desk.reaches(run, "completed")
    assert provider.ledger == [("charge", 1, 100), ("email", "a"), ("email", "b")]


async def test_rejecting_a_proposal_unwinds_its_saga(desk, provider):
    run = await desk.begin()
    await desk.charge(saga_run_id=run)
    first, second = [await desk.email(body, saga_run_id=run) for body in "ab"]
    await desk.ask("saga_commit", run_id=run)
    await desk.flow.approve(first.id, by="reviewer")
    await desk.flow.reject(second.id, by="reviewer")
    await desk.reaches(run, "compensated")
    assert [entry[0] for entry in provider.ledger] == ["charge", "refund"]


async def test_a_sent_email_stands_when_the_next_one_is_refused(desk, provider):
    run = await desk.begin()
    emails = [await desk.email(body, saga_run_id=run) for body in "ab"]
    provider.before["email"].append(None)
    provider.refuse("email")
    for email in emails:
        await desk.flow.approve(email.id, by="reviewer")
    await desk.call("saga_commit", run_id=run)
    await desk.reaches(run, "failed")
    assert list(standing(await desk.show(run))) == [emails[0].id]


async def test_an_undoable_step_that_needs_approval_keeps_its_place(open_desk, provider):
    desk = await open_desk(charge={"approve": True})
    run = await desk.begin()
    held = await desk.charge(saga_run_id=run)
    blocked = await desk.set("A", saga_run_id=run)
    assert blocked.outcome == "in_progress" and held.id in blocked.text
    await desk.flow.approve(held.id, by="reviewer")
    assert (await desk.set("A", saga_run_id=run)).outcome == "completed"
    assert [entry[0] for entry in provider.ledger] == ["charge", "set"]


@pytest.mark.parametrize("committed", [False, True])
async def test_a_forgotten_or_expired_saga_fails_with_its_work_standing(desk, provider, clock, committed):
    run = await desk.begin()
    charge, email = await desk.charge(saga_run_id=run), await desk.email(saga_run_id=run)
    if committed:
        await desk.ask("saga_commit", run_id=run)
    clock.advance(days=7.1) if committed else clock.advance(minutes=61)
    await desk.reaches(run, "failed")
    assert (await desk.show(run))["flag"] and provider.count("refund") == 0
    assert await desk.status(email.id) == ("expired" if committed else "withdrawn")
    assert (await desk.flow.undo(run, by="reviewer"))["undone"] == [charge.id]


async def test_a_saga_in_use_or_waiting_for_a_person_is_not_forgotten(desk, clock):
    busy, waiting, forgotten = [await desk.begin() for _ in range(3)]
    await desk.email(saga_run_id=waiting)
    await desk.ask("saga_commit", run_id=waiting)
    clock.advance(minutes=40)
    await desk.charge(saga_run_id=busy)
    clock.advance(minutes=40)
    await desk.reaches(forgotten, "failed")
    assert (await desk.status(busy), await desk.status(waiting)) == ("running", "running")


@pytest.mark.parametrize("other", [{"name": "other"}, {"tenant": "other"}, {"actor": "other"}])
async def test_nobody_else_joins_or_commits_a_saga(desk, open_desk, provider, other):
    run, stranger = await desk.begin(), await open_desk(**other)
    assert (await stranger.charge(saga_run_id=run)).outcome == "not_found"
    assert (await stranger.call("saga_commit", run_id=run)).outcome == "not_found"
    assert provider.ledger == []


async def test_a_saga_outlives_its_server(open_desk, provider):
    desk = await open_desk()
    run = await desk.begin()
    await desk.charge(1, saga_run_id=run)
    await desk.close()
    provider.refuse("charge")
    await (await open_desk()).charge(2, saga_run_id=run)
    assert provider.ledger == [("charge", 1, 100), ("refund", 1, 100)]


async def test_the_limit_on_steps_loses_nothing(open_desk, provider):
    desk = await open_desk(limits=Limits(steps_per_run=2))
    run = await desk.begin()
    assert [(await desk.charge(n, saga_run_id=run)).outcome for n in range(3)][1:] == ["completed", "too_large"]
    assert ((await desk.ask("saga_commit", run_id=run))["status"], len(provider.ledger)) == ("completed", 2)
