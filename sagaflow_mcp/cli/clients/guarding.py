"""What a guarded server looks like in a client's file, and how to turn one entry into the other."""

import hashlib
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any

from sagaflow_mcp.cli.clients.documents import Document
from sagaflow_mcp.cli.clients.files import Entry

# -P: a client starts its servers inside a project, whose files must not stand in for our modules.
_OUR_ARGUMENTS = ("-P", "-m", "sagaflow_mcp")
_OUR_OPTIONS = ("--name", "--journal", "--url")


@dataclass(frozen=True)
class Guarded:
    """An entry that runs `wrap` or `serve`."""

    verb: str
    options: list[str]  # between the verb and any `--`
    upstream: list[str]
    installed: bool  # it is just as `install` writes it, so `uninstall` can reverse it

    def option(self, name: str) -> str | None:
        return self.options[self.options.index(name) + 1] if name in self.options[:-1] else None


def guarded(entry: Entry) -> Guarded | None:
    command = entry.command
    for at, (word, verb) in enumerate(pairwise(command)):
        if re.match(r"sagaflow[-_]mcp\b", PureWindowsPath(word).name) and verb in ("wrap", "serve"):
            rest = command[at + 2 :]
            end = rest.index("--") if "--" in rest else len(rest)
            plain = verb == "serve" or all(option in _OUR_OPTIONS for option in rest[:end:2])
            return Guarded(verb, rest[:end], rest[end + 1 :], plain and tuple(command[1 : at + 1]) == _OUR_ARGUMENTS)
    return None


def plain_url(entry: Entry) -> str | None:
    """The address of a streamable HTTP server that the client gives no headers or credentials."""
    settings = entry.settings
    fits = settings.keys() <= {"url", "type"} and settings.get("type", "http") == "http"
    return settings["url"] if fits and isinstance(settings.get("url"), str) else None


def _journal(location: str | None) -> list[str]:
    return ["--journal", location] if location else []


def serving(client: str, file: str, environment: dict[str, str], journal: str | None) -> dict[str, Any]:
    return {
        **({"type": "stdio"} if client in ("claude-code", "vscode") else {}),
        "command": sys.executable,
        "args": [*_OUR_ARGUMENTS, "serve", file, *_journal(journal)],
        **({"env": environment} if environment else {}),
    }


def _name(entry: Entry, journal: str | None) -> str:
    name = re.sub(r"^saga_|[^\w.-]+", "-", entry.name)[:60] or "server"
    if journal is None:
        return name
    # A named journal takes servers of one name to be the same server, so these must not share one.
    what = json.dumps([entry.settings, str(entry.folder)], sort_keys=True, default=str)
    return f"{name}-{hashlib.sha256(what.encode()).hexdigest()[:6]}"


def wrap(document: Document, entry: Entry, journal: str | None) -> None:
    ours = [*_OUR_ARGUMENTS, "wrap", "--name", _name(entry, journal), *_journal(journal)]
    url = plain_url(entry)
    words = [*ours, "--url", url] if url else [*ours, "--", entry.command[0]]
    _put(document, entry, command=sys.executable)
    if "args" in entry.settings:
        document.prepend((*entry.keys, "args"), words)
    else:
        _put(document, entry, args=words)
    if url:
        _retype(document, entry, "stdio", without=["url"])


def unwrap(document: Document, entry: Entry, how: Guarded) -> None:
    if url := how.option("--url"):
        _put(document, entry, url=url)
        return _retype(document, entry, "http", without=["command", "args"])
    _put(document, entry, command=how.upstream[0])
    if len(how.upstream) > 1:
        document.drop_first((*entry.keys, "args"), len(entry.command) - len(how.upstream))
    else:
        document.remove((*entry.keys, "args"))


def repoint(document: Document, entry: Entry) -> None:
    _put(document, entry, command=sys.executable)


def _put(document: Document, entry: Entry, **settings: Any) -> None:
    for name, value in settings.items():
        document.put((*entry.keys, name), value)


def _retype(document: Document, entry: Entry, kind: str, without: Sequence[str]) -> None:
    if "type" in entry.settings:
        _put(document, entry, type=kind)
    for name in without:
        document.remove((*entry.keys, name))
