"""install, uninstall and doctor: connecting clients, and finding out why one does not work."""

import os
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from sagaflow_mcp.cli.clients import Client
from sagaflow_mcp.cli.common import BAD_USAGE, NOT_DONE, JournalOption, JsonOption, fail, print_json, say
from sagaflow_mcp.model.errors import SagaFlowError, UsageError
lazy from sagaflow_mcp.cli import checkup
lazy from sagaflow_mcp.cli.clients import files
lazy from sagaflow_mcp.cli.clients.files import ConfigError, ConfigFile
lazy from sagaflow_mcp.cli.clients.guarding import guarded
lazy from sagaflow_mcp.cli.clients.installing import Installer
lazy from sagaflow_mcp.cli.loading import split
lazy from sagaflow_mcp.journal.location import default_path, driver_for, location_of

ClientOption = Annotated[Client, typer.Option(help="Whose configuration.")]
ProjectOption = Annotated[bool, typer.Option("--project", help="Only the file of the project in this folder.")]
ConfigOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Only this configuration file.")]
_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


def _named_file(client: str, project: bool, config: Path | None) -> ConfigFile | None:
    if project and config is None:
        return files.project_file(client) or fail(f"{client} has no file for a project.", BAD_USAGE)
    return files.ConfigFile(client, config) if config else None


def _files(client: str, project: bool, config: Path | None) -> list[ConfigFile]:
    named = _named_file(client, project, config)
    if named and not named.path.exists():
        fail(f"There is no file {named.path}.")
    return [named] if named else files.existing_files(client)


def _change(journal: str | None, work: Callable[[Installer], None]) -> None:
    installer = Installer()
    try:
        if journal or os.environ.get("SAGAFLOW_JOURNAL"):  # a client does not share this terminal's variables
            installer.journal = os.environ["SAGAFLOW_JOURNAL"] = location_of(driver_for(journal))
        work(installer)
    except (ConfigError, SagaFlowError, UsageError) as error:
        fail(str(error))
    finally:
        installer.report()
    if installer.declined and not installer.changed:
        fail("Nothing was changed.")


def install(
    client: ClientOption,
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE.py[:flow]]", help="Add this. Without it, guard what is there.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The file's name in the client. Default: its flow's.")] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable for the file's server. Repeatable.")
    ] = None,
    project: ProjectOption = False,
    config: ConfigOption = None,
    journal: JournalOption = None,
) -> None:
    """Add a server to a client, or guard those it has."""
    if (file is None and (name or env)) or not all(pair.find("=") > 0 for pair in env or ()):
        fail("--name and --env go with a file, and --env takes NAME=VALUE.", BAD_USAGE)

    def work(installer: Installer) -> None:
        if file is not None:
            named = _named_file(client, project or client == Client.VSCODE, config)
            environment = dict(pair.split("=", 1) for pair in env or ())
            return installer.add(named or files.user_file(client), file, name, environment)
        found = [(one, entries) for one in _files(client, project, config) if (entries := one.entries())]
        if not found:
            fail(f"{client} has no servers to guard. Add one there, name a FILE.py, or name its file with --config.")
        for one, entries in found:
            installer.wrap_all(one, entries)

    _change(journal, work)


def uninstall(
    client: ClientOption,
    names: Annotated[
        list[str] | None, typer.Argument(help="Only these servers, by name or by file.", show_default=False)
    ] = None,
    project: ProjectOption = False,
    config: ConfigOption = None,
) -> None:
    """Reverse install. The journal stays."""

    def is_named(name: str, served: str | None) -> bool:
        chosen = [split(given) for given in names or ()]
        file, flow = split(served) if served else (None, None)
        return not names or name in names or (file, flow) in chosen or (file, None) in chosen

    def work(installer: Installer) -> None:
        found = [
            (one, entry, how)
            for one in _files(client, project, config)
            for entry in one.entries()
            if (how := guarded(entry)) and is_named(entry.name, how.served)
        ]
        if not found:
            if names:
                fail(f"{client} has no guarded server called {' or '.join(names)}.")
            say(f"{client} has no guarded servers.")
        for one, entry, how in found:
            installer.remove(one, entry, how)

    _change(None, work)


def doctor(
    client: Annotated[Client | None, typer.Option(help="Only this client.")] = None,
    project: ProjectOption = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
    journal: JournalOption = None,
) -> None:
    """Check the journal, the clients' files and each server."""
    if client is None and (project or config):
        fail("--project and --config go with --client.", BAD_USAGE)
    place = journal or os.environ.get("SAGAFLOW_JOURNAL") or str(default_path())
    files = [one for each in ([client] if client else Client) for one in _files(each, project, config)]
    for one in files:
        one.of_project &= not project  # asking for the project's file is the consent to start its servers
    findings = []
    for finding in chain(checkup.of_journal(journal), *(checkup.of_config(one, place) for one in files)):
        findings.append(finding)
        if not as_json:
            first, *rest = finding.what.splitlines()
            say(f"{finding.level:8}{first}", _COLOURS[finding.level])
            for line in filter(None, [*rest, finding.mend]):
                say(f"{'':8}{line}")
    if as_json:
        print_json([finding._asdict() for finding in findings])
    elif not files:
        say("No client's configuration was found. sagaflow-mcp install adds a server to one.")
    raise typer.Exit(NOT_DONE if any(finding.level == "problem" for finding in findings) else 0)


def register(app: typer.Typer) -> None:
    for command in (install, uninstall, doctor):
        app.command()(command)
