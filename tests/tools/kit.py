"""A provider that keeps its own ledger, a guarded desk in front of it, and an agent that calls the desk."""

import asyncio
import inspect
from collections import defaultdict

from pydantic import BaseModel

from sagaflow_mcp import Refused, current_step


class Charge(BaseModel):
    number: int
    invoice: int
    cents: int


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not (value := await found if inspect.isawaitable(found := condition()) else found):
            await asyncio.sleep(0.01)
    return value


class Gate:
    """Holds a provider's call until the test opens it."""

    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    async def __call__(self):
        self.reached.set()
        await self.opened.wait()


class Provider:
    def __init__(self):
        self.ledger = []
        self.addresses = defaultdict(lambda: "old")
        self.keys = []
        self.gates = []
        # What the next calls of an operation meet, before or after their effect: an exception, a gate or None.
        self.before, self.after = defaultdict(list), defaultdict(list)

    def count(self, operation):
        return sum(entry[0] == operation for entry in self.ledger)

    def refuse(self, operation, times=1):
        self.before[operation] += [Refused("the provider said no") for _ in range(times)]

    def lose_request(self, operation, times=1):
        self.before[operation] += [ConnectionError("the request was lost") for _ in range(times)]

    def lose_reply(self, operation):
        self.after[operation].append(ConnectionError("the reply was lost"))

    def hold(self, operation, *, after_effect=False):
        self.gates.append(gate := Gate())
        (self.after if after_effect else self.before)[operation].append(gate)
        return gate

    async def _meet(self, script):
        event = script.pop(0) if script else None
        if isinstance(event, Exception):
            raise event
        if event is not None:
            await event()

    async def do(self, operation, *details, honour_key=False):
        key = current_step().idempotency_key
        await self._meet(self.before[operation])
        if not (honour_key and key in self.keys):
            self.ledger.append((operation, *details))
            if operation in ("set", "put_back"):
                self.addresses[details[0]] = details[1]
        self.keys.append(key)
        await self._meet(self.after[operation])

    def find_charge(self, invoice, cents):
        if ("charge", invoice, cents) not in self.ledger:
            raise Refused("the provider has no such charge")
        return Charge(number=self.count("charge"), invoice=invoice, cents=cents)


class Reply:
    def __init__(self, result):
        self.result, self.is_error, self.data = result, result.is_error, result.structured_content
        self.text = "\n".join(block.text for block in result.content if block.type == "text")
        self.receipt = (result.meta or {}).get("sagaflow/receipt", {})
        self.id, self.run_id = self.receipt.get("step_id"), self.receipt.get("run_id")

    @property
    def outcome(self):
        """The error's code, else "replayed" for an earlier result, else the step's status."""
        if self.is_error:
            assert self.text.startswith(self.receipt["code"] + ": ")
            return self.receipt["code"]
        status = self.receipt["status"]
        return "replayed" if status == "completed" and self.receipt["replayed"] else status

    def __repr__(self):
        return f"Reply({self.text!r})"


class Agent:
    def __init__(self, client):
        self.client = client

    async def call(self, tool, /, meta=None, **arguments):
        return Reply(await self.client.call_tool(tool, arguments, meta=meta))

    async def ask(self, tool, /, **arguments):
        reply = await self.call(tool, **arguments)
        assert not reply.is_error, reply
        return reply.data

    async def charge(self, invoice=1, cents=100, **more):
        return await self.call("charge", invoice=invoice, cents=cents, **more)

    async def set(self, address, customer=1, **more):
        return await self.call("set_address", customer=customer, address=address, **more)

    async def email(self, body="hello", **more):
        return await self.call("send_email", body=body, **more)

    async def begin(self, goal="settle an account", **more):
        return (await self.ask("saga_begin", goal=goal, **more))["run_id"]

    async def undo(self, *ids, **more):
        return await self.ask("saga_undo", ids=list(ids), **more)

    async def show(self, id):
        return await self.ask("saga_show", id=id)

    async def status(self, id):
        return (await self.show(id))["status"]

    async def reaches(self, id, status):
        async def reached():
            return await self.status(id) == status

        await until(reached)

    async def found(self, query=None, **filters):
        return [step["step_id"] for step in (await self.ask("saga_history", query=query, **filters))["steps"]]


class Desk(Agent):
    """A flow, and a client connected to it."""

    def __init__(self, flow, client, disconnect):
        super().__init__(client)
        self.flow, self.close = flow, disconnect


def add_tools(flow, provider, charge=None, address=None, email=None):
    """The desk's three writes. Each dict is laid over that tool's options."""
    charging = charge or {}

    async def refund(made: Charge):
        await provider.do("refund", made.invoice, made.cents, honour_key=charging.get("undo_retry_safe"))

    async def put_back():
        step = current_step()
        await provider.do("put_back", step.args["customer"], step.before)

    async def read_address(customer):
        return provider.addresses[customer]

    @flow.step(**{"undo": refund, "name": "charge", **charging})
    async def make_charge(invoice: int, cents: int, memo: str = "") -> Charge:
        await provider.do("charge", invoice, cents, honour_key=charging.get("retry_safe"))
        return Charge(number=provider.count("charge"), invoice=invoice, cents=cents)

    addressing = {"state": read_address, "resource": "customer:{customer}", "idempotent": True, **(address or {})}

    @flow.step(undo=put_back, **addressing)
    async def set_address(customer: int, address: str) -> None:
        await provider.do("set", customer, address)

    @flow.irreversible(**email or {})
    async def send_email(body: str) -> str:
        await provider.do("email", body)
        return "sent"

    @flow.read
    async def get_address(customer: int) -> str:
        return provider.addresses[customer]


def standing(report):
    return {one["step_id"]: one["reason"] for one in report["standing"]}
