"""Mistakes fail at decoration and name the fix. Existing servers, contexts, lifespans and resolvers keep working."""

from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.types import ElicitResult, ToolAnnotations
from pydantic import BaseModel

from sagaflow_mcp import SagaFlow, SagaFlowError, UsageError, current_step


@pytest.fixture
def flow(journal):
    return SagaFlow("desk", journal=journal)


def pay(invoice: int) -> int:
    return invoice


def nothing():
    pass


def generator(result):
    yield


def test_a_step_needs_an_undo(flow):
    for decorate in (lambda: flow.step(pay), lambda: flow.step()(pay)):
        with pytest.raises(UsageError, match=r"undo=.*flow\.irreversible"):
            decorate()


@pytest.mark.parametrize("option", ["state", "check", "preview", "resource", "key", "approve"])
def test_a_hook_can_name_only_the_tools_arguments(flow, option):
    with pytest.raises(UsageError, match=rf"{option}.*'customer'.*\(invoice\)"):
        flow.step(undo=nothing, **{option: lambda customer: 1})(pay)
    flow.step(undo=nothing)(pay)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("resource", "customer:{customer}"),
        ("key", "invoice_id"),
        ("undo", lambda invoice, cents: None),
        ("undo", "refund"),
        ("undo", generator),
        ("refusals", "SoldOut"),
        ("timeout", 0),
        ("approve", "yes"),
        ("idempotent", "false"),
        ("retry_safe", lambda: False),
        ("undo_retry_safe", "no"),
        ("retry", "3"),
        ("idempotant", True),
    ],
)
def test_a_mistaken_option_fails_at_decoration(flow, option, value):
    with pytest.raises(UsageError, match=option):
        flow.step(**{"undo": nothing, option: value})(pay)


def test_names_cannot_clash(flow):
    flow.irreversible(pay)
    with pytest.raises(UsageError, match="name="):
        flow.read(name="pay")(nothing)
    with pytest.raises(UsageError, match="reserved"):
        flow.read(name="saga_undo")(nothing)
    with pytest.raises(UsageError, match="Rename"):
        flow.irreversible(name="other")(lambda saga_run_id: None)


def test_a_generator_cannot_be_a_write(flow):
    with pytest.raises(UsageError, match="yield"):
        flow.irreversible(generator)


def test_a_server_is_guarded_once_and_cannot_shadow_the_agents_tools(flow, journal):
    with pytest.raises(UsageError, match="already guarded"):
        SagaFlow("again", server=flow.server, journal=journal)
    server = MCPServer("own")
    server.add_tool(nothing, name="saga_show")
    with pytest.raises(UsageError, match="saga_show"):
        SagaFlow("own", server=server, journal=journal)


async def test_called_directly_it_is_the_plain_function(flow):
    plain = flow.irreversible(pay)
    assert (plain(3), (await flow.history())["steps"]) == (3, [])
    await flow.worker.close()


async def test_a_tool_that_is_not_exposed_cannot_be_called(desk):
    desk.flow.step(undo=nothing, expose=False)(pay)
    assert "pay" not in [tool.name for tool in (await desk.client.list_tools()).tools]
    assert "Unknown tool" in (await desk.call("pay", invoice=1)).text
    with pytest.raises(SagaFlowError, match="not_found"):
        await desk.flow.call("pay", {"invoice": 1})


async def test_flow_call_is_the_guarded_call(desk, provider):
    with desk.flow.scope(actor="script"):
        first, again = [await desk.flow.call("charge", {"invoice": 7, "cents": 1}) for _ in range(2)]
        assert (first.replayed, again.replayed, again.value.invoice) == (False, True, 7)
        assert (await desk.flow.call("send_email", {"body": "x"})).status == "proposed"
        assert (await desk.flow.call("saga_undo", {"ids": [first.step_id]})).value["undone"] == [first.step_id]
    assert [entry[0] for entry in provider.ledger] == ["charge", "refund"]


async def test_an_adopted_server_keeps_what_it_had_and_holds_unclassified_tools(connect, journal):
    server, ran = MCPServer("own", instructions="Be brief."), []
    server.add_tool(lambda: "seen", name="look", annotations=ToolAnnotations(read_only_hint=True))
    server.add_tool(lambda: ran.append("early"), name="early")
    server.add_tool(pay, description="Pays.")
    server.resource("desk://hours", name="hours")(lambda: "nine to five")
    flow = SagaFlow("own", server=server, journal=journal)
    flow.step(undo=nothing)(pay)
    desk = await connect(flow)
    server.add_tool(lambda: ran.append("late"), name="late")

    assert desk.client.instructions.startswith("Be brief.") and "saga_undo" in desk.client.instructions
    assert (await desk.client.read_resource("desk://hours")).contents[0].text == "nine to five"
    assert {tool.name: tool.description for tool in (await desk.client.list_tools()).tools}["pay"] == "Pays."
    assert ((await desk.call("look")).text, (await desk.call("pay", invoice=1)).outcome) == ("seen", "completed")
    early, late = await desk.call("early"), await desk.call("late")
    assert (early.outcome, late.outcome, ran) == ("proposed", "proposed", [])
    await flow.approve(late.id, by="reviewer")
    assert ran == ["late"]


async def test_a_tool_gets_its_context_and_its_undo_gets_the_lifespan(connect, journal):
    seen, progress = [], []

    @asynccontextmanager
    async def lifespan(_):
        yield {"database": "open"}

    flow = SagaFlow("own", server=MCPServer("own", lifespan=lifespan), journal=journal)

    @flow.step(undo=lambda: seen.append(current_step().context))
    async def work(ctx: Context) -> None:
        await ctx.report_progress(1, 2)
        seen.append(ctx.request_context.lifespan_context)

    async def on_progress(done, total, message):
        progress.append(done)

    desk = await connect(flow)
    await desk.client.call_tool("work", {}, progress_callback=on_progress)
    await desk.undo(*await desk.found())
    assert (seen, progress) == ([{"database": "open"}] * 2, [1])


class Signature(BaseModel):
    initials: str


def ask_for_signature():
    return Elicit("Initials?", Signature)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_resolver_can_ask_the_client_and_the_write_is_one_step(flow, connect, mode):
    signed = []

    @flow.step(undo=nothing)
    def sign(page: int, signature: Annotated[Signature, Resolve(ask_for_signature)]) -> None:
        signed.append(signature.initials)

    async def answer(*_):
        return ElicitResult(action="accept", content={"initials": "XY"})

    desk = await connect(flow, mode=mode, elicitation_callback=answer)
    assert [(await desk.call("sign", page=1)).outcome for _ in range(2)] == ["completed", "replayed"]
    assert (signed, len(await desk.found())) == (["XY"], 1)


def find_account(invoice: int):
    return f"account of {invoice}"


async def test_an_approved_call_still_gets_what_its_resolver_gives(desk):
    closed = []

    @desk.flow.irreversible
    def close(invoice: int, account: Annotated[str, Resolve(find_account)]) -> None:
        closed.append(account)

    step = await desk.flow.approve((await desk.call("close", invoice=7)).id, by="reviewer")
    assert (step["status"], closed) == ("completed", ["account of 7"])


async def test_an_approved_call_that_must_ask_a_client_fails_without_running(flow, connect):
    signed = []

    @flow.irreversible
    def sign(signature: Annotated[Signature, Resolve(ask_for_signature)]) -> None:
        signed.append(signature)

    await connect(flow)
    step = await flow.approve((await flow.call("sign")).step_id, by="reviewer")
    assert (step["status"], signed) == ("failed", []) and "no client" in step["error"]


async def test_parameters_that_the_sdk_renames_reach_the_tool_and_its_hooks(desk):
    seen = []

    @desk.flow.step(undo=nothing, approve=lambda schema: schema == "held", resource="{schema}")
    def migrate(schema: str, json: int = 1) -> None:
        seen.append((schema, json))

    await desk.call("migrate", schema="free")
    await desk.flow.approve((await desk.call("migrate", schema="held", json=2)).id, by="reviewer")
    assert seen == [("free", 1), ("held", 2)]
