"""The memory and git recipes, against the real servers."""

import asyncio
import json
import random
import subprocess
from functools import partial

import pytest

from sagaflow_mcp.proxy.expressions import evaluate_strictly, unordered
from sagaflow_mcp.proxy.treatment import recipes
from tests.proxy.support import git_server, node_server, receipt, text


@pytest.fixture
def graph(tmp_path, monkeypatch):
    """The server's own file, order aside."""
    path = tmp_path / "memory.jsonl"
    path.touch()
    monkeypatch.setenv("MEMORY_FILE_PATH", str(path))
    return lambda: unordered([json.loads(line) for line in path.read_text().splitlines()])


def entity(name, *observations):
    return {"name": name, "entityType": "thing", "observations": list(observations)}


def relation(start, end):
    return {"from": start, "to": end, "relationType": "knows"}


async def test_twenty_parallel_creates_all_persist_and_are_undone(wrap, graph):
    async with wrap(node_server("memory")) as agent:
        steps = await asyncio.gather(*(agent.do("create_entities", entities=[entity(f"e{n}")]) for n in range(20)))
        assert len(graph()) == 20
        await agent.undo_all(*steps)
    assert graph() == []


async def test_cascaded_relations_come_back_and_later_ones_are_a_conflict(wrap, graph):
    async with wrap(node_server("memory")) as agent:
        created = await agent.do("create_entities", entities=[entity("a", "one"), entity("b")])
        await agent.do("create_relations", relations=[relation("a", "b"), relation("b", "a"), relation("b", "c")])
        whole = graph()
        deleted = await agent.do("delete_entities", entityNames=["a", "c"])
        assert len(graph()) == 1
        await agent.undo_all(deleted)
        assert graph() == whole
        assert "conflict" in (await agent.undo(created))["standing"][0]["reason"]
        assert graph() == whole


async def test_random_writes_are_each_undone_exactly(wrap, graph):
    chance, trail = random.Random(1), []

    def some(pool):
        return chance.choices(pool, k=chance.randint(1, 3))

    async with wrap(node_server("memory")) as agent:
        for number in range(60):
            names = sorted(set(some("abcde")))
            relations = [relation(name, chance.choice("abc")) for name in names]
            tool, arguments = [
                ("create_entities", {"entities": [entity(name, *some("xyz")) for name in names]}),
                ("create_relations", {"relations": relations}),
                ("add_observations", {"observations": [{"entityName": names[0], "contents": some("wxyz")}]}),
                ("delete_observations", {"deletions": [{"entityName": n, "observations": some("xyz")} for n in names]}),
                ("delete_relations", {"relations": relations}),
                ("delete_entities", {"entityNames": names[:1]}),
            ][number % 6]
            before = graph()
            answer = await agent.client.call_tool(tool, arguments, meta={"sagaflow/idempotency-key": str(number)})
            assert receipt(answer)["status"] in ("completed", "failed"), text(answer)
            if not answer.is_error:
                trail.append((tool, receipt(answer)["step_id"], before, graph() != before))
        assert len({tool for tool, *_, changed in trail if changed}) == 6
        for tool, step, before, _ in reversed(trail):
            await agent.undo_all(step)
            assert graph() == before, tool


def test_the_type_that_earlier_releases_add_does_not_hide_a_relation():
    scope = {"args": {"relations": [relation("a", "b")]}}
    scope["result"] = {"entities": [], "relations": [{"type": "relation", **relation("a", "b")}]}
    for tool in ("create_relations", "delete_relations"):
        assert evaluate_strictly(recipes()["memory"].tools[tool].state[0].select, scope) == [relation("a", "b")]


def git_in(repo, *words):
    identity = ["-c", "user.name=tester", "-c", "user.email=tester@example.com"]
    return subprocess.run(["git", *identity, *words], cwd=repo, check=True, capture_output=True, text=True).stdout


async def test_git_undoes_what_is_exact_and_proposes_the_rest(wrap, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    git = partial(git_in, repo)
    git("init", "-b", "main")
    for name in "abc":
        (repo / name).write_text(name)
    at = {"repo_path": str(repo)}
    async with wrap(git_server()) as agent:
        await agent.held("git_add", **at, files=["c"])  # with no commit yet, there is nothing to reset to
        git("commit", "--allow-empty", "-m", "first")
        git("branch", "side")
        status = git("status", "-sb")
        added = await agent.do("git_add", **at, files=["a"])
        assert "staged already" in text(await agent.held("git_add", **at, files=["b"]))
        switched = await agent.do("git_checkout", **at, branch_name="side")
        assert git("status", "-sb").startswith("## side\nA  a")
        await agent.undo_all(added, switched)
        assert git("status", "-sb") == status

        await agent.held("git_checkout", **at, branch_name=git("rev-parse", "HEAD").strip())
        await agent.held("git_commit", **at, message="second")
        await agent.held("git_create_branch", **at, branch_name="new")
        await agent.held("git_reset", **at)
        assert git("status", "-sb") == status

        added = await agent.do("git_add", **at, files=["a", "b"])
        git("commit", "-m", "by a person")
        assert "conflict" in (await agent.undo(added))["standing"][0]["reason"]


@pytest.mark.parametrize("setting", [("color.ui", "always"), ("diff.external", "echo"), ("status.short", "true")])
async def test_what_a_person_staged_is_seen_however_git_shows_a_diff(wrap, tmp_path, setting):
    (repo := tmp_path / "repo").mkdir()
    for name in "ab":
        (repo / name).write_text(name)
    for words in (["init"], ["commit", "--allow-empty", "-m", "first"], ["config", *setting], ["add", "a"]):
        git_in(repo, *words)
    async with wrap(git_server()) as agent:
        assert "staged already" in text(await agent.held("git_add", repo_path=str(repo), files=["b"]))
        git_in(repo, "reset")
        git_in(repo, "add", "--intent-to-add", "a")
        assert "intent-to-add" in text(await agent.held("git_add", repo_path=str(repo), files=["."]))
