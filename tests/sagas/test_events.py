"""Events, the outbox and the webhook. A number is that of the sagaflow-js behaviour that the test covers."""

import asyncio
import base64
import hashlib
import hmac
import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import BaseModel

from sagaflow_mcp import UsageError, Webhook, step
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.testing import MemorySink
from tests.sagas.kit import failure, until


def declare(flow, shop):
    put = shop.tool(flow, announce=lambda item: ("item.put", {"item": item}))

    @flow.saga(announce=lambda count: ("order.placed", {"count": count}))
    async def order(items: list[str]) -> int:
        return len([await put(item) for item in items])

    return order


async def queue(make_flow, **counts):
    """Leave events in the outbox, as a server with no sink does."""
    async with make_flow() as flow:

        @flow.saga(announce=lambda count: [("tick", number) for number in range(count - 1)])
        async def ticks(count: int) -> int:
            return count

        for tenant, count in counts.items():
            with flow.scope(tenant=tenant):
                await ticks(count)
            flow.engine.clock.advance(1)


async def test_45_events_follow_the_close_and_carry_who_and_which_run(flow, shop, sink):
    order, gate = declare(flow, shop), shop.hold("b")
    with flow.scope(tenant="acme", actor="clerk"):
        placing = asyncio.ensure_future(order.attempt(["a", "b"]))
    await shop.reached["b"].wait()
    assert await flow.deliver() == 0
    gate.set()
    run_id = (await placing).run_id
    await sink.wait_for("saga.completed")
    assert [(event.id.removeprefix(run_id), event.type, event.data) for event in sink.events] == [
        (":00001", "item.put", {"item": "a"}),
        (":00002", "item.put", {"item": "b"}),
        (":00003", "order.placed", {"count": 2}),
        (":completed", "saga.completed", {"run_id": run_id, "name": "order", "outcome": "completed"}),
    ]
    assert {(event.tenant, event.actor, event.run_id) for event in sink.events} == {("acme", "clerk", run_id)}


async def test_46_a_run_that_unwinds_announces_only_that(flow, shop, sink):
    await failure(declare(flow, shop)(["a", "no"]))
    await flow.deliver()
    assert sink.types == ["saga.compensated"] and "sold out" in sink.events[0].data["error"]


async def test_a_nested_saga_announces_with_the_run_around_it(flow, shop, sink):
    order = declare(flow, shop)

    @flow.saga
    async def outer() -> None:
        await order(["a"])

    await outer()
    await flow.deliver()
    assert sink.types == ["item.put", "order.placed", "saga.completed"]


async def test_47_a_sink_that_is_down_troubles_no_caller_and_loses_nothing(flow, shop, sink):
    sink.down = True
    assert await declare(flow, shop)(["a"]) == 1
    assert await flow.deliver() == 0
    sink.down = False
    await sink.wait_for("saga.completed")
    assert sink.types == ["item.put", "order.placed", "saga.completed"]


async def test_47_a_batch_whose_delivery_is_not_marked_comes_again_with_the_same_ids(make_flow, sink, monkeypatch):
    await queue(make_flow, acme=3)
    flow = make_flow(sink=sink)

    def fail(tx, events):
        raise JournalError("away")

    with monkeypatch.context() as patch, pytest.raises(JournalError):
        patch.setattr(Transaction, "remove_events", fail)
        await flow.deliver()
    assert [await flow.deliver(), await flow.deliver()] == [3, 0]
    assert sink.batches[0] == sink.batches[1]
    await flow.engine.close()


async def test_48_the_sweeper_sends_batches_of_100_per_tenant_past_a_failing_one(make_flow, sink):
    await queue(make_flow, broken=1100, acme=250, other=1)

    def choosy(events):
        if events[0].tenant == "broken":
            raise ConnectionError
        sink(events)

    async with make_flow(sink=choosy):
        await until(lambda: len(sink.events) == 251)
    batches = [({event.tenant for event in batch}, len(batch)) for batch in sink.batches[:4]]
    assert batches == [({"acme"}, 100), ({"acme"}, 100), ({"acme"}, 50), ({"other"}, 1)]
    async with make_flow(sink=(later := MemorySink())):
        await until(lambda: len(later.events) >= 1100)


class Placed(BaseModel):
    count: int


@pytest.mark.parametrize(
    ("said", "named"),
    [
        (("placed", {"count": "many"}), "count"),
        (("other", {}), "not one of"),
        (("saga.completed", {}), "reserved"),
        ("placed", "must return"),
        (("placed", {"count": "2"}), None),
    ],
)
@pytest.mark.parametrize("by_step", [True, False])
async def test_49_an_invalid_or_reserved_event_fails_the_run(make_flow, shop, sink, said, named, by_step):
    async with make_flow(sink=sink, events={"placed": Placed}) as flow:

        @flow.saga(announce=lambda _: None if by_step else said)
        async def order() -> None:
            await step("a", lambda: shop.put("a"), undo=shop.take, announce=lambda _: said if by_step else None)

        if named is None:
            await order()
            assert (await sink.wait_for("placed")).data == {"count": 2}
        else:
            assert named in str(await failure(order())) and shop.log == ["+a", "-a"]


KEYS = [bytes(range(32)), bytes(range(1, 33))]
SECRETS = [f"whsec_{base64.b64encode(key).decode()}" for key in KEYS]


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append((self.headers, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 204)
            self.send_header("location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/token-in-path"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [500, 307])
async def test_the_webhook_signs_each_event_resumes_after_a_failure_and_logs_no_secret(
    make_flow, receiver, caplog, monkeypatch, status
):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    caplog.set_level(logging.DEBUG)
    await queue(make_flow, acme=3)
    receiver.statuses, webhook = [200, status], Webhook(receiver.url, SECRETS)
    flow = make_flow(sink=webhook)
    assert [await flow.deliver() for _ in range(3)] == [0, 3, 0]
    await flow.engine.close()
    bodies = [json.loads(body) for _, body in receiver.received]
    assert [(body["type"], body["tenant"]) for body in bodies] == [("tick", "acme")] * 3 + [("saga.completed", "acme")]
    assert [body["data"] for body in bodies[:3]] == [0, 1, 1]
    for headers, body in receiver.received:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        digests = [hmac.new(key, signed, hashlib.sha256).digest() for key in KEYS]
        assert headers["webhook-signature"].split() == [f"v1,{base64.b64encode(one).decode()}" for one in digests]
        assert headers["webhook-id"] == json.loads(body)["id"]
        assert abs(int(headers["webhook-timestamp"]) - time.time()) < 300
    assert f"answered {status}" in caplog.text
    assert not any(secret in caplog.text + repr(webhook) for secret in ("token-in-path", SECRETS[0][6:]))


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("hooks.example/x", SECRETS[0]),
        (None, SECRETS[0]),
        *(("https://hooks.example", s) for s in ("hunter2", None, [])),
    ],
)
def test_a_webhook_refuses_a_bad_url_or_secret_without_repeating_it(url, secret):
    with pytest.raises(UsageError) as caught:
        Webhook(url, secret)
    assert "hunter2" not in str(caught.value)
