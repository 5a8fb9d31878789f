import asyncio
import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagaflow_mcp import SagaFlowError
from sagaflow_mcp.model import display
from tests.cli.support import COMMAND, DEADLINE, person, script

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m[bold red]x[/]\u202egpj\u200b\rApproved."


def listed(*args):
    return [step["step_id"] for step in json.loads(script("log", "--json", *args).says(0).raw)["steps"]]


async def test_log_searches_filters_and_pages(desk, do):
    charge, note = await do("charge", invoice=4021, cents=5), await do("write_note", name="a", text="x")
    email = await do("send_email", to="b")
    assert listed() == [email, note, charge]
    assert listed("what", "happened", "to", "invoice", "4021?") == [charge]
    assert listed("--status", "proposed") == [email]
    assert listed("--tool", "write_note", "--since", "1h") == [note]
    assert listed("--until", "1h") == []
    cursor = script("log", "-n", "2").says(0, email, note, "--cursor").text.split()[-1]
    assert listed("--cursor", cursor) == [charge]
    script("log", "--since", "soon").says(1, "'soon' is not a time")


def test_a_mistyped_journal_is_not_an_empty_one(tmp_path):
    script("log", "--journal", str(tmp_path / "typo.db")).says(1, "There is no journal at")
    assert not (tmp_path / "typo.db").exists()


async def test_show_gives_a_diff_and_takes_only_an_unambiguous_prefix(do, folder):
    (folder / "a").write_text("one\ntwo\n")
    first = await do("write_note", name="a", text="one\n2\n")
    second = await do("charge", invoice=1, cents=5, password="hunter2222")
    script("show", first[:-4]).says(0, "- | two", "+ | 2")
    script("show", first[:5]).says(1, "several ids", first[:-2], second[:-2])
    script("show", "r0000").says(1, "not_found")
    shown = script("show", second, "--json").says(0)
    assert json.loads(shown.raw)["arguments"] == {"invoice": 1, "cents": 5, "password": "***"}


async def test_records_never_act_on_the_terminal(desk, do):
    run = (await desk.call("saga_begin", {"goal": HOSTILE})).value["run_id"]
    step = await do("send_email", to=HOSTILE, body=f"a\n{HOSTILE}", saga_run_id=run)
    for args, answers in [(["log"], ""), (["pending"], ""), (["show", run], ""), (["approve", step], "n")]:
        text = person(*args, answers=answers, env={"COLUMNS": "900"}).text
        assert "[bold red]x[/]⟨U+202E⟩gpj⟨U+200B⟩" in text
        assert not set(text) & set("\x1b\x07\x9b\u202e\u200b\r")


async def test_pending_groups_what_waits(do):
    script("pending").says(0, "Nothing needs a person")
    email = await do("send_email", to="b")
    with pytest.raises(SagaFlowError) as unknown:
        await do("charge", invoice=1, cents=-1)
    script("pending").says(0, "Waiting for approval", email, "Outcome unknown", unknown.value.step.id)
    steps = json.loads(script("pending", "--json").raw)["steps"]
    assert [step["status"] for step in steps] == ["proposed", "unknown"]


async def test_follow_prints_new_steps_and_changes(desk, do):
    first = await do("charge", invoice=1, cents=5)
    process = await asyncio.create_subprocess_exec(*COMMAND, "log", "-f", "--json", stdout=asyncio.subprocess.PIPE)

    async def printed(step_id, status):
        async with asyncio.timeout(DEADLINE):
            while (line := json.loads(await process.stdout.readline()))["step_id"] != step_id or line[
                "status"
            ] != status:
                pass

    try:
        await printed(first, "completed")
        await printed(await do("charge", invoice=2, cents=5), "completed")
        await desk.undo(first)
        await printed(first, "undone")
    finally:
        process.terminate()
        await process.wait()


async def test_export_is_whole_masked_and_overwrites_nothing(do, tmp_path):
    await do("write_note", name="a", text="long " * 5000)
    await do("charge", invoice=1, cents=5, password="hunter2222")
    file = tmp_path / "steps.jsonl"
    script("export", "-o", str(file)).says(0, "2 steps")
    charge, note = map(json.loads, file.read_text().splitlines())
    assert (charge["arguments"]["password"], note["arguments"]["text"]) == ("***", "long " * 5000)
    script("export", "-o", str(file), "--tool", "charge").says(1, "File exists")
    assert script("export").raw == file.read_text()


async def test_a_tilde_is_the_home_folder_in_any_path(do):
    await do("write_note", name="a", text="b")
    script("export", "--output=~/steps.jsonl").says(0, "1 step")
    script("backup", "~/copy.db").says(0)
    assert (Path.home() / "steps.jsonl").exists() and (Path.home() / "copy.db").exists()


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        (["log", "--journal", "~nobody-here/x"], 1, "There is no journal"),
        (["serve", "~nobody-here/x.py"], 2, "There is no file"),
        (["wrap", "--config", "~nobody-here/x"], 1, "cannot be read"),
        (["wrap", "--url", "http://["], 1, "cannot be read"),
    ],
)
def test_a_place_that_cannot_exist_gets_a_message(args, status, said):
    assert "Traceback" not in script(*args).says(status, said).text


@pytest.mark.parametrize(("args", "for_typer"), [(["--help"], set()), (["log"], {"pydantic"})])
def test_quick_commands_import_nothing_heavy(args, for_typer):
    imports = script(*args, command=[sys.executable, "-X", "importtime", "-m", "sagaflow_mcp"]).says(0).raw
    modules = {line.split("|")[-1].strip().split(".")[0] for line in imports.splitlines()}
    assert "typer" in modules
    heavy = {"mcp", "pydantic", "rich", "anyio", "cryptography", "psutil", "jinja2", "tomlkit"}
    assert not (modules - for_typer) & heavy


@given(st.text(st.characters()))
def test_visible_text_is_all_printable(text):
    assert display.visible(text).isprintable()


@given(*[st.lists(st.sampled_from("abc "), min_size=2).map("\n".join)] * 2)
def test_a_diff_holds_both_sides(before, after):
    lines = display.diff(before, after, context=1000)
    assert bool(lines) == (before != after)
    for side, other in ((before, "added"), (after, "removed")) if lines else ():
        assert [line.text for line in lines if line.kind != other] == display.value_lines(side)
