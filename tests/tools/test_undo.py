"""Undo: order, preview, conflicts, failures, and who may ask."""

import asyncio
import random

import pytest

from sagaflow_mcp import current_step
from tests.tools.kit import Charge, standing


async def test_undo_goes_latest_first_and_only_once(desk, provider):
    ids = [(await desk.charge(n)).id for n in range(3)]
    assert await desk.undo(ids[1], ids[0], ids[2], ids[0]) == {"undone": ids[::-1], "standing": []}
    assert sorted((await desk.undo(*ids))["already_undone"]) == sorted(ids)
    assert [entry[1] for entry in provider.ledger[3:]] == [2, 1, 0]


async def test_racing_undos_refund_once(desk, open_desk, provider):
    other, step = await open_desk(), await desk.charge()
    reports = await asyncio.gather(*[one.undo(step.id) for one in (desk, other) * 3])
    assert (provider.count("refund"), [report["standing"] for report in reports]) == (1, [[]] * 6)


async def test_a_later_process_gets_the_typed_result_the_arguments_and_a_key_of_its_own(open_desk, provider):
    seen = []
    desk = await open_desk()
    step = await desk.charge(7)
    await desk.close()
    await (await open_desk(charge={"undo": lambda made: seen.append((made, current_step()))})).undo(step.id)
    [(made, context)] = seen
    assert (made, context.id, context.args["invoice"]) == (Charge(number=1, invoice=7, cents=100), step.id, 7)
    assert context.cause and context.idempotency_key not in ("", *provider.keys)


async def test_one_unknown_id_undoes_nothing(desk, provider):
    reply = await desk.call("saga_undo", ids=[(await desk.charge()).id, "nonsense"])
    assert (reply.outcome, provider.count("refund")) == ("not_found", 0)


async def test_undoing_a_closed_run_is_a_new_linked_run(desk):
    run = await desk.begin()
    await desk.charge(saga_run_id=run)
    await desk.ask("saga_commit", run_id=run)
    await desk.undo(run)
    trail = await desk.show(run)
    assert (trail["status"], trail["steps"][0]["status"]) == ("completed", "undone")
    assert (await desk.show(trail["linked_runs"][0]))["parent_id"] == run


async def test_a_failed_undo_holds_back_only_earlier_steps_on_its_resource(open_desk, provider):
    desk = await open_desk(charge={"resource": "invoice:{invoice}"})
    same, other, last = [(await desk.charge(*one)).id for one in [(1, 10), (2, 10), (1, 20)]]
    provider.refuse("refund", times=3)
    report = await desk.undo(same, other, last)
    assert (report["undone"], list(standing(report))) == ([other], [last, same])
    assert (await desk.undo(same, other, last))["undone"] == [last, same]
    assert provider.count("refund") == 3


async def test_a_refused_undo_is_retried_with_backoff(desk, provider, clock):
    step = await desk.charge()
    provider.refuse("refund", times=2)
    assert ((await desk.undo(step.id))["undone"], len(clock.slept)) == ([step.id], 2)


@pytest.mark.parametrize("happened", [True, False])
async def test_an_undo_in_doubt_waits_for_a_person(desk, provider, happened):
    step = await desk.charge()
    provider.lose_reply("refund") if happened else provider.lose_request("refund")
    for _ in range(2):
        assert "may or may not" in standing(await desk.undo(step.id))[step.id]
    assert step.id in standing(await desk.flow.undo(step.id, by="reviewer", force=True))
    await desk.flow.resolve(step.id, applied=happened, by="reviewer")
    await desk.undo(step.id)
    assert (await desk.status(step.id), provider.count("refund")) == ("undone", 1)


async def test_an_undo_that_is_safe_to_retry_keeps_its_key(open_desk, provider):
    desk = await open_desk(charge={"undo_retry_safe": True})
    step = await desk.charge()
    provider.lose_reply("refund")
    assert (await desk.undo(step.id))["undone"] == [step.id]
    assert (provider.count("refund"), len(provider.keys)) == (1, 3)


@pytest.mark.parametrize("lose", ["lose_reply", "lose_request"])
async def test_state_tells_whether_a_failed_undo_happened(desk, provider, lose):
    step = await desk.set("A")
    getattr(provider, lose)("put_back")
    assert (await desk.undo(step.id))["undone"] == [step.id]
    assert (provider.addresses[1], provider.count("put_back")) == ("old", 1)


async def test_state_already_back_means_undone_with_nothing_run(desk, provider):
    step = await desk.set("A")
    provider.addresses[1] = "old"
    assert ((await desk.undo(step.id))["undone"], provider.count("put_back")) == ([step.id], 0)


async def test_an_undo_that_leaves_the_wrong_state_is_not_called_undone(open_desk, provider):
    desk = await open_desk(charge={"state": lambda: provider.count("charge")})
    step = await desk.charge()
    assert step.id in standing(await desk.undo(step.id))
    assert await desk.status(step.id) == "undo_failed"


async def test_an_undo_that_ran_without_restoring_state_is_not_run_again(open_desk, provider):
    """The provider's view may lag behind the refund that it has accepted."""
    desk = await open_desk(charge={"state": lambda: provider.count("charge")})
    step = await desk.charge()
    for _ in range(2):
        await desk.undo(step.id)
    assert provider.count("refund") == 1


async def test_an_earlier_write_under_a_later_one_is_a_conflict(desk, provider):
    first, second = await desk.set("A"), await desk.set("B")
    assert "conflict" in standing(await desk.undo(first.id))[first.id]
    assert provider.addresses[1] == "B"
    assert (await desk.undo(first.id, second.id))["undone"] == [second.id, first.id]
    assert provider.addresses[1] == "old"


async def test_an_unreadable_state_stops_the_write(open_desk, provider):
    desk = await open_desk(address={"state": lambda: 1 / 0})
    assert (await desk.set("A")).is_error
    assert provider.ledger == []


async def test_writes_to_one_resource_take_turns_across_servers(desk, open_desk, provider):
    other, gate = await open_desk(), provider.hold("set")
    first = asyncio.create_task(desk.set("A"))
    await gate.reached.wait()
    second = asyncio.create_task(other.set("B"))
    await other.set("C", customer=2)
    assert not (await asyncio.wait([second], timeout=0.1))[0]
    gate.opened.set()
    await first
    assert (await desk.show((await second).id))["before"] == "A"


@pytest.mark.parametrize("why", ["old", "another actor's", "approved"])
async def test_what_the_agent_may_not_undo_becomes_a_proposal(open_desk, provider, clock, why):
    desk = await open_desk(charge={"approve": why == "approved"})
    step = await desk.charge()
    if why == "old":
        clock.advance(hours=25)
    elif why == "approved":
        await desk.flow.approve(step.id, by="reviewer")
    else:
        desk = await open_desk(actor="colleague")
    report = await desk.undo(step.id)
    assert (report["undone"], list(standing(report)), provider.count("refund")) == ([], [step.id], 0)
    assert (await desk.undo(step.id))["proposal"] == report["proposal"]
    await desk.flow.approve(report["proposal"], by="reviewer")
    assert (await desk.status(step.id), provider.count("refund")) == ("undone", 1)


async def test_no_undo_reaches_another_tenant_or_server(desk, open_desk, provider):
    step = await desk.charge()
    assert (await (await open_desk(tenant="other")).call("saga_undo", ids=[step.id])).outcome == "not_found"
    assert step.id in standing(await (await open_desk("other")).undo(step.id))
    assert provider.count("refund") == 0


@pytest.mark.parametrize("seed", range(12))
async def test_a_preview_foretells_the_undo_and_no_outside_edit_is_lost(desk, provider, seed):
    chance, ids, edits = random.Random(seed), [], {}
    for n in range(12):
        customer = chance.randrange(3)
        if chance.random() < 0.2:
            edits[customer] = provider.addresses[customer] = f"edit {n}"
        else:
            ids.append((await desk.set(f"address {n}", customer)).id)
    before = list(provider.ledger)
    preview = await desk.undo(*ids, preview=True)
    assert provider.ledger == before
    report = await desk.undo(*ids)
    assert (preview["undone"], list(standing(preview))) == (report["undone"], list(standing(report)))
    assert [provider.addresses[n] for n in range(3)] == [edits.get(n, "old") for n in range(3)]
