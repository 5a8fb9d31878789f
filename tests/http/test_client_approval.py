"""Approval asked for in the agent's client, on both protocol eras."""

import asyncio

import pytest
from mcp import Client
from mcp.server import Server
from mcp.types import ElicitResult, ErrorData, ListToolsResult

from tests.http.support import AUTH, ERAS, agent, receipt, token

EMAIL = {"to": "a@example.com", "body": "Hi"}
YES = ElicitResult(action="accept", content={"approve": True})
both_eras = pytest.mark.parametrize("mode", ERAS)


class Answering:
    def __init__(self, answer, meanwhile=None):
        self.answer, self.meanwhile, self.questions = answer, meanwhile, []

    async def __call__(self, context, params):
        self.questions.append(params)
        if self.meanwhile:
            await self.meanwhile()
        return self.answer


@pytest.fixture
def trusting(shop):
    shop.flow.guarded.gateway.approve_in_client = True
    return shop


@both_eras
async def test_by_default_a_client_that_would_accept_is_not_asked(shop, mode):
    client = Answering(YES)
    async with Client(shop.flow.server, mode=mode, elicitation_callback=client) as one:
        assert receipt(await one.call_tool("send_email", EMAIL))["status"] == "proposed"
    assert (client.questions, shop.effects) == ([], [])


@both_eras
async def test_an_explicit_yes_runs_it_once_and_gives_its_result(trusting, mode):
    client = Answering(YES)
    async with Client(trusting.flow.server, mode=mode, elicitation_callback=client) as one:
        arguments = {"to": "a@example.com", "body": "\u202eHi", "password": "hunter2-planted"}
        first, again = [await one.call_tool("send_email", arguments) for _ in range(2)]
        shown = await trusting.flow.inspect(receipt(first)["step_id"])
    assert (first.content[0].text, receipt(first)["status"], receipt(again)["replayed"]) == ("sent", "completed", True)
    [question] = client.questions
    assert "a@example.com" in question.message and "⟨U+202E⟩Hi" in question.message
    assert "hunter2" not in question.message and question.requested_schema["required"] == ["approve"]
    assert shown["approver"].endswith("(in the client)") and len(trusting.effects) == 1


@both_eras
@pytest.mark.parametrize(
    "answer",
    [
        ElicitResult(action="accept"),
        ElicitResult(action="accept", content={}),
        ElicitResult(action="accept", content={"approve": False}),
        ElicitResult(action="accept", content={"approve": "true"}),
        ElicitResult(action="accept", content={"approve": 1}),
        ElicitResult(action="decline", content={"approve": True}),
        ElicitResult(action="cancel"),
    ],
)
async def test_any_other_answer_leaves_it_pending_and_claims_no_person(trusting, mode, answer):
    client = Answering(answer)
    async with Client(trusting.flow.server, mode=mode, elicitation_callback=client) as one:
        result = await one.call_tool("send_email", EMAIL)
        shown = await trusting.flow.inspect(receipt(result)["step_id"])
        assert (len(client.questions), result.is_error, shown["status"]) == (1, False, "proposed")
        assert "decision" not in shown and trusting.effects == []
        await trusting.flow.approve(shown["step_id"], by="reviewer")
    assert len(trusting.effects) == 1


async def test_a_client_that_fails_or_never_answers_leaves_it_pending(trusting):
    trusting.flow.guarded.gateway.client_approval.answer_seconds = 0.2
    for client in (Answering(ErrorData(code=-32603, message="no")), Answering(YES, asyncio.Event().wait)):
        async with Client(trusting.flow.server, mode="legacy", elicitation_callback=client) as one:
            assert receipt(await one.call_tool("send_email", EMAIL))["status"] == "proposed"
    assert trusting.effects == []


@both_eras
async def test_a_yes_is_only_for_what_was_shown(trusting, mode):
    flow = trusting.flow

    async def change_it():  # an edit that cannot run sends the proposal back, changed
        [step] = (await flow.history())["steps"]
        await flow.approve(step["step_id"], by="reviewer", arguments={"to": 5})

    async with Client(flow.server, mode=mode, elicitation_callback=Answering(YES, change_it)) as one:
        result = await one.call_tool("send_email", EMAIL)
        shown = await flow.inspect(receipt(result)["step_id"])
    assert shown["status"] == "proposed" and "could not start" in shown["proposal"]["why"]
    assert trusting.effects == []


@both_eras
async def test_a_rejection_made_meanwhile_stands(trusting, mode):
    async def reject():
        await trusting.flow.reject((await trusting.flow.history())["steps"][0]["step_id"], by="reviewer")

    async with Client(trusting.flow.server, mode=mode, elicitation_callback=Answering(YES, reject)) as one:
        assert receipt(await one.call_tool("send_email", EMAIL))["code"] == "rejected"
    assert trusting.effects == []


@both_eras
async def test_a_python_saga_is_asked_about_its_irreversible_step(trusting, mode):
    async with Client(trusting.flow.server, mode=mode, elicitation_callback=Answering(YES)) as one:
        assert receipt(await one.call_tool("bill", {"invoice": 7}))["status"] == "completed"
    assert [effect[0] for effect in trusting.effects] == ["charge", "email"]


async def test_what_a_dialog_cannot_show_whole_is_not_asked_there(trusting):
    async with Client(trusting.flow.server, elicitation_callback=Answering(YES)) as one:
        assert receipt(await one.call_tool("send_email", {**EMAIL, "body": "x " * 3000}))["status"] == "proposed"


@pytest.mark.parametrize("low_level", [False, True])
async def test_a_question_takes_one_answer(trusting, low_level):
    guarded = trusting.flow.guarded

    async def call_tool(request, params):
        tool = guarded.find(params.name)
        return await guarded.gateway.write(
            tool.action,
            params.arguments,
            None,
            attach=lambda _: asyncio.sleep(0),
            render=tool.render,
            has_schema=False,
            request=request,
        )

    bare = Server("bare", on_call_tool=call_tool, on_list_tools=lambda *_: asyncio.sleep(0, ListToolsResult(tools=[])))
    async with trusting.flow, Client(bare if low_level else guarded.server, elicitation_callback=Answering(YES)) as one:

        async def send(question=None, answer=YES, **extra):
            if question:
                extra = {"request_state": question.request_state, **extra}
                extra["input_responses"] = dict.fromkeys(question.input_requests, answer)
            return await one.session.call_tool("send_email", EMAIL, allow_input_required=True, **extra)

        declined = await send()
        await send(declined, ElicitResult(action="decline"))
        assert receipt(await send(declined))["status"] == "proposed"
        question = await send(declined, request_state=None)  # an answer to no question is only a new call
        if low_level:
            assert receipt(await send(question, request_state="sagaflow-approval:other"))["code"] == "not_found"
        assert trusting.effects == []
        assert [receipt(await send(question))["replayed"] for _ in range(2)] == [False, True]
    assert len(trusting.effects) == 1


@pytest.mark.parametrize("options", [{"stateless_http": True}, {"json_response": True}])
async def test_a_client_that_cannot_be_asked_gets_the_proposal_at_once(trusting, serve, options):
    trusting.flow.guarded.gateway.client_approval.answer_seconds = 10_000
    url, client = await serve(**options), Answering(YES)
    async with asyncio.timeout(60):
        async with agent(url, mode="legacy", elicitation_callback=client) as one:
            assert receipt(await one.call_tool("send_email", EMAIL))["status"] == "proposed"
        async with agent(url) as one:  # it declares no elicitation
            assert receipt(await one.call_tool("send_email", EMAIL))["status"] == "proposed"
    assert (client.questions, trusting.effects) == ([], [])


@both_eras
async def test_over_http_only_an_approvers_client_is_asked(trusting, serve, mode):
    url = await serve(auth=AUTH)
    for role, status in (("agent", "proposed"), ("approver", "completed")):
        async with agent(url, token("north", role), mode=mode, elicitation_callback=Answering(YES)) as one:
            assert receipt(await one.call_tool("send_email", EMAIL))["status"] == status
    assert len(trusting.effects) == 1
