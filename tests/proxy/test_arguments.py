"""A policy judges a call's arguments as the upstream will read them."""

import pytest

from tests.proxy.support import UNDOABLE, receipt


async def test_an_argument_that_is_left_out_is_its_default(wrap, ledger):
    policy = """[tools.open_ticket]
    approve = "args.urgent == `false`"
    undo = { tool = "close_ticket", args = { id = "args.title" }, when = "args.urgent == `false`" }"""
    async with wrap(ledger.server(), policy) as agent:
        step = await agent.approve(await agent.held("open_ticket", title="a"))
        await agent.undo_as_person(step.id)
    assert (ledger("arguments"), ledger("closed")) == ([{"title": "a"}], ["a"])


@pytest.mark.parametrize(
    ("read_when", "arguments", "status"),
    [
        ("args.urgent != `true`", {"urgent": "true"}, "completed"),
        ("args.urgent != `true`", {"urgent": 1}, "failed"),
        ("args.urgent != `false`", {}, "completed"),
        ("length(args.note) > `0`", {}, "completed"),
    ],
)
async def test_a_write_never_passes_for_a_read(wrap, ledger, read_when, arguments, status):
    async with wrap(ledger.server(), f'{UNDOABLE}read_when = "{read_when}"') as agent:
        result = await agent.call("open_ticket", title="a", **arguments)
    assert not result.is_error if status == "completed" else receipt(result)["code"] == "invalid_arguments"
    assert ledger("opened") == ["a"] * (receipt(result)["status"] == "completed")


async def test_a_read_is_sent_as_it_was_judged(wrap, ledger):
    async with wrap(ledger.server(), f'{UNDOABLE}read_when = "args.urgent == `false`"') as agent:
        await agent.call("open_ticket", title="a", urgent="false", saga_run_id="any")
        assert await agent.steps() == []
    assert ledger("arguments") == [{"title": "a", "urgent": False}]
