"""A later call that came to nothing never hides the earlier one that still counts."""

import pytest

from sagaflow_mcp import SagaFlow, SagaFlowError
from sagaflow_mcp.journal import pruning


async def test_an_agent_cannot_wash_out_a_persons_undo_or_rejection(desk, provider):
    charge, email = await desk.charge(), await desk.email()
    await desk.flow.undo(charge.id, by="reviewer")
    await desk.flow.reject(email.id, by="reviewer")
    await desk.undo((await desk.charge(saga_repeat_of=charge.id)).id, email.id, charge.id)
    assert (await desk.charge(saga_run_id=await desk.begin())).outcome == "rejected"
    assert ((await desk.email()).outcome, provider.count("charge")) == ("rejected", 1)


async def test_a_retry_of_a_repeat_is_one_effect_even_after_a_refused_third(desk, provider):
    first = await desk.charge()
    second = await desk.charge(saga_repeat_of=first.id)
    provider.refuse("charge")
    await desk.charge(saga_repeat_of=second.id)
    assert ((await desk.charge(saga_repeat_of=first.id)).id, provider.count("charge")) == (second.id, 2)


async def test_a_programs_refused_call_does_not_make_an_unknown_one_forgotten(desk, provider):
    provider.lose_reply("charge")
    await desk.charge()
    provider.refuse("charge")
    await desk.charge(meta={"sagaflow/idempotency-key": "k"})
    assert ((await desk.charge()).outcome, provider.count("charge")) == ("outcome_unknown", 1)


async def test_undoing_the_first_of_two_leaves_the_repeat_standing(desk, provider):
    first = await desk.charge()
    await desk.charge(saga_repeat_of=first.id)
    await desk.undo(first.id)
    assert ((await desk.charge()).outcome, provider.count("charge")) == ("possible_duplicate", 2)


async def test_a_business_key_is_not_freed_while_an_earlier_step_of_it_stands(open_desk, provider):
    desk = await open_desk(charge={"key": "invoice"})
    first = await desk.charge()
    await desk.flow.reject((await desk.charge(saga_repeat_of=first.id)).id, by="reviewer")
    assert ((await desk.charge(cents=999)).outcome, provider.count("charge")) == ("key_conflict", 1)


async def test_an_unknown_call_is_not_hidden_by_its_key_going_elsewhere(desk, provider):
    provider.lose_reply("charge")
    first = await desk.charge(idempotency_key="k")
    await desk.undo((await desk.charge(idempotency_key="k", saga_repeat_of=first.id)).id)
    assert (await desk.charge(meta={"sagaflow/idempotency-key": "k"})).outcome == "outcome_unknown"
    assert provider.count("charge") == 1


async def test_pruning_keeps_a_key_that_leads_back_past_a_rejected_repeat(journal, clock):
    flow, refunds = SagaFlow("desk", journal=journal, clock=clock), []

    @flow.step(undo=lambda: None, key="invoice")
    async def refund(invoice: int) -> None:
        refunds.append(invoice)

    async with flow:
        first = await flow.call("refund", {"invoice": 1})
        again = await flow.call("refund", {"invoice": 1, "saga_repeat_of": first.step_id})
        await flow.reject(again.step_id, by="reviewer")
        with pytest.raises(SagaFlowError, match="rejected"):
            await flow.call("refund", {"invoice": 1})
        clock.advance(days=100)
        await pruning.prune(flow.engine.journal, clock.now() - 86400)
        assert ((await flow.call("refund", {"invoice": 1})).replayed, refunds) == (True, [1])
