"""Budgets and pause, for decorated and wrapped tools alike."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from mcp import Client

from sagaflow_mcp import SagaFlow
from sagaflow_mcp.model.settings import Budget
from tests.proxy.support import UNDOABLE, Agent, receipt, text, until


@pytest.fixture(params=["decorated", "wrapped"])
def desk(request, wrap, ledger, journal, clock):
    """Opens the same desk in either way, under one budget. Gives the agent and the tickets opened."""

    def decorated(**budget):
        flow, opened = SagaFlow("desk", journal=journal, clock=clock, budgets=[Budget(**budget)]), []

        @flow.step(undo=lambda title: None)
        async def open_ticket(title: str, cents: int = 0) -> str:
            opened.append(title)
            return title

        @flow.read
        async def list_tickets() -> list[str]:
            return opened

        return Client(flow.server), lambda: opened

    def wrapped(**budget):
        lines = "\n".join(f"{key} = {json.dumps(value)}" for key, value in budget.items())
        policy = f"{UNDOABLE}[[budgets]]\n{lines}"
        return wrap(ledger.server(), policy, proxy_options={"clock": clock}), lambda: ledger("opened")

    return decorated if request.param == "decorated" else wrapped


def as_agent(entered):
    return entered if isinstance(entered, Agent) else Agent(entered)


async def test_calls_past_a_count_are_proposals_even_in_a_race(desk, clock):
    opening, opened = desk(limit=3, period=3600, tools="open_*")
    async with opening as entered:
        agent = as_agent(entered)
        results = await asyncio.gather(*(agent.call("open_ticket", title=str(number)) for number in range(10)))
        assert sorted(receipt(one)["status"] for one in results) == ["completed"] * 3 + ["proposed"] * 7
        assert len(opened()) == 3
        clock.advance(3601)
        await agent.do("open_ticket", title="next hour")


async def test_a_sum_counts_each_effect_once_whatever_its_sign(desk):
    opening, opened = desk(limit=100, period=3600, sum_of="cents")
    async with opening as entered:
        agent = as_agent(entered)
        for _ in range(2):
            await agent.do("open_ticket", title="a", cents=60)
        assert "budget of 100" in text(await agent.held("open_ticket", title="b", cents=-41))
        await agent.do("open_ticket", title="c", cents=40)
    assert opened() == ["a", "c"]


async def test_pause_stops_writes_while_reads_and_undo_go_on(desk, journal):
    opening, opened = desk(limit=100, period=1)
    async with opening as entered, SagaFlow("elsewhere", journal=journal) as operator:
        agent = as_agent(entered)
        step = await agent.do("open_ticket", title="a")
        await operator.pause(by="operator")
        assert receipt(await agent.call("open_ticket", title="b"))["code"] == "paused"
        assert not (await agent.call("list_tickets")).is_error
        assert (await agent.undo(step))["undone"] == [step]
        await operator.resume()
        await agent.do("open_ticket", title="b")
    assert opened() == ["a", "b"]


async def test_a_wrapped_servers_events_reach_its_webhook(wrap, ledger, monkeypatch):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["type"])
            self.send_response(204)
            self.end_headers()

    monkeypatch.setenv("HOOK_SECRET", "whsec_" + "A" * 32)
    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        policy = f'[webhook]\nurl = "http://127.0.0.1:{receiver.server_port}/"\nsecret = "${{HOOK_SECRET}}"'
        try:
            async with wrap(ledger.server(), policy) as agent:
                await agent.held("send_mail", to="desk@example.com")
                assert await until(lambda: received) == ["saga.proposed"]
        finally:
            receiver.shutdown()


async def test_an_amount_that_is_left_out_spends_its_default(wrap, ledger):
    policy = 'tools.send_mail.approve = false\n[[budgets]]\nlimit = 3\nperiod = "1h"\nsum_of = "copies"'
    async with wrap(ledger.server(), policy) as agent:
        await agent.do("send_mail", to="a")
        assert "budget of 3" in text(await agent.held("send_mail", to="b"))
