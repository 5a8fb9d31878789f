"""log, show, pending and export: what happened, and what waits for a person."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from sagaflow_mcp.cli.common import (
    ActorOption,
    JournalOption,
    JsonOption,
    ServerOption,
    SinceOption,
    TenantOption,
    ToolOption,
    UntilOption,
    fail,
    say,
    user_path,
    with_engine,
)
lazy from sagaflow_mcp.cli import finding, printing, reading
lazy from sagaflow_mcp.engine.core import Engine
lazy from sagaflow_mcp.engine.history import search_for
lazy from sagaflow_mcp.model.search import Search

Words = Annotated[list[str] | None, typer.Argument(help="Words that must all be in the step.", show_default=False)]
StatusOption = Annotated[str | None, typer.Option(help="Only this status, such as completed or undone.")]
ReadsOption = Annotated[bool, typer.Option("--reads", help="Include reads.")]
_FILTERS = ("tool", "status", "server", "actor", "tenant", "since", "until", "reads", "limit", "cursor")


def _search(engine: Engine, context: typer.Context) -> Search:
    """What the command's words and filters ask for."""
    filters = {name: value for name, value in context.params.items() if name in _FILTERS}
    return search_for(engine, " ".join(context.params["words"] or ()), **filters)


def log(
    context: typer.Context,
    words: Words = None,
    tool: ToolOption = None,
    status: StatusOption = None,
    server: ServerOption = None,
    actor: ActorOption = None,
    tenant: TenantOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    reads: ReadsOption = False,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=1_000_000, help="How many steps.")] = 20,
    cursor: Annotated[str | None, typer.Option(help="Go on from an earlier page.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing steps as they happen.")] = False,
    as_json: JsonOption = False,
    journal: JournalOption = None,
) -> None:
    """List and search what was done, newest first."""
    work = reading.follow if follow else reading.log
    with_engine(journal, lambda engine: work(engine, _search(engine, context), as_json), create=follow)


def show(
    id: Annotated[str, typer.Argument(help="A step or a run. The start of its id is enough.")],
    full: Annotated[bool, typer.Option("--full", help="Do not cut long results and states short.")] = False,
    as_json: JsonOption = False,
    journal: JournalOption = None,
) -> None:
    """Show a step with its before and after, or a run's trail."""
    with_engine(journal, lambda engine: reading.show(engine, id, as_json, full))


def pending(
    server: ServerOption = None, tenant: TenantOption = None, as_json: JsonOption = False, journal: JournalOption = None
) -> None:
    """List what waits for a person."""
    with_engine(journal, lambda engine: reading.pending(engine, tenant, server, as_json))


def export(
    context: typer.Context,
    words: Words = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", parser=user_path, metavar="FILE", help="A new file. Default: print."),
    ] = None,
    tool: ToolOption = None,
    status: StatusOption = None,
    server: ServerOption = None,
    actor: ActorOption = None,
    tenant: TenantOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    reads: ReadsOption = False,
    journal: JournalOption = None,
) -> None:
    """Write steps as JSON Lines, whole and with secrets masked."""

    async def work(engine: Engine) -> None:
        search = _search(engine, context)
        await finding.require_known(engine, "server", server)
        if output is None:
            await reading.export(engine, search, sys.stdout)
            return
        try:
            with open(output, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                written = await reading.export(engine, search, file)
        except OSError as error:
            fail(f"{output} cannot be written: {error.strerror}.")
        say(f"Wrote {printing.count(written, 'step')} to {output}.")

    with_engine(journal, work)


def register(app: typer.Typer) -> None:
    for command in (log, show, pending, export):
        app.command()(command)
