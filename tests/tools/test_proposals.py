"""Proposals, from the call that makes one to the run that spends it."""

import pytest
from mcp.server.mcpserver import Context
from pydantic import SecretStr

from sagaflow_mcp import Limits, SagaFlowError, UsageError
from sagaflow_mcp.engine import decisions, runs


async def test_a_proposal_is_no_error_and_cannot_be_read_as_done(open_desk, provider):
    desk = await open_desk(email={"preview": lambda body: f"Send {body!r}"})
    reply = await desk.email()
    assert (reply.outcome, provider.ledger) == ("proposed", [])
    assert reply.text.startswith("NOT DONE") and reply.data["sagaflow"]["message"].startswith("NOT DONE")
    assert (await desk.show(reply.id))["proposal"]["preview"] == "Send 'hello'"


async def test_an_approval_records_who_when_and_why(desk, provider):
    step = await desk.flow.approve((await desk.email()).id, by="reviewer", reason="looks right")
    assert (step["status"], step["approver"], step["decision"]["reason"]) == ("completed", "reviewer", "looks right")
    assert step["decision"]["at"] and provider.ledger == [("email", "hello")]


async def test_a_decision_needs_a_name_and_the_digest_of_what_was_shown(desk, provider):
    step, other = await desk.email("a"), await desk.email("b")
    with pytest.raises(UsageError, match="by="):
        await desk.flow.approve(step.id, by=" ")
    with pytest.raises(SagaFlowError, match="changed after it was shown"):
        await desk.flow.approve(step.id, by="reviewer", digest=(await desk.flow.inspect(other.id))["digest"])
    assert provider.ledger == []
    await desk.flow.approve(step.id, by="reviewer", digest=(await desk.flow.inspect(step.id))["digest"])
    assert provider.ledger == [("email", "a")]


async def test_a_person_is_asked_again_if_state_moved(open_desk, provider):
    desk = await open_desk(address={"approve": True})
    step = await desk.set("A")
    provider.addresses[1] = "edited"
    asked = await desk.flow.approve(step.id, by="reviewer")
    assert (asked["status"], asked["before"], provider.ledger) == ("proposed", "edited", [])
    await desk.flow.approve(step.id, by="reviewer")
    await desk.flow.undo(step.id, by="reviewer")
    assert provider.ledger == [("set", 1, "A"), ("put_back", 1, "edited")]


async def test_a_predicate_that_breaks_does_not_let_the_call_through(open_desk, provider):
    desk = await open_desk(charge={"approve": lambda cents: 1 / 0})
    assert (await desk.charge()).outcome != "completed"
    assert provider.ledger == []


async def test_an_async_predicate_is_awaited(open_desk):
    async def large(cents):
        return cents > 500

    desk = await open_desk(charge={"approve": large})
    assert [(await desk.charge(cents=cents)).outcome for cents in (500, 501)] == ["completed", "proposed"]


async def test_approve_none_does_not_switch_approval_off(desk):
    with pytest.raises(UsageError, match="approve="):
        desk.flow.irreversible(approve=None, name="wipe")(lambda: None)


async def test_an_approved_call_that_is_refused_is_not_run_again_unasked(desk, provider):
    provider.refuse("email")
    first = await desk.email()
    assert (await desk.flow.approve(first.id, by="reviewer"))["status"] == "failed"
    assert ((await desk.email()).outcome, provider.ledger) == ("proposed", [])


async def test_an_approved_call_gets_its_secret_and_a_context_with_no_client(desk):
    seen = []

    @desk.flow.irreversible
    async def rotate(value: SecretStr, ctx: Context) -> None:
        await ctx.report_progress(1, 1)
        seen.append(value.get_secret_value())

    step = await desk.flow.approve((await desk.call("rotate", value="planted-value")).id, by="reviewer")
    assert (step["status"], seen) == ("completed", ["planted-value"])
    assert "planted-value" not in str(step)


async def test_a_decorated_function_inside_a_tool_cannot_skip_approval(desk):
    sent = []

    @desk.flow.irreversible
    async def notify() -> None:
        sent.append(1)

    @desk.flow.step(undo=lambda: None, approve=lambda ask: ask)
    async def outer(ask: bool) -> None:
        await notify()

    assert (await desk.call("outer", ask=False)).is_error and sent == []
    await desk.flow.approve((await desk.call("outer", ask=True)).id, by="reviewer")
    await notify()
    assert sent == [1, 1]


async def test_pending_proposals_are_limited(open_desk):
    desk = await open_desk(limits=Limits(pending_proposals=2))
    assert [(await desk.email(body)).outcome for body in "abca"] == ["proposed", "proposed", "too_large", "proposed"]


async def test_another_tenant_cannot_decide(desk, provider):
    step = await desk.email()
    with desk.flow.scope(tenant="other"), pytest.raises(SagaFlowError, match="not_found"):
        await desk.flow.approve(step.id, by="reviewer")
    assert provider.ledger == []


async def test_a_decision_that_was_carried_out_meanwhile_is_reported_as_it_ended(desk):
    engine, first = desk.flow.engine, await desk.email()
    approved = await decisions.approve(engine, first.id, by="reviewer")
    await runs.finished(engine, approved.run_id)
    assert (await decisions.carried_out(engine, approved)).status == "completed"
