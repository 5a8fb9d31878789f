"""Apart from its promises, the proxy is invisible."""

import asyncio
import json
import os
import socket
import subprocess
from contextlib import suppress

import pytest
from mcp import Client, MCPError, StdioServerParameters, types

from sagaflow_mcp.proxy.policy import SetupError
from tests.proxy.support import FIXTURE, UNDOABLE, receipt, text, until

pytestmark = pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")
eras = pytest.mark.parametrize("mode", ["legacy", "auto"])


async def elicit(*_):
    return types.ElicitResult(action="accept", content={"name": "reviewer"})


async def test_schemas_pass_with_their_references_and_only_the_added_fields(wrap, ledger):
    program, *arguments = ledger.server()
    async with Client(StdioServerParameters(command=program, args=arguments)) as direct:
        own = (await direct.list_tools()).tools + (await direct.list_tools(cursor="more")).tools
    async with wrap(ledger.server(), UNDOABLE) as agent:
        listed = {tool.name: tool for tool in (await agent.client.list_tools()).tools}
        assert agent.client.instructions.startswith("Be brief.") and agent.client.server_info.name == "desk"
    for tool in own:
        added = [] if tool.annotations.read_only_hint else ["saga_run_id", "idempotency_key", "saga_repeat_of"]
        for name in added:
            del listed[tool.name].input_schema["properties"][name]
        if tool.output_schema:
            del listed[tool.name].output_schema["properties"]["sagaflow"]
        assert listed[tool.name].model_dump() == tool.model_dump()


@eras
async def test_structure_images_and_audio_survive_first_calls_and_replays(wrap, ledger, mode):
    async with wrap(ledger.server(), UNDOABLE + "[tools.draw]\napprove = false", mode=mode) as agent:
        for replayed in (False, True):
            opened = await agent.call("open_ticket", title="a")
            assert (opened.structured_content["id"], receipt(opened)["replayed"]) == ("a", replayed)
        for replayed in (False, True):
            drawn = await agent.call("draw")
            assert [(one.type, one.data) for one in drawn.content[:2]] == [
                ("image", "iVBORw0KGgo="),
                ("audio", "UklGRg=="),
            ]
            assert (drawn.content[2].text, receipt(drawn)["replayed"]) == ("x", replayed)
    assert ledger("opened") == ["a"]


@eras
async def test_cancelling_reaches_the_right_read_and_never_loses_a_write(wrap, ledger, mode):
    async with wrap(ledger.server(), UNDOABLE, mode=mode, elicitation_callback=elicit) as agent:
        reads = {label: asyncio.create_task(agent.call("wait", label=label)) for label in "ab"}
        write = asyncio.create_task(agent.call("open_ticket", title="a", fault="slow"))
        await until(lambda: len(ledger("waiting")) == 2 and ledger("began"))
        write.cancel()
        reads["b"].cancel()
        requests = {entry["waiting"]: entry["request"] for entry in ledger.entries() if "waiting" in entry}
        assert await until(lambda: ledger("cancelled")) == [requests["b"]]
        reads["a"].cancel()
        ledger.path.with_suffix(".jsonl.go").touch()
        assert receipt(await agent.call("open_ticket", title="a", fault="slow"))["replayed"]
    assert ledger("opened") == ["a"]


@eras
async def test_a_write_that_asks_for_input_is_one_step(wrap, ledger, mode):
    policy = "[tools.confirm]\napprove = false"
    async with wrap(ledger.server(), policy, mode=mode, elicitation_callback=elicit) as agent:
        await agent.do("confirm")
        assert [step["status"] for step in await agent.steps()] == ["completed"]
    assert ledger("confirmed") == ["reviewer"]


async def test_a_parked_question_is_answered_once_and_only_for_its_own_call(wrap, ledger):
    async with wrap(ledger.server(), "[tools.confirm]\napprove = false", elicitation_callback=elicit) as agent:
        call = agent.client.session.call_tool
        asked = await call("confirm", {}, allow_input_required=True)
        answer = {"request_state": asked.request_state, "input_responses": {"question": await elicit()}}
        with pytest.raises(MCPError, match="another call"):
            await call("send_mail", {"to": "x"}, **answer)
        assert receipt(await call("confirm", {}, **answer))["status"] == "completed"
        with pytest.raises(MCPError, match="was used"):
            await call("confirm", {}, **answer)
    assert ledger("confirmed") == ["reviewer"]


@eras
async def test_a_client_that_cannot_be_asked_gets_its_answer_at_once(wrap, ledger, mode):
    asking = {"approve_in_client": True}
    async with wrap(ledger.server(), "[tools.confirm]\napprove = false", mode=mode, proxy_options=asking) as agent:
        await agent.held("send_mail", to="desk@example.com")
        assert "does not support elicitation" in text(await agent.call("confirm"))
    assert ledger.entries() == []


@eras
@pytest.mark.parametrize("legacy_upstream", ["", "1"])
async def test_everything_else_passes_between_eras(wrap, monkeypatch, mode, legacy_upstream):
    monkeypatch.setenv("LEGACY_ONLY", legacy_upstream)
    logs, progress, notices = [], [], []

    async def sample(*_):
        return types.CreateMessageResult(role="assistant", content=types.TextContent(text="Paris"), model="m")

    async def roots(_):
        return types.ListRootsResult(roots=[types.Root(uri="file:///project")])

    def into(seen):
        async def note(first, *_):
            seen.append(first)

        return note

    callbacks = {"sampling_callback": sample, "list_roots_callback": roots, "elicitation_callback": elicit}
    callbacks |= {"logging_callback": into(logs), "log_level": "info", "message_handler": into(notices)}
    policy = '[tools."*_multi_round"]\nkind = "irreversible"\napprove = false'
    async with wrap(FIXTURE, policy, mode=mode, **callbacks) as agent:
        client = agent.client
        assert agent.proxy.tools["touch"].upstream.modern != bool(legacy_upstream)
        said = text(await agent.call("test_input_required_result_multiple_inputs"))
        assert all(word in said for word in ("reviewer", "Paris", "file:///project"))
        await agent.do("test_input_required_result_multi_round")
        assert len(await agent.steps()) == 1
        assert (await client.get_prompt("test_input_required_result_prompt")).messages[
            0
        ].content.text == "With context."
        assert len((await client.list_prompts()).prompts) == 5
        assert len((await client.list_resources()).resources) == 3
        assert len((await client.list_resource_templates()).resource_templates) == 1
        assert "123" in (await client.read_resource("test://template/123/data")).contents[0].text
        completed = await client.complete(types.PromptReference(name="p"), {"name": "a", "value": "v"})
        assert completed.completion.values == ["p:v"]
        await client.call_tool("test_tool_with_logging", progress_callback=into(progress))
        await until(lambda: len(logs) == len(progress) == 3)

        uri = "test://watched-resource"
        if mode == "legacy":
            await client.subscribe_resource(uri)
            await agent.call("touch")
            await agent.call("test_trigger_prompt_change")
            wanted = {"notifications/resources/updated", "notifications/prompts/list_changed"}
            await until(lambda: wanted <= {notice.method for notice in notices})
        else:
            async with client.listen(tools_list_changed=True, resource_subscriptions=[uri]) as events:
                await agent.call("touch")
                assert (await anext(events)).uri == uri
                await agent.call("test_trigger_tool_change")
                assert type(await anext(events)).__name__ == "ToolsListChanged"


def upstreams(**commands):
    return {name: f"[upstreams.{name}]\ncommand = {json.dumps(command)}\n" for name, command in commands.items()}


async def test_names_never_shadow_one_another(wrap, ledger):
    tables = upstreams(one=ledger.server(), two=ledger.server())
    for command, policy, said in [
        ((), tables["one"] + tables["two"], "one and two both have a tool open_ticket"),
        (ledger.server("clash"), None, "has a tool saga_undo"),
    ]:
        with pytest.raises(SetupError, match=f"{said}.*prefix"):
            async with wrap(command, policy):
                pass
    with pytest.raises(SetupError, match="too long for clients"):
        async with wrap((), upstreams(one=FIXTURE)["one"] + 'prefix = "a_long_prefix_"'):
            pass


async def test_a_saga_spans_upstreams_and_unwinds_in_reverse(wrap, ledger):
    tables = upstreams(one=ledger.server(), two=ledger.server())
    policy = "".join(
        f'{table}prefix = "{name}_"' + UNDOABLE.replace("[tools", f"[upstreams.{name}.tools")
        for name, table in tables.items()
    )
    async with wrap((), policy) as agent:
        run = (await agent.call("saga_begin", goal="both")).structured_content["run_id"]
        await agent.do("one_open_ticket", title="a", saga_run_id=run)
        await agent.do("two_open_ticket", title="b", saga_run_id=run)
        assert "compensated" in text(await agent.call("one_open_ticket", title="c", fault="refuse", saga_run_id=run))
    assert (ledger("opened"), ledger("closed")) == (["a", "b"], ["b", "a"])


async def test_an_http_upstream_gets_its_headers_from_the_environment(wrap, ledger, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    url = f"http://127.0.0.1:{port}/mcp"
    process = subprocess.Popen([*FIXTURE, str(port)], env={**os.environ, "TOKEN": "right-token"})
    try:
        await until(listening)
        monkeypatch.setenv("DESK_TOKEN", "wrong-token")
        with pytest.raises(SetupError, match="did not start") as failure:
            async with wrap(url=url, headers=["Authorization: Bearer ${DESK_TOKEN}"]):
                pass
        assert "wrong-token" not in str(failure.value)
        monkeypatch.setenv("DESK_TOKEN", "right-token")
        policy = upstreams(desk=ledger.server())["desk"] + (
            f'[upstreams.far]\nurl = "{url}"\nprefix = "f_"\nheaders.Authorization = "Bearer ${{DESK_TOKEN}}"\n'
            'tools.test_error_handling = { kind = "irreversible", approve = false }'
        )
        async with wrap((), policy) as agent:
            assert "simple text" in text(await agent.call("f_test_simple_text"))
            assert (await agent.client.get_prompt("f_test_simple_prompt")).messages
            assert receipt(await agent.call("f_test_error_handling"))["code"] == "outcome_unknown"
            process.kill()
            process.wait()
            with pytest.raises(MCPError):
                await agent.call("f_test_simple_text")
            assert text(await agent.call("list_tickets")) == "[]"
            process = subprocess.Popen([*FIXTURE, str(port)])
            await until(listening)
            assert "simple text" in text(await agent.call("f_test_simple_text"))
    finally:
        process.kill()
        process.wait()


async def test_odd_arguments_are_mended_strictly_or_refused_unrecorded(wrap, ledger):
    async with wrap(ledger.server(), UNDOABLE) as agent:
        await agent.do("open_ticket", title="a", cents=None, note=None, urgent="false")
        assert receipt(await agent.call("open_ticket", title="a", note=None))["replayed"]
        for wrong in ({"title": None}, {"title": "b", "urgent": "yes"}, {"title": "b", "password": ["hunter2"]}):
            result = await agent.call("open_ticket", **wrong)
            assert receipt(result)["code"] == "invalid_arguments" and "hunter2" not in text(result)
        assert len(await agent.steps()) == 1
    assert ledger("arguments") == [{"title": "a", "note": None, "urgent": False}]


@eras
async def test_a_proposal_can_be_approved_in_the_client(wrap, ledger, mode):
    async def agree(_, params):
        return types.ElicitResult(action="accept", content=dict.fromkeys(params.requested_schema["required"], True))

    asking = {"approve_in_client": True}
    async with wrap(ledger.server(), mode=mode, proxy_options=asking, elicitation_callback=agree) as agent:
        await agent.do("send_mail", to="desk@example.com")
    assert ledger("send_mail") == [{"to": "desk@example.com"}]
