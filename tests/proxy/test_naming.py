"""What a command line says of an upstream: its name, its target, and whether it is local."""

import pytest

from sagaflow_mcp.proxy.naming import is_local
from sagaflow_mcp.proxy.setup import prepare


def identity(*command):
    setup = prepare(command)
    return setup.name, setup.source, [value for name, value in setup.environment.items() if "UPSTREAM" in name]


@pytest.mark.parametrize("word", ["shop.db", "./shop.db", "{}/shop.db", "--db=shop.db", "./store", "{}/store"])
def test_a_server_that_makes_its_own_store_is_the_same_server_afterwards(tmp_path, monkeypatch, word):
    monkeypatch.chdir(tmp_path)
    first = identity("desk", word.format(tmp_path))
    (tmp_path / "shop.db").touch()
    (tmp_path / "store").mkdir()
    assert identity("desk", word.format(tmp_path)) == first


@pytest.mark.parametrize(
    ("command", "same"),
    [
        (["./desk"], False),
        (["desk", "--repository=."], False),
        (["desk", "shop.db"], False),
        (["npx", "@desk/server", "db.example.com", "https://example.com/api.json", "~/shop.db"], True),
    ],
)
def test_a_relative_path_in_another_folder_is_another_server(tmp_path, monkeypatch, command, same):
    names = set()
    for folder in ("staging", "production"):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        names.add(prepare(command).name)
    assert (len(names) == 1) == same


@pytest.mark.parametrize(
    "words", [["--token", "mcp_hunter"], ["--key", "mcp_hunter8f3k2m9x"], ["server-hunter8f3k2m9x"]]
)
def test_a_token_that_looks_like_a_package_is_not_recorded(words):
    setup = prepare(["desk", *words])
    assert setup.name.startswith("desk-") and "hunter" not in setup.source


@pytest.mark.parametrize(
    ("command", "local"),
    [
        (["npx", "server-filesystem", "{}/docker"], True),
        (["/usr/bin/docker", "run", "desk"], False),
        (["docker.exe", "run", "desk"], False),
        (["docker", "run", "desk"], False),
        (["docker-compose", "run", "desk"], False),
        (["sh", "-c", "cd desk && ssh office desk-server"], False),
        (["npx", "mcp-remote@0.1.2"], False),
        (["uvx", "mcp-proxy==0.8.2"], False),
    ],
)
def test_an_upstream_is_local_unless_it_runs_a_bridge(tmp_path, monkeypatch, command, local):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docker").mkdir()
    [spec] = prepare([word.format(tmp_path) for word in command]).upstreams.values()
    assert is_local(spec) == local
