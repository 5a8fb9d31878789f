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
from sagaflow_mcp.model.masking import mask_text

# -P: a client starts its servers inside a project, whose files must not stand in for our modules.
_OUR_ARGUMENTS = ("-P", "-m", "sagaflow_mcp")
_OUR_OPTIONS = ("--name", "--journal", "--url")
_JOURNAL_VARIABLE = "SAGAFLOW_JOURNAL"


@dataclass(frozen=True)
class Guarded:
    """An entry that runs `wrap` or `serve`."""

    verb: str
    options: list[str]  # between the verb and any `--`
    upstream: list[str]
    installed: bool  # it is just as `install` writes it, so `uninstall` can reverse it

    def option(self, name: str) -> str | None:
        return self.options[self.options.index(name) + 1] if name in self.options[:-1] else None

    @property
    def served(self) -> str | None:
        """The FILE.py or FILE.py:NAME that `install` added."""
        return self.options[0] if self.installed and self.verb == "serve" and self.options else None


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
    url = settings.get("url")
    return url if fits and isinstance(url, str) and not _holds_secret(entry.expand(url)) else None


def _holds_secret(text: str) -> bool:
    """If so, it must stay off the command line, which the machine's other users can read."""
    return mask_text(text) != text


def _naming(journal: str | None) -> tuple[list[str], dict[str, str]]:
    """The options and the variables that lead a server to a journal."""
    if journal and _holds_secret(journal):
        return [], {_JOURNAL_VARIABLE: journal}
    return ["--journal", journal] if journal else [], {}


def serving(
    client: str, file: str, environment: dict[str, str], journal: str | None, present: Entry | None
) -> dict[str, Any]:
    """The settings of an entry that serves a file. What a person added to the `present` one stays."""
    earlier, how = (present.settings, guarded(present)) if present else ({}, None)
    kept, (options, variables) = how.options[1:] if how else [], _naming(journal)
    if journal and "--journal" in kept:
        at = kept.index("--journal")
        kept[at : at + 2], options = options, []
    environment = (earlier.get("env") or {}) | environment | variables
    return earlier | {
        **({"type": "stdio"} if client in ("claude-code", "vscode") else {}),
        "command": sys.executable,
        "args": [*_OUR_ARGUMENTS, "serve", file, *kept, *options],
        **({"env": environment} if environment else {}),
    }


def update(document: Document, entry: Entry, /, **settings: Any) -> None:
    """Write only the settings and variables that differ, so that the comments on the others stay."""
    for name, value in settings.items():
        earlier = entry.settings.get(name)
        if isinstance(value, dict) and isinstance(earlier, dict):
            for variable in (variable for variable in value if value[variable] != earlier.get(variable)):
                document.put((*entry.keys, name, variable), value[variable])
        elif value != earlier:
            document.put((*entry.keys, name), value)


def _name(entry: Entry, journal: str | None) -> str:
    name = re.sub(r"^saga_|[^\w.-]+", "-", entry.name)[:60] or "server"
    if journal is None:
        return name
    # A named journal takes servers of one name to be the same server, so these must not share one.
    what = json.dumps([entry.settings, str(entry.folder)], sort_keys=True, default=str)
    return f"{name}-{hashlib.sha256(what.encode()).hexdigest()[:6]}"


def wrap(document: Document, entry: Entry, journal: str | None) -> None:
    options, variables = _naming(journal)
    ours = [*_OUR_ARGUMENTS, "wrap", "--name", _name(entry, journal), *options]
    url = plain_url(entry)
    words = [*ours, "--url", url] if url else [*ours, "--", entry.command[0]]
    update(document, entry, command=sys.executable)
    if "args" in entry.settings:
        document.prepend((*entry.keys, "args"), words)
    else:
        update(document, entry, args=words)
    if variables:
        update(document, entry, env=variables)
    if url:
        _retype(document, entry, "stdio", without=["url"])


def unwrap(document: Document, entry: Entry, how: Guarded) -> None:
    if _holds_secret(entry.environment.get(_JOURNAL_VARIABLE, "")):
        document.remove((*entry.keys, "env", *[_JOURNAL_VARIABLE] * (len(entry.environment) > 1)))
    if url := how.option("--url"):
        update(document, entry, url=url)
        return _retype(document, entry, "http", without=["command", "args"])
    update(document, entry, command=how.upstream[0])
    if len(how.upstream) > 1:
        document.drop_first((*entry.keys, "args"), len(entry.command) - len(how.upstream))
    else:
        document.remove((*entry.keys, "args"))


def repoint(document: Document, entry: Entry) -> None:
    update(document, entry, command=sys.executable)


def _retype(document: Document, entry: Entry, kind: str, without: Sequence[str]) -> None:
    if "type" in entry.settings:
        update(document, entry, type=kind)
    for name in without:
        document.remove((*entry.keys, name))
