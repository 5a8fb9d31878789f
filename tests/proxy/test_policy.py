"""What a policy can say, and what is said of its mistakes."""

import json
import os
import tomllib

import pytest
from typer.testing import CliRunner

from sagaflow_mcp.cli import build_app
from sagaflow_mcp.proxy.policy import Policy, SetupError, load
from sagaflow_mcp.proxy.server import inspect
from sagaflow_mcp.proxy.setup import prepare, prepare_one
from tests.proxy.support import UNDOABLE, WITH_STATE, picture, receipt, text


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ("[tools.a]\naprove = true", "tools.a: there is no key 'aprove'. Did you mean 'approve'?"),
        ('[tools.a]\nkind = "raed"', "tools.a: kind cannot be 'raed'. Did you mean 'read'?"),
        ('[tools.a]\nhidden = "false"', "tools.a.hidden: Input should be a valid boolean"),
        ('[tools.a]\napprove = "false"', "tools.a.approve: 'false' reads 'false'"),
        ('[tools.a]\nundo = { tool = "b", args = { id = "reslt.id" } }', "Did you mean 'result'?"),
        ('[tools.a]\nundo = { tool = "b", arg = {} }', "tools.a.undo[0]: there is no key 'arg'. Did you mean 'args'?"),
        ('[tools.a]\nkey = "args.["', "tools.a.key: 'args.[' is not a JMESPath expression"),
        ('[tools.a]\napprove = "args.cents > 50000"', "goes in backticks, as `50000`"),
        ('[tools.a]\nkey = "lenght(args)"', "Did you mean 'length'?"),
        ("[tool.a]", "Did you mean 'tools'?"),
        ("[limits]\nwiat = 3", "limits: there is no limit 'wiat'. Did you mean 'wait'?"),
        ('[limits]\nsnapshot_bytes = "256m"', "limits: snapshot_bytes must be a whole number"),
        ("[limits]\nnesting = 0.5", "limits: nesting must be a whole number"),
        ('[[budgets]]\nlimit = 3\nperiod = "an hour"', "budgets[0].period: 'an hour' is not a duration"),
        ("[upstreams.a]", "upstreams.a: give either command"),
        ('[upstreams.a]\ncommand = ["a"]\n[tools.b]', "upstreams.a.tools"),
        ('[upstreams.a]\ncommand = ["${NOT_SET}"]', "upstreams.a.command needs the environment variable NOT_SET"),
        ("[tools", "is not valid TOML"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, policy, said):
    (path := tmp_path / "policy.toml").write_text(policy)
    with pytest.raises(SetupError) as failure:
        prepare(policy=path)
    assert str(failure.value).startswith(str(path)) and said in str(failure.value)


def test_a_policy_saved_on_windows_reads_the_same(tmp_path):
    policy = WITH_STATE + 'happened = """\nnow\n&& `true`"""  # café\n'
    (plain := tmp_path / "plain.toml").write_bytes(policy.encode())
    (windows := tmp_path / "windows.toml").write_bytes(policy.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load(windows, Policy) == load(plain, Policy)
    windows.write_bytes(policy.encode("utf-16"))
    with pytest.raises(SetupError, match="Save it as UTF-8"):
        load(windows, Policy)


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ("[tools.send_mial]\nhidden = true", r"tools.send_mial: .*Did you mean 'send_mail'"),
        ('[[budgets]]\nlimit = 1\nperiod = 1\nsum_of = "cent"', r"budgets\[0\].sum_of: .*Did you mean 'cents'"),
        ('[tools.open_ticket]\nsecrets = "notes"', r"tools.open_ticket.secrets: .*Did you mean 'note'"),
        ('[webhook]\nurl = "nowhere"\nsecret = "x"', "webhook: A Webhook needs"),
    ],
)
async def test_a_guard_that_would_guard_nothing_stops_the_start(wrap, ledger, policy, said):
    with pytest.raises(SetupError, match=said):
        async with wrap(ledger.server(), policy):
            pass


async def test_with_no_rule_a_tool_is_a_read_or_a_proposal(wrap, ledger):
    treated = {one.name: one for one in await inspect(prepare_one(command=ledger.server()))}
    assert (treated["about"].kind, treated["about"].held, treated["send_mail"].held) == ("read", False, True)
    async with wrap(ledger.server()) as agent:
        proposal = await agent.held("send_mail", to="desk@example.com")
        assert ledger.entries() == []
        assert (await agent.approve(proposal)).status == "completed"
    assert ledger("send_mail") == [{"to": "desk@example.com"}]


async def test_approval_keys_secrets_hiding_and_globs(wrap, ledger):
    policy = UNDOABLE + 'approve = "args.cents > `100`"\nkey = "args.title"\nsecrets = ["note", "notes", "receipt"]\n'
    async with wrap(ledger.server(), policy + '[tools."close_*"]\nhidden = true') as agent:
        step = await agent.do("open_ticket", title="a", cents=100, note="a private note")
        assert "a private note" not in text(await agent.call("saga_show", id=step))
        await agent.held("open_ticket", title="b", cents=101)
        await agent.held("open_ticket", title="c")
        assert receipt(await agent.call("open_ticket", title="a", cents=5))["code"] == "key_conflict"
        assert "close_ticket" not in [tool.name for tool in (await agent.client.list_tools()).tools]
        assert text(await agent.call("close_ticket", id="a")) == "Unknown tool: close_ticket"
        await agent.undo_all(step)
    assert (ledger("opened"), ledger("closed")) == (["a"], ["a"])


async def test_a_new_tool_and_a_rule_that_stops_fitting_are_proposals(wrap, ledger):
    async with wrap(ledger.server(), '[tools."*"]\napprove = false\n' + UNDOABLE) as agent:
        earlier = await agent.do("open_ticket", title="a")
        await agent.call("grow")
        assert "appeared after the start" in text(await agent.held("wipe"))
        assert "does not fit" in text(await agent.held("open_ticket", title="b"))
        assert (await agent.undo(earlier))["undone"] == []
    assert (ledger("opened"), ledger("wipe"), ledger("closed")) == (["a"], [], [])


def test_draft_and_check(ledger, tmp_path):
    def policy(*words):
        return CliRunner().invoke(build_app(), ["policy", *map(str, words), "--", *ledger.server()])

    drafted, path = policy("draft").stdout, tmp_path / "sagaflow.toml"
    assert not any(tomllib.loads(drafted)["tools"].values())
    path.write_text(drafted.replace('# undo = { tool = "close_ticket"', 'undo = { tool = "close_ticket"'))
    checked = policy("check", path)
    rows = {line.split()[0]: line for line in checked.stdout.splitlines()}
    assert checked.exit_code == 0
    assert "undone by close_ticket" in rows["open_ticket"] and "irreversible, held" in rows["send_mail"]

    path.write_text(UNDOABLE.replace("id =", "idd =") + 'resource = "args.titel"')
    checked = policy("check", "--config", path)
    assert checked.exit_code == 1
    for said in ("open_ticket.undo: close_ticket has no argument 'idd'. Did you mean 'id'?", "Did you mean 'title'?"):
        assert said in checked.stderr
    assert ledger.entries() == []


def test_a_servers_name_follows_what_it_acts_on_and_holds_no_secret(tmp_path, monkeypatch):
    command = ["npx", "-y", "@modelcontextprotocol/server-filesystem@1.0"]
    monkeypatch.chdir(tmp_path)
    here = prepare([*command, "."]).name
    assert here.startswith("filesystem-") and here == prepare([*command, str(tmp_path)]).name
    monkeypatch.chdir(tmp_path.parent)
    assert prepare([*command, "."]).name != here
    for setup in (prepare(["desk", "--token", "hunter2"]), prepare(url="https://me:hunter2@example.com/hunter2")):
        assert "hunter2" not in setup.name + setup.source


async def test_an_undo_is_not_sent_without_what_it_needs_from_the_result(wrap, ledger):
    policy = """[tools.send_mail]\nundo = { tool = "open_ticket", args = { title = "'all'", note = "result.id" } }"""
    async with wrap(ledger.server(), policy) as agent:
        report = await agent.undo(await agent.do("send_mail", to="desk@example.com"))
    assert "reads result.id, but there is no key 'id'" in report["standing"][0]["reason"] and ledger("opened") == []


async def test_a_policy_of_your_own_brings_back_what_a_tool_deletes(wrap, ledger, tmp_path):
    (root := tmp_path / "served/folder").mkdir(parents=True, mode=0o750)
    (root / "file").write_bytes(b"\xff\r\n")
    os.link(root / "file", root / "twin")
    (root / "link").symlink_to("file")
    original = picture(root.parent)
    policy = f'files.folders = {json.dumps(str(root.parent))}\ntools.remove.paths = "path"\n'
    async with wrap(ledger.server(), policy) as agent:
        for path in (root / "link", root / "twin", root):
            step = await agent.do("remove", path=str(path))
            assert not os.path.lexists(path)
            await agent.undo_all(step)
            assert picture(root.parent) == original
        assert "does not name the files" in text(await agent.held("remove"))
    # This upstream fails the probe, as one in a container would.
    async with wrap(ledger.server(), policy + 'files.probe.tool = "look"') as agent:
        assert "does not seem to share" in text(await agent.held("remove", path=str(root / "file")))
    assert picture(root.parent) == original


async def test_a_server_that_resolves_paths_its_own_way_changes_the_file_that_was_kept(
    wrap, ledger, tmp_path, monkeypatch
):
    (root := tmp_path / "served").mkdir()
    (root / "sub").mkdir()
    for name in ("notes", "sub/notes", "cafe\u0301"):
        (root / name).write_text(name)
    original = picture(root)
    monkeypatch.chdir(root / "sub")  # where this upstream would start a relative path
    policy = f'files = {{ folders = {json.dumps(str(root))}, probe.tool = "look" }}\ntools.remove.paths = "path"'
    async with wrap(ledger.server("sees"), policy) as agent:
        for path in ("notes", "caf\u00e9"):
            await agent.undo_all(await agent.do("remove", path=path))
            assert picture(root) == original
