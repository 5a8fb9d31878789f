"""Adding, wrapping and unwrapping a client's servers, asking about each."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from sagaflow_mcp.cli import loading
from sagaflow_mcp.cli.clients import guarding
from sagaflow_mcp.cli.clients.documents import Document
from sagaflow_mcp.cli.clients.files import ConfigFile, Entry
from sagaflow_mcp.cli.clients.probing import probe
from sagaflow_mcp.cli.common import confirm, fail, say
from sagaflow_mcp.engine.undo_requests import UNDO_TOOL
from sagaflow_mcp.model.masking import mask

_HELD, _UNDOABLE, _READS, _AT_ONCE = "Held for your approval", "Recorded, undoable", "Reads", "Recorded, run at once"


def _show_tools(treated: Mapping[str, str]) -> None:
    for group in (_HELD, _UNDOABLE, _AT_ONCE, _READS):
        names = [name for name, how in treated.items() if how == group]
        if names or group == _HELD:
            say(f"  {group}: {', '.join(names) or 'none'}", "yellow" if names and group == _HELD else None)


def _group(kind: str, held: bool) -> str:
    return _HELD if held else {"read": _READS, "irreversible": _AT_ONCE}.get(kind, _UNDOABLE)


def _what_it_runs(entry: Entry) -> str:
    command, url = mask([entry.command, entry.settings.get("url", "")])[0]
    return shlex.join(command) or str(url)


def _introduce(entry: Entry) -> None:
    say()
    say(f"{entry.name}{f' (in {entry.folder})' * (len(entry.keys) > 2)}", bold=True)
    say(f"  {_what_it_runs(entry)}")


class Installer:
    def __init__(self, journal: str | None = None) -> None:
        self.journal = journal
        self.changed: list[ConfigFile] = []
        self.declined = 0

    def _offer(
        self,
        question: str,
        file: ConfigFile,
        keys: tuple[str, ...],
        shown: Entry | None,
        edit: Callable[[Document], None],
    ) -> None:
        if not confirm(question):
            self.declined += 1
            return
        file.change(keys, shown, edit)
        self.changed += [file] * (file not in self.changed)

    def add(self, file: ConfigFile, given: str, name: str | None, environment: dict[str, str]) -> None:
        entries = file.entries()
        path, attribute = loading.split(given)
        served = f"{path}:{attribute}" if attribute else str(path)
        ours = [entry for entry in entries if (how := guarding.guarded(entry)) and how.served == served]
        # The file may need its variables to load. A project's are not trusted, as they can name code to run.
        earlier = [entry.environment for entry in ours if name in (None, entry.name) and not file.of_project]
        os.environ.update({**next(iter(earlier), {}), **environment})
        if self.journal:
            os.environ["SAGAFLOW_JOURNAL"] = self.journal
        flow = loading.load_flow(given)
        keys = (file.section, name or flow.name)
        present = next((entry for entry in entries if entry.keys == keys), None)
        if present is not None and present not in ours:
            fail(f"{file.path} has another server called {present.name}. Give this one another name with --name.")
        if self.journal:
            loading.check_journal(flow, given, self.journal)
        settings = guarding.serving(file.client, served, environment, self.journal, present)
        if present and settings == present.settings:
            return say(f"{keys[-1]} is in {file.path} already.")
        flow.guarded.adopt_all()
        say(f"{keys[-1]} ({served})", bold=True)
        actions = {tool: found.action for tool, found in flow.guarded.tools.items()}
        _show_tools({tool: _group(action.kind, action.approve is not None) for tool, action in actions.items()})

        def edit(document: Document) -> None:
            if present is None:
                return document.put(keys, settings)
            guarding.update(document, present, **settings)

        self._offer(f"{'Update it in' if present else 'Add it to'} {file.path}?", file, keys, present, edit)

    def wrap_all(self, file: ConfigFile, entries: Sequence[Entry]) -> None:
        say(str(file.path), bold=True)
        plain = [entry for entry in entries if not guarding.guarded(entry)]
        for entry in plain if file.of_project else ():
            say(f"  {entry.name}: {_what_it_runs(entry)}")
        if plain and file.of_project and not confirm("These came with this folder. Start them, to list their tools?"):
            self.declined += 1
            return
        for entry in entries:
            if how := guarding.guarded(entry):
                self._keep(file, entry, how)
            else:
                self._wrap(file, entry)

    def _keep(self, file: ConfigFile, entry: Entry, how: guarding.Guarded) -> None:
        if not how.installed or shutil.which(entry.command[0]):
            return say(f"{entry.name} is guarded already.")
        question = f"{entry.name} runs {entry.command[0]}, which is gone. Use {sys.executable}?"
        self._offer(question, file, entry.keys, entry, partial(guarding.repoint, entry=entry))

    def _wrap(self, file: ConfigFile, entry: Entry) -> None:
        _introduce(entry)
        if entry.settings.get("disabled") is True or entry.settings.get("enabled") is False:
            return say("  Left alone: it is switched off.")
        if not entry.command and not guarding.plain_url(entry):
            why = "it has no command, and needs more than a URL without credentials"
            return say(f"  NOT guarded: {why}. Wrap it by hand: see wrap --help.", "yellow")
        found, question = probe(entry), f"Guard {entry.name}?"
        if isinstance(found, str):
            for line in found.splitlines():
                say(f"  {line}", "red")
            if not entry.command:
                return say("  NOT guarded: it may need the client's own sign-in, which wrap cannot use.", "yellow")
            question = f"Its tools are not known. Any write with no recipe will be held. Guard {entry.name} anyway?"
        elif any(one.tool == UNDO_TOOL for one in found):
            return say("  It is guarded already.")
        else:
            _show_tools({one.name: _group(one.kind, one.held) for one in found if one.kind != "hidden"})
        self._offer(question, file, entry.keys, entry, partial(guarding.wrap, entry=entry, journal=self.journal))

    def remove(self, file: ConfigFile, entry: Entry, how: guarding.Guarded) -> None:
        _introduce(entry)
        if not how.installed or not (how.verb == "serve" or how.upstream or how.option("--url")):
            say(f"  Left alone: it was set up by hand. Edit {file.path} to change it.")
        elif how.verb == "serve":
            question = f"Remove {entry.name} from {file.path}?"
            self._offer(question, file, entry.keys, entry, lambda document: document.remove(entry.keys))
        else:
            question = f"Let the client use {entry.name} unguarded again?"
            self._offer(question, file, entry.keys, entry, partial(guarding.unwrap, entry=entry, how=how))

    def report(self) -> None:
        for file in self.changed:
            kept = f" The old file is {file.backup}." if file.backup else ""
            say(f"Changed {file.path}.{kept} Restart {file.client} to use it.", "green")
