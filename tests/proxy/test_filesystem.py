"""The filesystem recipe, against the real server."""

import itertools
import os
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, types

from sagaflow_mcp.engine import file_states, reads, snapshots
from sagaflow_mcp.model.search import Search
from sagaflow_mcp.proxy.server import Proxy
from sagaflow_mcp.proxy.setup import prepare
from sagaflow_mcp.proxy.upstream import Upstream
from tests.proxy.support import SAGAFLOW, Agent, node_server, picture, receipt, text

CONTENTS = {
    "utf8.txt": "grüße x ✓\n".encode(),
    "crlf.txt": b"one x\r\ntwo\r\n",
    "bom.txt": b"\xef\xbb\xbfmarked x\n",
    "latin1.txt": "café x\n".encode("latin-1"),
    "binary.bin": bytes(range(256)),
    "empty.txt": b"",
    "run.sh": b"#!/bin/sh\necho x\n",
    "sub/inner.txt": b"inner x\n",
    "hard1.txt": b"shared x\n",
}
EDIT = [{"oldText": "x", "newText": "yx"}]


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "served"
    (root / "sub").mkdir(parents=True)
    for name, content in CONTENTS.items():
        (root / name).write_bytes(content)
    (root / "run.sh").chmod(0o2755)
    (root / "crlf.txt").chmod(0o600)
    (root / "soft.txt").symlink_to("utf8.txt")
    (root / "softdir").symlink_to("sub")
    os.link(root / "hard1.txt", root / "sub/hard2.txt")
    return root


@pytest.fixture
def server(root):
    return node_server("filesystem", root)


async def test_each_write_to_each_kind_of_file_is_undone_exactly(wrap, root, server):
    (root / "big.txt").write_bytes(b"x\r\n" + b"0123456789" * 524_288)
    original = picture(root)
    async with wrap(server) as agent:
        calls = [("write_file", {"path": "new.txt", "content": "new"}), ("create_directory", {"path": "a/b/c"})]
        calls += [("move_file", {"source": "sub", "destination": "moved"})]
        for name in [*CONTENTS, "big.txt", "soft.txt", "softdir/inner.txt", "sub/hard2.txt"]:
            path = str(root / name)
            calls += [("write_file", {"path": path, "content": "overwritten"})]
            calls += [("move_file", {"source": path, "destination": str(root / "moved")})]
            calls += [("edit_file", {"path": path, "edits": EDIT})] * (name != "empty.txt")
        for tool, arguments in calls:
            step = await agent.do(tool, **arguments)
            assert picture(root) != original, (tool, arguments)
            assert await agent.undo(step) == {"undone": [step], "standing": []}, (tool, arguments)
            assert picture(root) == original, (tool, arguments)


def random_call(chance, root, number):
    names = sorted(picture(root))
    folders = [".", *(name for name in names if (root / name).is_dir())]
    old, new = chance.choice(names), f"{chance.choice(folders)}/new{number}"
    return chance.choice(
        [
            ("write_file", {"path": old, "content": f"x {number}"}),
            ("write_file", {"path": new, "content": f"x {number}\r\n"}),
            ("edit_file", {"path": old, "edits": [{"oldText": "x", "newText": f"{number}x"}]}),
            ("move_file", {"source": old, "destination": new}),
            ("create_directory", {"path": f"{new}/deep"}),
        ]
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("SAGAFLOW_TEST_SEEDS", 3))))
async def test_a_random_saga_with_a_restart_in_it_is_undone_exactly(wrap, root, server, seed):
    chance, original, run, statuses = random.Random(seed), picture(root), None, []
    for _ in range(2):
        async with wrap(server) as agent:
            run = run or (await agent.call("saga_begin", goal="shuffle")).structured_content["run_id"]
            for _ in range(20):
                tool, arguments = random_call(chance, root, len(statuses))
                statuses.append(receipt(await agent.call(tool, **arguments, saga_run_id=run))["status"])
            if len(statuses) > 20:
                assert picture(root) != original
                await agent.undo_all(run)
    assert set(statuses) <= {"completed", "failed"} and statuses.count("completed") >= 15
    assert picture(root) == original


async def test_a_later_edit_is_a_conflict_and_survives(wrap, root, server):
    async with wrap(server) as agent:
        steps = [
            await agent.do("write_file", path="utf8.txt", content="agent"),
            await agent.do("write_file", path="new.txt", content="agent"),
            await agent.do("write_file", path="hard1.txt", content="agent"),
            await agent.do("create_directory", path="a/b"),
            await agent.do("move_file", source="bom.txt", destination="moved.txt"),
            await agent.do("move_file", source="crlf.txt", destination="away.txt"),
        ]
        for name in ("utf8.txt", "new.txt", "sub/hard2.txt", "a/b/mine.txt", "moved.txt", "crlf.txt"):
            (root / name).write_text("person")
        edited = picture(root)
        report = await agent.undo(*steps)
        assert report["undone"] == [] and picture(root) == edited
        assert [one["reason"].split(":")[0] for one in report["standing"]] == ["conflict"] * 6

        await agent.undo_as_person(steps[0], force=True)
        assert (root / "utf8.txt").read_bytes() == CONTENTS["utf8.txt"]
        engine = agent.proxy.engine
        found = await engine.value((await engine.step(steps[0])).detail["undo"]["found"])
        assert await snapshots.pieces_of(engine, found["files"][str(root / "utf8.txt")]["hash"]) == [b"person"]


async def test_a_retry_is_replayed_and_a_miss_changes_nothing(wrap, root, server):
    async with wrap(server) as agent:
        for tool, arguments in [
            ("edit_file", {"path": "utf8.txt", "edits": EDIT}),
            ("write_file", {"path": "new.txt", "content": "one"}),
            ("create_directory", {"path": "a/b"}),
            ("move_file", {"source": "bom.txt", "destination": "a/bom.txt"}),
        ]:
            step = await agent.do(tool, **arguments)
            again = receipt(await agent.call(tool, **arguments))
            assert (again["step_id"], again["replayed"]) == (step, True), tool
        assert "grüße yx ✓" in (root / "utf8.txt").read_text(encoding="utf-8")
        before = picture(root)
        missed = await agent.call("edit_file", path="missing.txt", edits=EDIT)
        assert receipt(missed)["code"] == "refused" and "ENOENT" in text(missed)
        dry = await agent.call("edit_file", path="crlf.txt", edits=EDIT, dryRun=True)
        assert "+one yx" in text(dry) and picture(root) == before
        assert len(await agent.steps()) == 5


async def test_home_and_unicode_forms_resolve_as_the_server_resolves_them(wrap, scratch_home):
    root = scratch_home / "notes"
    root.mkdir()
    (root / unicodedata.normalize("NFD", "café.txt")).write_bytes(b"\xff")
    original = picture(root)
    async with wrap(node_server("filesystem", "~/notes")) as agent:
        step = await agent.do("write_file", path="~/notes/" + unicodedata.normalize("NFC", "café.txt"), content="new")
        assert [path.read_text() for path in root.iterdir()] == ["new"]
        await agent.undo_all(step)
    assert picture(root) == original


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_clients_roots_replace_the_folders(wrap, root, server, tmp_path, mode):
    (project := tmp_path / "my project").mkdir()
    (project / "utf8.txt").write_text("project")

    async def roots(_):
        return types.ListRootsResult(roots=[types.Root(uri=project.as_uri())])

    async with wrap(server, mode=mode, list_roots_callback=roots) as agent:
        step = await agent.do("write_file", path="utf8.txt", content="new")
        assert (project / "utf8.txt").read_text() == "new"
        assert receipt(await agent.call("write_file", path=str(root / "x"), content=""))["code"] == "refused"
    async with wrap(server) as agent:  # as the command line starts it, with no roots
        await agent.undo_all(step)
    assert (project / "utf8.txt").read_text() == "project"
    assert (root / "utf8.txt").read_bytes() == CONTENTS["utf8.txt"]


async def test_nothing_outside_the_served_folders_is_touched(wrap, root, server, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "inner.txt").write_text("new")
    (root / "door").symlink_to(outside)
    original = picture(outside)
    async with wrap(server) as agent:
        for path in ("../outside/inner.txt", "door/inner.txt", str(outside / "inner.txt"), "nul\0"):
            assert receipt(await agent.call("write_file", path=path, content="x"))["code"] == "refused"
        step = await agent.do("write_file", path="sub/inner.txt", content="new")
        (root / "sub").rename(root / "was-sub")
        (root / "sub").symlink_to(outside)
        assert (await agent.undo(step))["undone"] == []
        assert (await agent.undo_as_person(step, force=True))["undone"] == []
    assert picture(outside) == original


async def test_the_journal_its_key_and_the_policy_are_out_of_reach(tmp_path):
    (tmp_path / "own").mkdir()
    journal = tmp_path / "own/journal.db"

    (policy := tmp_path / "policy.toml").write_text("")
    (tmp_path / "alias").symlink_to(f"{journal}.key")
    setup = prepare(node_server("filesystem", tmp_path), policy=policy)
    async with Proxy(setup, journal=journal) as proxy, Client(proxy.server) as client:
        agent = Agent(client)
        await agent.do("write_file", path="own/notes.txt", content="fine")
        for tool, arguments in [
            ("write_file", {"path": "policy.toml", "content": "x"}),
            ("write_file", {"path": f"{journal}-wal", "content": "x"}),
            ("move_file", {"source": "own", "destination": "mine"}),
            ("read_text_file", {"path": "alias"}),
            ("read_multiple_files", {"paths": ["own/notes.txt", str(journal)]}),
        ]:
            result = await agent.call(tool, **arguments)
            assert result.is_error and "sagaflow's own" in text(result), tool
    assert policy.read_text() == ""


async def test_what_cannot_be_kept_waits_for_a_person(wrap, root, server, tmp_path):
    os.link(root / "bom.txt", tmp_path / "elsewhere")
    async with wrap(server, "[limits]\nsnapshot_bytes = 100") as agent:
        assert "hard link" in text(await agent.held("write_file", path="bom.txt", content="x"))
        too_large = await agent.held("write_file", path="binary.bin", content="x")
        assert "limit of 100 bytes" in text(too_large) and (root / "binary.bin").read_bytes() == CONTENTS["binary.bin"]
        step = await agent.approve(too_large)
        assert (step.status, step.undoable, (root / "binary.bin").read_text()) == ("completed", 0, "x")


async def test_an_approved_write_is_still_undoable(wrap, root, server):
    original = picture(root)
    async with wrap(server, "[tools.write_file]\napprove = \"ends_with(args.path, '.bin')\"") as agent:
        step = await agent.approve(await agent.held("write_file", path="binary.bin", content="x"))
        assert (root / "binary.bin").read_text() == "x"
        assert (await agent.undo_as_person(step.id))["undone"] == [step.id]
    assert picture(root) == original


async def test_writes_to_another_machines_files_are_proposals(wrap, root, server):
    async with wrap(server, "local = false") as agent:
        assert "not on this machine" in text(await agent.held("write_file", path="utf8.txt", content="x"))
    assert (root / "utf8.txt").read_bytes() == CONTENTS["utf8.txt"]


async def test_the_command_keeps_files_sealed_and_passes_five_megabytes(root, server, tmp_path):
    journal, secret = tmp_path / "own.db", b"a line that only the old file held"
    (root / "old.txt").write_bytes(secret)
    (root / "big.txt").write_text("0123456789" * 524_288)
    command = [*SAGAFLOW, "wrap", "--journal", str(journal), "--", *server]
    async with Client(StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ))) as client:
        agent = Agent(client)
        step = await agent.do("write_file", path="old.txt", content="new")
        assert len(text(await agent.call("read_text_file", path="big.txt"))) == 5_242_880
        shown = (await agent.call("saga_show", id=step)).structured_content
    assert not any(secret in path.read_bytes() for path in tmp_path.glob("own.db*") if path.is_file())
    kept = shown["before"]["files"][str(root / "old.txt")]["hash"]
    listed = subprocess.check_output([*SAGAFLOW, "show", step, "--journal", journal], text=True)
    assert f"{kept}  {root / 'old.txt'}, before the step" in listed and "structuredContent" not in listed
    subprocess.run([*SAGAFLOW, "snapshot", kept, tmp_path / "out", "--journal", journal], check=True)
    assert Path(tmp_path / "out").read_bytes() == secret


async def test_an_edit_made_while_an_undo_waits_for_the_journal_survives(wrap, root, server, monkeypatch):
    async with wrap(server) as agent:
        journal, path, conflicts = agent.proxy.engine.journal, root / "utf8.txt", 0
        write = journal.write
        for moment in range(100):
            step, writes = await agent.do("write_file", path="utf8.txt", content=f"agent {moment}"), itertools.count()

            def edit_then_write(*args, moment=moment, writes=writes, **options):
                if next(writes) == moment:
                    path.write_text("person")
                return write(*args, **options)

            with monkeypatch.context() as patch:
                patch.setattr(journal, "write", edit_then_write)
                conflicts += len((await agent.undo(step))["standing"])
            if next(writes) <= moment:
                break
            assert path.read_text() == "person", moment
            path.write_text("original")
    assert conflicts >= 3


async def test_a_files_lines_are_not_shown_if_the_policy_calls_them_secret(wrap, root, server):
    async with wrap(server, 'tools.write_file.secrets = "content"') as agent:
        await agent.undo_all(step := await agent.do("write_file", path="new.txt", content="private words"))
        view = (await agent.call("saga_show", id=step)).structured_content
        _, after = await file_states.comparable(agent.proxy.engine, view["before"], view["after"], view["arguments"])
    assert after[str(root / "new.txt")]["size"] == 13 and "private" not in str(after)


async def test_an_edit_sent_again_under_another_spelling_of_its_path_is_made_once(wrap, root, server):
    async with wrap(server) as agent:
        for path in (str(root / "utf8.txt"), "utf8.txt", f"{root}/./utf8.txt"):
            await agent.do("edit_file", path=path, edits=EDIT)
    assert (root / "utf8.txt").read_text(encoding="utf-8") == "grüße yx ✓\n"


@pytest.mark.parametrize("size", [snapshots.PIECE_BYTES - 1, snapshots.PIECE_BYTES, 2 * snapshots.PIECE_BYTES + 1])
async def test_a_large_file_comes_back_whole_or_not_at_all(wrap, root, server, size):
    path, content = root / "large.bin", random.Random(size).randbytes(size)
    path.write_bytes(content)
    async with wrap(server) as agent:
        step = await agent.do("write_file", path=str(path), content="first")
        assert (await agent.undo(step))["undone"] == [step] and path.read_bytes() == content

        step, engine = await agent.do("write_file", path=str(path), content="second"), agent.proxy.engine
        digest, number = snapshots.hash_of(engine, content), size // snapshots.PIECE_BYTES
        last = f"{digest}/{number}" if number else digest
        assert await engine.journal.write(lambda tx: tx.change("DELETE FROM saga_blob WHERE hash = ?", (last,))) == 1
        assert "no longer in the journal" in (await agent.undo(step))["standing"][0]["reason"]
        assert path.read_text() == "second"


@pytest.mark.parametrize(("tool", "content"), [("write_file", {"content": "draft"}), ("create_directory", {})])
async def test_what_was_made_and_then_moved_is_not_undone_by_its_absence(wrap, root, server, tool, content):
    original = picture(root)
    async with wrap(server) as agent:
        made = await agent.do(tool, path="draft", **content)
        moved = await agent.do("move_file", source="draft", destination="final")
        report = await agent.undo(made)
        assert report["undone"] == [] and moved in report["standing"][0]["reason"]
        assert (await agent.undo(made, moved))["undone"] == [moved, made]
    assert picture(root) == original


async def test_an_edit_saved_before_the_upstreams_answer_is_a_conflict(wrap, root, server, monkeypatch):
    path, call = root / "utf8.txt", Upstream.call

    async def slow_to_answer(upstream, tool, *rest):
        result = await call(upstream, tool, *rest)
        if tool == "write_file":
            path.write_text("agent, and then a person")
        return result

    monkeypatch.setattr(Upstream, "call", slow_to_answer)
    async with wrap(server) as agent:
        report = await agent.undo(await agent.do("write_file", path="utf8.txt", content="agent"))
    assert report["standing"][0]["reason"].startswith("conflict") and path.read_text() == "agent, and then a person"


async def test_a_dry_run_keeps_no_password_that_its_write_would_mask(wrap, root, server):
    (root / ".env").write_text("DB_PASSWORD=oldhunter2xyz\n")
    async with wrap(server) as agent:
        edits, engine = [{"oldText": "oldhunter2xyz", "newText": "newhunter2xyz"}], agent.proxy.engine
        assert "newhunter2xyz" in text(await agent.call("edit_file", path=".env", edits=edits, dryRun=True))
        await reads.save(engine)
        [read] = await engine.journal.search(Search(reads=True))
    assert read.tool == "edit_file" and "hunter2" not in read.args


async def test_a_file_that_later_moves_put_in_a_writes_place_is_not_overwritten(wrap, root, server):
    (root / "twin.txt").write_text("same")
    (root / "twin.txt").chmod((root / "utf8.txt").stat().st_mode)
    original = picture(root)
    async with wrap(server) as agent:
        steps = [
            await agent.do("write_file", path="utf8.txt", content="same"),
            await agent.do("move_file", source="utf8.txt", destination="away.txt"),
            await agent.do("move_file", source="twin.txt", destination="utf8.txt"),
        ]
        assert steps[2] in (await agent.undo(steps[0]))["standing"][0]["reason"]
        await agent.undo_all(*steps)
    assert picture(root) == original
