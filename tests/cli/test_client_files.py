"""Editing clients' files: everything but the change stays, and the change can be reversed."""

import json
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagaflow_mcp.cli.clients import guarding
from sagaflow_mcp.cli.clients.documents import JsonDocument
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
