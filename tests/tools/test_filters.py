"""Filters by server and actor are answered from the search index."""

import sqlite3
from contextlib import closing

import pytest

from sagaflow_mcp.journal import indexing
from sagaflow_mcp.model.search import Search


async def found(flow, query=None, **filters):
    return [step["step_id"] for step in (await flow.history(query, **filters))["steps"]]


async def test_filters_by_server_and_actor_combine_with_the_others(open_desk):
    desk, annex = await open_desk(actor="ana"), await open_desk("annex", actor="bo")
    first, second, held = (await desk.charge()).id, (await annex.charge()).id, (await annex.email()).id
    assert await found(desk.flow, server="desk") == await found(desk.flow, actor="ana") == [first]
    assert await found(desk.flow, server="annex", actor="bo") == [held, second]
    assert await found(desk.flow, "charge", server="annex") == await found(desk.flow, tool="charge", actor="bo")
    assert await found(desk.flow, actor="bo", status="completed") == [second]
    assert await found(desk.flow, actor="bo", status="proposed") == [held]
    for nobody in ({"server": "desk", "actor": "bo"}, {"server": "ana"}, {"actor": "\udcff"}):
        assert await found(desk.flow, **nobody) == []


@pytest.mark.sqlite_only
@pytest.mark.parametrize("only", [{"server": "annex"}, {"actor": "bo"}])
async def test_a_quiet_server_or_actor_is_found_without_going_through_the_steps(desk, journal, only):
    await desk.charge()
    query = desk.flow.engine.journal.driver.index.find(Search(tenant="default", **only))
    with closing(sqlite3.connect(journal)) as connection:
        plan = [row[-1] for row in connection.execute(f"EXPLAIN QUERY PLAN {query.sql}", query.params)]
    assert "SCAN s" not in plan and any("saga_words" in line for line in plan)


async def test_an_index_made_under_other_words_is_built_again(desk):
    charge, held = (await desk.charge()).id, (await desk.email()).id
    journal = desk.flow.engine.journal
    await journal.index()

    def outdate(tx):
        tx.put("DELETE FROM saga_words WHERE rowid = ?", (tx.step(charge).position,))
        tx.put_setting(indexing.INDEXED_UP_TO, None)

    await journal.write(outdate)
    assert await found(desk.flow, server="desk") == [held, charge]


async def test_pages_are_whole_whether_their_steps_are_recent_or_far_back(desk):
    charges = [(await desk.charge(invoice, 77 if invoice in (1, 2, 40, 69) else 99)).id for invoice in range(1, 70)]
    for query, wanted in (("77", [charges[at] for at in (68, 39, 1, 0)]), ("charge", charges[::-1])):
        for limit in (1, 3):
            listed, page = [], {"next_cursor": None}
            while not listed or page["next_cursor"]:
                page = await desk.flow.history(query, limit=limit, cursor=page["next_cursor"])
                listed += [step["step_id"] for step in page["steps"]]
            assert listed == wanted


async def test_a_batch_that_runs_out_of_time_leaves_the_rest_for_the_next(desk, monkeypatch):
    monkeypatch.setattr(indexing, "_BATCH_SECONDS", -1)
    held = [(await desk.email(body)).id for body in ("one", "two")]
    assert await found(desk.flow, server="desk") == held[::-1]
    for step_id in held:
        await desk.flow.reject(step_id, by="reviewer", reason="misspelt")
    charges = [(await desk.charge(invoice)).id for invoice in (1, 2)]
    assert await found(desk.flow, "misspelt") == held[::-1]
    assert await found(desk.flow, server="desk") == (held + charges)[::-1]
