"""A server that dies mid-write, and the one that comes after it."""

import pytest
from mcp import MCPError

from sagaflow_mcp import SagaFlow
from tests.tools.kit import Agent, standing


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_a_check_settles_what_a_dead_server_left(served, moment):
    served.crash(f"{moment} checked 1")
    async with served.client() as client:
        with pytest.raises(MCPError):
            await Agent(client).call("checked_charge", invoice=1)
    async with served.client() as client:
        reply = await Agent(client).call("checked_charge", invoice=1)
    if moment == "before" and served.journal.startswith("postgres"):  # a lost lease does not prove that it is dead
        assert (reply.outcome, served.ledger) == ("outcome_unknown", [])
    else:
        assert (reply.outcome, served.ledger) == ("completed" if moment == "before" else "replayed", ["checked 1"])


async def test_an_unwinding_goes_on_and_an_interrupted_refund_is_not_repeated(served):
    served.crash("after refund 2")
    async with served.client() as client:
        agent = Agent(client)
        run = await agent.begin()
        steps = [await agent.charge(invoice, saga_run_id=run) for invoice in (1, 2)]
        with pytest.raises(MCPError):
            await agent.charge(3, 0, saga_run_id=run)
    async with served.client() as client:
        agent = Agent(client)
        await agent.reaches(run, "failed")
        assert list(standing(await agent.show(run))) == [steps[1].id]
    assert served.ledger == ["charge 1", "charge 2", "refund 2", "refund 1"]


async def test_a_health_check_takes_up_no_work(open_desk, provider, journal, clock):
    desk = await open_desk()
    email = await desk.email()
    await desk.close()
    async with SagaFlow("operator", journal=journal, clock=clock) as operator:
        await operator.approve(email.id, by="reviewer")
    desk = await open_desk()
    await desk.client.list_tools()
    await desk.close()
    assert provider.ledger == []
