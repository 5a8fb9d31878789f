"""A path that is not in the data must never pass for null."""

import pytest

from sagaflow_mcp.model.errors import CannotUndo
from sagaflow_mcp.proxy import fitting
from sagaflow_mcp.proxy.expressions import evaluate_strictly
from sagaflow_mcp.proxy.server import inspect
from sagaflow_mcp.proxy.setup import prepare
from tests.proxy.support import UNDOABLE, text

SCOPE = {"args": {"id": 1}, "result": {"address": "a", "owner": None, "rows": [{"id": 1, "tag": "x"}, {"id": 2}]}}


@pytest.mark.parametrize(
    "expression",
    [
        "result.adress",
        "result.address.street",
        "result.address[0]",
        "result.address[].id",
        "result.rows[].tga",
        "result.rows[?di == `1`]",
        "{a: result.adress}",
        "length(result.adress)",
        "!(result.adress)",
        "result.owner || result.adress",
        "args.di",
    ],
)
def test_a_missing_path_is_named(expression):
    with pytest.raises(CannotUndo) as error:
        evaluate_strictly(expression, SCOPE)
    assert expression in str(error.value)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("result.owner", None),
        ("result.owner.name", None),
        ("result.rows[?id == `3`] | [0].tag", None),
        ("result.rows[].tag", ["x"]),
        ("sort_by(result.rows, &id)[:1].id", [1]),
        ("result.phone || `null`", None),
        ("args.note", None),
    ],
)
def test_what_is_rightly_absent_is_read(expression, value):
    assert evaluate_strictly(expression, SCOPE, ["note"]) == value


@pytest.mark.parametrize(
    ("select", "undone_with", "named"),
    [("result.pidd", "before", "result.pidd"), ("result.client", "before.nmae", "before.nmae")],
)
async def test_a_misspelt_path_makes_a_proposal(wrap, ledger, select, undone_with, named):
    policy = f"""[tools.open_ticket]
    state = {{ tool = "about", select = "{select}" }}
    undo = {{ tool = "close_ticket", args = {{ id = "{undone_with}" }} }}"""
    async with wrap(ledger.server(), policy) as agent:
        proposal = await agent.held("open_ticket", title="a")
        assert named in text(proposal) and ledger.entries() == []
        step = await agent.approve(proposal)
        assert (await agent.undo(step.id))["undone"] == []
    assert (ledger("opened"), ledger("closed")) == (["a"], [])


async def test_a_misspelt_condition_does_not_skip_the_undo(wrap, ledger):
    policy = '[tools.send_mail]\nundo = { tool = "close_ticket", args = { id = "args.to" }, when = "result.snet" }'
    async with wrap(ledger.server(), policy) as agent:
        report = await agent.undo(await agent.do("send_mail", to="a"))
    assert report["undone"] == [] and "result.snet" in report["standing"][0]["reason"]


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        (UNDOABLE.replace("result.id", "result.idd"), "there is no result.idd. Did you mean 'id'?"),
        (UNDOABLE + "approve = \"args.cents > '50000'\"", "args.cents is of type number"),
        (UNDOABLE + "approve = \"args.urgent == 'true'\"", "goes in backticks"),
    ],
)
async def test_the_schemas_show_it_beforehand(ledger, tmp_path, policy, said):
    (path := tmp_path / "policy.toml").write_text(policy)
    treated = {one.name: one for one in await inspect(prepare(ledger.server(), policy=path))}["open_ticket"]
    assert treated.held and said in treated.problems[0]


def test_a_schema_is_followed_only_as_far_as_it_lists_keys():
    owner = {"anyOf": [{"$ref": "#/$defs/Owner"}, {"type": "null"}]}
    schema = {"properties": {"owner": owner, "extra": {}}, "$defs": {"Owner": {"properties": {"name": {}}}}}
    found = fitting.unknown_paths(["result.owner.name", "result.extra.any", "result.owner.nmae[0]"], "result", schema)
    assert list(found) == ["there is no result.owner.nmae. Did you mean 'name'?"]


async def test_a_null_that_was_there_is_put_back(wrap, ledger):
    policy = """[tools.send_mail]
    state = { tool = "list_tickets", select = "result[?@ == 'other'] | [0]" }
    undo = { tool = "open_ticket", args = { title = "'a'", note = "before" } }"""
    async with wrap(ledger.server(), policy) as agent:
        await agent.undo_all(await agent.do("send_mail", to="a"))
    assert ledger("arguments") == [{"title": "a", "note": None}]
