"""A person at a real terminal, while the server is running."""

import asyncio
import json
import sys

import pytest

from sagaflow_mcp import SagaFlowError
from tests.cli.support import at_terminal, script


async def begin(desk):
    return (await desk.call("saga_begin", {"goal": "settle the account"})).value["run_id"]


async def test_without_a_terminal_nothing_is_decided(desk, do, ledger):
    charge, email = await do("charge", invoice=1, cents=5), await do("send_email", to="a")
    refused = [["approve", email], ["reject", email], ["undo", charge, "--force"], ["resolve", charge, "--applied"]]
    for args in [*refused, ["cancel", charge], ["dismiss", charge], ["resume"], ["prune"], ["accept-key"]]:
        script(*args).says(1, "interactive terminal")
    assert ledger() == ["charge 1"]
    assert (await desk.inspect(email))["status"] == "proposed"


async def test_only_a_yes_approves_and_only_once(do, ledger):
    email = await do("send_email", to="a", body="word " * 500)
    for answer in " n!":
        (await at_terminal("approve", email, answers=answer)).says(1, "word " * 500, "Nothing was changed")
    assert ledger() == []
    (await at_terminal("approve", email[:-2])).says(0, "Done: send_email ran", "sent")
    (await at_terminal("approve", email, answers="")).says(1, "is completed")
    assert ledger() == ["email a x1"]


async def test_edits_are_shown_and_are_what_runs(do, ledger, tmp_path):
    email = await do("send_email", to="a")
    (await at_terminal("approve", email, "--set", "too=b", answers="")).says(2, "Did you mean to?")
    (await at_terminal("approve", email, "--args", '{"to": []}')).says(1, "NOT DONE")
    edit = ["--args", '{"to": "a", "copies": 1}', "--set", "to=7", "--set", "copies=2", "--set", "body=hello"]
    (await at_terminal("approve", email, *edit)).says(0, '+ to: "7"', "+ copies: 2", "had no body")
    editor = tmp_path / "editor.py"
    editor.write_text("import sys\nopen(sys.argv[1], 'w').write('{\"to\": \"edited\"}')")
    other = await do("send_email", to="c")
    (await at_terminal("approve", other, "--edit", env={"EDITOR": f"{sys.executable} {editor}"})).says(0)
    assert ledger() == ["email 7 x2", "email edited x1"]


async def test_an_approval_is_for_what_was_shown(desk, do, ledger, folder):
    law, loop = await do("write_note", name="law", text="new"), asyncio.get_running_loop()

    def becomes_another_proposal():
        (folder / "law").write_text("someone's edit")
        asyncio.run_coroutine_threadsafe(desk.approve(law, by="reviewer"), loop).result()

    (await at_terminal("approve", law, meanwhile=becomes_another_proposal)).says(1, "changed after it was shown")
    assert ledger() == []


async def test_a_refused_approval_is_not_done(do):
    ran = (await at_terminal("approve", await do("send_email", to="nobody"))).says(1, "no such address")
    assert "Done" not in ran.text


async def test_a_sagas_proposal_waits_for_the_commit_and_its_rejection_unwinds(desk, do, ledger):
    run = await begin(desk)
    await do("charge", invoice=1, cents=5, saga_run_id=run)
    email = await do("send_email", to="a", saga_run_id=run)
    (await at_terminal("approve", run)).says(0, "settle the account", '"invoice": 1', "has not run yet")
    (await at_terminal("reject", email, "--reason", "wrong customer")).says(0, "also undoes its saga", "1 step undone")
    assert ledger() == ["charge 1", "refund 1"]
    assert (await desk.inspect(email))["decision"]["reason"] == "wrong customer"


async def test_undo_since_previews_and_lists_what_stands(desk, do, ledger):
    await desk.approve(email := await do("send_email", to="a"), by="reviewer")
    charges = [await do("charge", invoice=invoice, cents=5) for invoice in (1, 2)]
    preview = await asyncio.to_thread(script, "undo", "--since", "5m", "--preview", "--json")
    assert json.loads(preview.says(0).raw)["undone"] == charges[::-1]
    (await at_terminal("undo", "--since", "5m", answers="n")).says(1, "Would be undone (2)", "Would still stand")
    assert len(ledger()) == 3
    (await at_terminal("undo", "--since", "5m")).says(1, "2/2", email, "2 steps undone, 1 still standing")
    assert ledger()[3:] == ["refund 2", "refund 1"]
    (await at_terminal("undo", *charges, answers="")).says(0, "undone already")
    script("undo").says(2, "Name what to undo")


async def test_undo_since_stops_an_open_saga_and_withdraws_proposals(desk, do, ledger):
    await do("send_email", to="b")
    run = await begin(desk)
    await do("charge", invoice=1, cents=5, saga_run_id=run)
    email = await do("send_email", to="a", saga_run_id=run)
    (await at_terminal("undo", "--since", "5m")).says(0, "stops 1 open saga", "1 step undone, 2 withdrawn")
    assert (await desk.inspect(email))["status"] == "withdrawn"


async def test_a_later_edit_is_overwritten_only_by_force(do, folder):
    (folder / "a").write_text("first")
    step = await do("write_note", name="a", text="second")
    (folder / "a").write_text("mine")
    (await at_terminal("undo", step)).says(1, "conflict", "--force")
    assert (folder / "a").read_text() == "mine"
    script("pending").says(0, "Changed since")
    (await at_terminal("dismiss", step)).says(0, '+ "mine"')
    script("pending").says(0, "Nothing needs")
    (await at_terminal("undo", step, "--force")).says(0, "FORCED", "Done")
    assert (folder / "a").read_text() == "first"


async def test_resolve_with_a_result_makes_it_undoable(desk, do, ledger):
    with pytest.raises(SagaFlowError) as unknown:
        await do("charge", invoice=7, cents=-1)
    step = unknown.value.step.id
    script("resolve", step).says(2, "--applied")
    (await at_terminal("resolve", step, "--applied", "--result", "8")).says(0, "the bank hung up", "is completed")
    (await at_terminal("resolve", step, "--applied", "--result", "7")).says(0, "undo will act on\n  7")
    await desk.undo(step)
    assert ledger() == ["charge 7", "refund 7"]


async def test_cancel(desk, do, ledger):
    run = await begin(desk)
    await do("charge", invoice=1, cents=5, saga_run_id=run)
    (await at_terminal("cancel", run)).says(0, "ended cancelled")
    (await at_terminal("cancel", run, answers="")).says(1, "not going forward")
    assert ledger() == ["charge 1", "refund 1"]


async def test_a_pause_holds_even_approved_writes(do, ledger):
    email = await do("send_email", to="a")
    script("pause").says(0)
    with pytest.raises(SagaFlowError, match="paused"):
        await do("charge", invoice=1, cents=5)
    (await at_terminal("approve", email)).says(3, "NOT FINISHED", "paused")
    assert ledger() == []
    (await at_terminal("resume")).says(0)
    await do("charge", invoice=1, cents=5)


async def test_dismissing_a_conflict_says_nothing_about_a_later_undo(desk, do, folder):
    step, loop = await do("write_note", name="a", text="second"), asyncio.get_running_loop()
    (folder / "a").write_text("mine")
    await desk.undo(step)

    def another_undo_ends_in_doubt():
        (folder / "ledger").unlink()
        (folder / "ledger").mkdir()
        undoing = desk.undo(step, by="colleague", force=True)
        asyncio.run_coroutine_threadsafe(undoing, loop).result()
        (folder / "a").write_text("mine again")
        asyncio.run_coroutine_threadsafe(desk.undo(step), loop).result()

    (await at_terminal("dismiss", step, meanwhile=another_undo_ends_in_doubt)).says(1, "Look again")
    assert (await desk.inspect(step))["status"] == "undo_failed"


@pytest.mark.parametrize("edit", [("--args", '{"to": "a", "to": "b"}'), ("--set", "copies=1e999")])
async def test_an_edit_that_could_be_read_two_ways_is_refused(do, edit):
    email = await do("send_email", to="a", copies=2)
    (await at_terminal("approve", email, *edit, answers="")).says(2, "must be JSON")
