"""The five tools: their cost, search, paging, and the size of their answers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagaflow_mcp.model import words
from sagaflow_mcp.model.values import encode
from sagaflow_mcp.server.agent_tools import _within_budget


def tokens(reply):
    return len(reply.text) / 4


async def test_together_they_cost_at_most_900_tokens(desk):
    tools = [tool for tool in (await desk.client.list_tools()).tools if tool.name.startswith("saga_")]
    assert [tool.name[5:] for tool in tools] == ["begin", "commit", "undo", "history", "show"]
    assert sum(len(json.dumps(tool.model_dump(by_alias=True, exclude_none=True))) for tool in tools) / 4 <= 900


@pytest.mark.parametrize(
    "query",
    [
        "invoice 4021",
        "what happened to invoice 4021?",
        "Invoices #4021",
        '"4021',
        "invoiceId=4021",
        "what's the status of invoice 4021",
        "didn't you do 4021?",
        "zurich",
        "東京",
        "ann@example.com",
        "receipt-77",
        "winter promotion",
    ],
)
async def test_plain_words_find_arguments_results_and_goals(desk, query):
    @desk.flow.step(undo=lambda: None)
    def bill(invoiceId: int, to: dict[str, str]) -> str:
        return "receipt-77" if to else ""

    await desk.call("bill", invoiceId=40210, to={})
    run = await desk.begin("the winter promotion")
    to = {"city": "Zürich", "office": "東京都", "email": "ann@example.com"}
    step = await desk.call("bill", invoiceId=4021, to=to, saga_run_id=run)
    assert await desk.found(query) == [step.id]


async def test_every_word_must_be_found_and_errors_count(desk, provider):
    await desk.charge(4021)
    provider.refuse("charge")
    refused = await desk.charge(4022)
    assert (await desk.found("4021 4022"), await desk.found("provider said")) == ([], [refused.id])


async def test_no_query_is_a_syntax_error(desk):
    await desk.charge()
    for query in ['"', "a AND", "NEAR(", "x:*", "-", "^", "%_", "'; DROP TABLE saga_step", "\0", "\u0301", "🙂", "½ ²"]:
        assert not (await desk.call("saga_history", query=query)).is_error, query
    assert len(await desk.found()) == 1


@given(st.text(max_size=60))
def test_any_text_is_found_by_itself(text):
    assert set(words.query_words(text)) <= words.record_words({"memo": text})


async def test_a_result_that_comes_later_is_found_too(desk):
    email = await desk.email()
    assert await desk.found("sent") == []
    await desk.flow.approve(email.id, by="reviewer")
    assert await desk.found("sent") == [email.id]


async def test_filters(desk, clock):
    old = await desk.charge()
    clock.advance(hours=3)
    email = await desk.email()
    await desk.call("get_address", customer=1)
    assert await desk.found() == [email.id, old.id]
    assert await desk.found(tool="charge") == await desk.found(until="2h") == [old.id]
    assert await desk.found(status="proposed") == await desk.found(since="2 hours ago") == [email.id]
    assert len(await desk.found(tool="get_address")) == 1


@pytest.mark.parametrize(("limit", "memo"), [(7, ""), (1000, "long " * 2000)], ids=["small pages", "large rows"])
async def test_pages_hold_every_step_once_while_writes_go_on(desk, limit, memo):
    ids = [(await desk.charge(n, memo=memo)).id for n in range(110)]
    seen, cursor = [], None
    while not seen or cursor:
        reply = await desk.call("saga_history", limit=limit, cursor=cursor)
        assert tokens(reply) < 10_000
        seen += [step["step_id"] for step in reply.data["steps"]]
        cursor = reply.data["next_cursor"]
        await desk.charge(-len(seen))
    assert seen == ids[::-1]


@pytest.mark.parametrize("memo", ["x" * 1_000_000, "語" * 100_000, '"\n' * 100_000], ids=["ascii", "wide", "escaped"])
async def test_a_huge_step_is_shown_cut_and_says_so(desk, memo):
    reply = await desk.call("saga_show", id=(await desk.charge(4021, memo=memo)).id)
    assert tokens(reply) < 10_000 and "characters)" in reply.text
    assert reply.data["result"]["invoice"] == 4021


async def test_a_long_run_is_shown_cut_and_the_rest_can_be_reached(desk):
    run = await desk.begin()
    ids = [(await desk.charge(n, memo="long " * 50, saga_run_id=run)).id for n in range(150)]
    reply = await desk.call("saga_show", id=run)
    assert tokens(reply) < 10_000
    assert len(reply.data["steps"]) + reply.data["steps_not_listed"] == 150
    assert await desk.found("settle an account", limit=1) == ids[-1:]


@given(st.integers(0, 3000), st.integers(0, 3000), st.integers(0, 50_000))
def test_any_answer_fits_and_counts_what_it_leaves_out(undone, standing, size):
    answer = {
        "undone": ["s" * 24] * undone,
        "standing": [{"step_id": "s" * 24, "reason": "why"}] * standing,
        "result": {str(n): [n] for n in range(size // 10)},
    }
    fitted = _within_budget(answer)
    assert len(encode(fitted)) / 4 < 10_000
    assert len(fitted["standing"]) + fitted.get("standing_not_listed", 0) == standing
    assert bool(fitted["standing"]) == bool(standing)


async def test_show_gives_everything_about_a_step(desk):
    step = await desk.show((await desk.set("A")).id)
    assert (step["arguments"], step["before"], step["after"]) == ({"customer": 1, "address": "A"}, "old", "A")
    assert [attempt["outcome"] for attempt in step["attempts"]] == ["completed"]


async def test_another_servers_steps_are_only_outlined_and_another_tenants_are_hidden(desk, open_desk):
    step = await desk.charge(memo="private", saga_run_id=await desk.begin("private"))
    other, stranger = await open_desk("other"), await open_desk(tenant="other")
    answers = [await other.ask("saga_history"), await other.show(step.id), await other.show(step.run_id)]
    assert all("charge" in str(answer) and "private" not in str(answer) for answer in answers)
    assert (await stranger.found(), (await stranger.call("saga_show", id=step.id)).outcome) == ([], "not_found")


async def test_ids_sent_as_text_are_understood(desk):
    first, second, third = [(await desk.charge(n)).id for n in range(3)]
    assert (await desk.ask("saga_undo", ids=first))["undone"] == [first]
    assert (await desk.ask("saga_undo", ids=json.dumps([second, third], indent=1)))["undone"] == [third, second]


async def test_a_long_query_does_not_push_steps_off_its_pages(desk):
    query = " ".join(f"{number:02}".ljust(64, "x") for number in range(words.QUERY_WORDS_MAX))
    ids = [(await desk.charge(number, memo=query)).id for number in range(110)]
    seen, cursor = [], None
    while not seen or cursor:
        page = (await desk.call("saga_history", query=query, limit=100, cursor=cursor)).data
        seen, cursor = seen + [step["step_id"] for step in page["steps"]], page["next_cursor"]
    assert seen == ids[::-1]
