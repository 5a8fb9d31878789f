"""Editing clients' files: everything but the change stays, and the change can be reversed."""

import itertools
import json
import re
import sys
import tomllib
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagaflow_mcp.cli.clients import guarding
from sagaflow_mcp.cli.clients.documents import JsonDocument, TomlDocument
from sagaflow_mcp.cli.clients.files import ConfigError, ConfigFile

JSONC = """\
// servers, "quoted" }
{
\t"mcpServers": {
\t\t/* first */ "files": {
\t\t\t"command": "C:\\\\tools\\\\npx.cmd", // why
\t\t\t"args": [
\t\t\t\t"-y", // this too
\t\t\t\t"http://x//y,]", "é",
\t\t\t],
\t\t},
\t\t"bare": {"command": "server"},
\t\t"plain": {
\t\t\t"command": "server" // last
\t\t}
\t},
\t"other": 1.50
}
"""
TOML = """\
# settings
model = "m"

[mcp_servers.files] # first
command = "npx" # why
args = ["-y", "é"]

[mcp_servers.files.env]
A = "b"

[other]
x = 1
"""


def change(file, entry, edit):
    file.change(entry.keys, entry, edit)


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["unix", "windows"])
@pytest.mark.parametrize(("client", "text"), [("cursor", JSONC), ("codex", TOML)], ids=["json", "toml"])
def test_wrapping_keeps_the_rest_and_unwrapping_restores_every_byte(tmp_path, client, text, saved):
    path, original = tmp_path / "config", saved(text).encode()
    path.write_bytes(original)
    file = ConfigFile(client, path)
    before = file.entries()
    for entry in before:
        change(file, entry, lambda document, entry=entry: guarding.wrap(document, entry, None))
    assert [guarding.guarded(entry).upstream for entry in file.entries()] == [entry.command for entry in before]
    assert all(entry.command[0] == sys.executable for entry in file.entries())
    assert all(word in path.read_bytes() for word in (b"first", b"why"))
    assert len(set(re.findall(rb"\r?\n", path.read_bytes()))) == 1
    assert file.backup.read_bytes() == original
    for entry in file.entries():
        change(file, entry, lambda document, entry=entry: guarding.unwrap(document, entry, guarding.guarded(entry)))
    assert path.read_bytes() == original


def test_mixed_line_endings_stay_and_an_empty_command_is_none(tmp_path):
    (path := tmp_path / "config").write_bytes(original := b'[mcp_servers.a]\r\ncommand = ""\n')
    file = ConfigFile("codex", path)
    [entry] = file.entries()
    change(file, entry, lambda document: None)
    assert (entry.command, path.read_bytes()) == ([], original)


def test_a_url_is_wrapped_and_unwrapped(tmp_path):
    (tmp_path / "config").write_text('{"servers": {"web": {"type": "http", "url": "https://example.invalid/mcp"}}}')
    file = ConfigFile("vscode", tmp_path / "config")
    [before] = file.entries()
    change(file, before, lambda document: guarding.wrap(document, before, None))
    [wrapped] = file.entries()
    assert (wrapped.settings["type"], wrapped.command[-2:]) == ("stdio", ["--url", before.settings["url"]])
    change(file, wrapped, lambda document: guarding.unwrap(document, wrapped, guarding.guarded(wrapped)))
    assert file.entries() == [before]


@pytest.mark.parametrize(
    ("client", "content", "said"),
    [
        ("cursor", b'// a\n/* b\n*/ {"mcpServers": {\n"a": {} "b": {}}}', "line 4"),
        ("cursor", b'{\n"caf\xe9": 1}', "not UTF-8 at line 2"),
        ("cursor", b'{"mcpServers": []}', "an object of servers"),
        ("cursor", b"[]", "must be an object"),
        ("codex", b"a = 1\n[mcp_servers\n", "line 2"),
    ],
)
def test_a_file_that_cannot_be_parsed_is_left_alone(tmp_path, client, content, said):
    (path := tmp_path / "config").write_bytes(content)
    with pytest.raises(ConfigError, match=said):
        ConfigFile(client, path).change(("mcpServers", "new"), None, lambda document: document.put(["x"], 1))
    assert path.read_bytes() == content


def test_a_clients_own_change_meanwhile_is_kept_and_a_link_stays_a_link(tmp_path):
    (real := tmp_path / "real").write_text('{"mcpServers": {"a": {"command": "x"}}}')
    (tmp_path / "link").symlink_to(real)
    file = ConfigFile("cursor", tmp_path / "link")
    [entry] = file.entries()
    real.write_text('{"new": 1, "mcpServers": {"a": {"command": "x"}}}')
    change(file, entry, lambda document: guarding.wrap(document, entry, None))
    assert json.loads(real.read_text())["new"] == 1 and file.path.is_symlink()
    with pytest.raises(ConfigError, match="meanwhile"):
        change(file, entry, lambda document: guarding.wrap(document, entry, None))


GAPS = st.sampled_from(["", " ", "\n  ", " // note, }\n", "/* note, */"])


@given(st.lists(st.text('a"/,}\\', max_size=3), unique=True, max_size=4), st.booleans(), st.data())
def test_any_member_can_be_added_and_removed_among_comments(names, trailing, data):
    def gap():
        return data.draw(GAPS)

    members = [f"{gap()}{json.dumps(name)}: {json.dumps([name])}{gap()}" for name in names]
    text = f"{gap()}{{{','.join(members)}{',' * (trailing and bool(names))}{gap()}}}{gap()}"
    document, expected = JsonDocument(text), {name: [name] for name in names}
    document.put(["new", "inner"], {"b": [1]})
    expected["new"] = {"inner": {"b": [1]}}
    for name in data.draw(st.permutations(list(expected))):
        assert document.data == expected
        document.remove([name])
        del expected[name]
    assert document.data == {}
    assert document.text.count("note") == text.count("note")


@pytest.mark.parametrize(
    "text",
    [
        'mcp_servers.a.command = "x"\nmcp_servers.a.args = ["1"]\nmodel = "m"\n',
        'mcp_servers.a.command = "x"\nmodel = "m"\n[other]\nx = 1',
        '[mcp_servers]\na.command = "x"\nb = {command = "y"}\n',
        'mcp_servers = {a = {command = "x"}}\nmodel = "m"\n',
        '[mcp_servers.a]\ncommand = "x"\n[other]\nx = 1\n[mcp_servers.b]\ncommand = "y"\n# the end',
    ],
)
def test_a_server_is_added_to_any_form_of_toml_and_moves_no_other_setting(text):
    document, expected = TomlDocument(text), tomllib.loads(text)
    new = {"command": "z", "env": {"A": "b"}}
    document.put(["mcp_servers", "new"], new)
    document.put(["mcp_servers", "a", "env", "K"], "v")
    expected["mcp_servers"] |= {"new": new, "a": expected["mcp_servers"]["a"] | {"env": {"K": "v"}}}
    assert tomllib.loads(document.text) == expected
    document.remove(["mcp_servers", "new"])
    document.remove(["mcp_servers", "a", "env"])
    assert tomllib.loads(document.text) == tomllib.loads(text)


def test_removing_a_toml_server_keeps_the_comments_that_follow_it():
    rest = '# off for now\n# [mcp_servers.old]\n# command = "y"\n\n# about other\n[other]\nx = 1\n'
    document = TomlDocument(f'[mcp_servers.a]\ncommand = "x"\n[mcp_servers.a.env]\nA = "b"\n{rest}')
    document.remove(["mcp_servers", "a"])
    assert document.text == rest


def test_what_a_client_saves_while_the_edit_is_being_made_is_kept(tmp_path):
    (path := tmp_path / "config").write_text('{"mcpServers": {"a": {"command": "x"}}}')
    file, saves = ConfigFile("cursor", path), itertools.count(1)
    [entry] = file.entries()

    def edit(document, last_save):
        if (number := next(saves)) <= last_save:
            path.write_text(json.dumps({**json.loads(path.read_text()), "saves": number}))
        guarding.wrap(document, entry, None)

    with pytest.raises(ConfigError, match="keeps changing"):
        change(file, entry, partial(edit, last_save=99))
    assert file.entries() == [entry] and list(tmp_path.glob("config*")) == [path]
    saves = itertools.count(1)
    change(file, entry, partial(edit, last_save=2))
    assert json.loads(path.read_text())["saves"] == 2 and guarding.guarded(file.entries()[0])


@pytest.mark.parametrize(("client", "text"), [("cursor", JSONC), ("codex", TOML)], ids=["json", "toml"])
def test_a_journals_password_stays_off_the_command_line(tmp_path, client, text):
    (path := tmp_path / "config").write_text(text, "utf-8")
    file, journal = ConfigFile(client, path), "postgresql://desk:open-sesame@db.invalid/journal"
    before = file.entries()
    for entry in before:
        change(file, entry, partial(guarding.wrap, entry=entry, journal=journal))
    for entry in file.entries():
        assert "open-sesame" not in str(entry.command) and entry.environment["SAGAFLOW_JOURNAL"] == journal
        change(file, entry, partial(guarding.unwrap, entry=entry, how=guarding.guarded(entry)))
    assert file.entries() == before
