"""What a write returns, to clients of both protocol eras and over both transports."""

import json
import socket
import subprocess
from contextlib import asynccontextmanager
from typing import Any

import jsonschema
import pytest
from mcp import Client
from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from pydantic import BaseModel, ConfigDict

from sagaflow_mcp.server.schemas import with_receipt
from tests.tools.kit import Agent, until


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    children: list[Tree]


class Clashing(BaseModel):
    sagaflow: int


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, 5),
        (str, "done"),
        (None, None),
        (list[int], [1, 2]),
        (dict, {"a": 1}),
        (dict[str, int], {"a": 1}),
        (dict[str, Any], {}),
        (Tree, Tree(children=[Tree(children=[])])),
        (Tree | None, None),
        (Clashing, Clashing(sagaflow=1)),
        (Image, Image(data=b"\x89PNG", format="png")),
    ],
)
async def test_the_result_is_the_sdks_own_plus_a_receipt(open_desk, mode, annotation, value):
    desk, bare = await open_desk(client={"mode": mode}), MCPServer("bare")

    def tool(held: bool = False) -> annotation:
        return value

    bare.add_tool(tool)
    desk.flow.step(undo=lambda: None, approve=lambda held: held)(tool)
    own = await bare.call_tool("tool", {})
    for replayed in (False, True):
        reply = await desk.call("tool")
        receipt = {"step_id": reply.id, "run_id": reply.run_id, "status": "completed", "undoable": True}
        assert reply.receipt == {**receipt, "replayed": replayed}
        assert reply.result.content[:-1] == own.content
        assert json.loads(reply.result.content[-1].text.rpartition("sagaflow: ")[2]) == reply.receipt
        if own.structured_content is None:
            assert reply.data is None
        else:
            assert reply.data == {"sagaflow": reply.data["sagaflow"], **own.structured_content}
            assert annotation is Clashing or reply.data["sagaflow"].items() >= reply.receipt.items()
    assert (await desk.call("tool", held=True)).outcome == "proposed"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False},
        {"$ref": "#/$defs/N", "$defs": {"N": {"type": "object", "properties": {"n": {"type": "integer"}}}}},
        {"type": "object", "maxProperties": 1, "properties": {"n": {"type": "integer"}, "more": {"$ref": "#"}}},
    ],
)
def test_a_widened_schema_admits_receipts_and_still_checks_results(schema):
    fits = jsonschema.Draft202012Validator(with_receipt(schema)).is_valid
    assert fits({"n": 1}) and fits({"n": 1, "sagaflow": {}}) and fits({"sagaflow": {}})
    assert not fits({"n": "one"})


async def test_writes_gain_three_optional_arguments_and_reads_are_untouched(desk):
    tools = {tool.name: tool for tool in (await desk.client.list_tools()).tools}
    schema = tools["charge"].input_schema
    assert list(schema["properties"])[3:] == ["saga_run_id", "idempotency_key", "saga_repeat_of"]
    assert schema["required"] == ["invoice", "cents"]
    assert list(tools["get_address"].input_schema["properties"]) == ["customer"]
    assert tools["get_address"].annotations.read_only_hint and tools["send_email"].annotations.destructive_hint
    assert (await desk.call("get_address", customer=1)).data == {"result": "old"}


async def test_an_error_is_text_only_with_its_receipt_in_meta(desk, provider):
    provider.refuse("charge")
    reply = await desk.charge()
    assert (reply.outcome, reply.data, reply.receipt["status"]) == ("refused", None, "failed")
    assert "the provider said no" in reply.text


@asynccontextmanager
async def over_http(served, mode):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*served.command, str(port)]) as server:
        try:
            await until(listening, 90)
            async with Client(f"http://127.0.0.1:{port}/mcp", mode=mode) as client:
                yield client
        finally:
            server.kill()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_whole_session(served, transport, mode):
    async with served.client(mode=mode) if transport == "stdio" else over_http(served, mode) as client:
        assert (client.protocol_version >= "2026") == (mode == "auto")
        assert "proposed" in client.instructions
        agent = Agent(client)
        replies = [await agent.charge(4021), await agent.charge(4021), await agent.charge(cents=0), await agent.email()]
        assert [reply.outcome for reply in replies] == ["completed", "replayed", "refused", "proposed"]
        assert await agent.found("invoice 4021") == (await agent.undo(replies[0].id))["undone"] == [replies[0].id]
        keyed = [await agent.charge(2, meta={"sagaflow/idempotency-key": key}) for key in "aab"]
        assert [reply.outcome for reply in keyed] == ["completed", "replayed", "completed"]
    assert served.ledger == ["charge 4021", "refund 4021", "charge 2", "charge 2"]
