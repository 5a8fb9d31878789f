"""approve, reject, resolve, undo, cancel and dismiss: what only a person may do."""

from typing import Annotated

import typer

from sagaflow_mcp.cli.common import (
    BAD_USAGE,
    ActorOption,
    JournalOption,
    ServerOption,
    SinceOption,
    TenantOption,
    ToolOption,
    UntilOption,
    fail,
    need_terminal,
    with_engine,
)
lazy from sagaflow_mcp.cli import deciding, finding, undoing
lazy from sagaflow_mcp.engine.core import Engine
lazy from sagaflow_mcp.engine.history import search_for

Id = Annotated[str, typer.Argument(help="The start of its id is enough.")]
Reason = Annotated[str | None, typer.Option(help="Why. The agent can read it.")]
Force = Annotated[bool, typer.Option("--force", help="Offer to act through a server that is set up differently.")]


def approve(
    id: Id,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change one argument first. Repeatable.")
    ] = None,
    whole: Annotated[str | None, typer.Option("--args", metavar="JSON", help="Replace all arguments first.")] = None,
    edit: Annotated[bool, typer.Option("--edit", help="Change the arguments in your editor first.")] = False,
    reason: Reason = None,
    force: Force = False,
    journal: JournalOption = None,
) -> None:
    """Look at a proposal, approve it, and have it run."""
    need_terminal()
    with_engine(
        journal,
        lambda engine: deciding.approve(
            engine, id, whole=whole, settings=settings or (), in_editor=edit, reason=reason, force=force
        ),
    )


def reject(id: Id, reason: Reason = None, force: Force = False, journal: JournalOption = None) -> None:
    """Reject a proposal. In a saga, that undoes the saga."""
    need_terminal()
    with_engine(journal, lambda engine: deciding.reject(engine, id, reason, force))


def resolve(
    id: Id,
    applied: Annotated[bool, typer.Option("--applied", help="It happened.")] = False,
    not_applied: Annotated[bool, typer.Option("--not-applied", help="It did not happen.")] = False,
    result: Annotated[str | None, typer.Option(metavar="JSON", help="What it returned, which its undo needs.")] = None,
    reason: Reason = None,
    force: Force = False,
    journal: JournalOption = None,
) -> None:
    """Say whether a step or an undo with an unknown outcome happened."""
    if applied == not_applied or (not_applied and result is not None):
        fail("Give either --applied, with --result if you have it, or --not-applied.", BAD_USAGE)
    need_terminal()
    with_engine(journal, lambda engine: deciding.resolve(engine, id, applied, result, reason, force))


def undo(
    ids: Annotated[list[str] | None, typer.Argument(help="Steps and runs.", show_default=False)] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    tool: ToolOption = None,
    server: ServerOption = None,
    actor: ActorOption = None,
    tenant: TenantOption = None,
    preview: Annotated[bool, typer.Option("--preview", help="Only show what would happen.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite later edits, and offer a server that is set up differently.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the preview as JSON. Needs --preview.")] = False,
    journal: JournalOption = None,
) -> None:
    """Take back steps, runs, or everything since a time."""
    if bool(ids) == bool(since) or (ids and (until or tool or server or actor or tenant)):
        fail("Name what to undo: either ids, or --since (such as --since 30m) with any filters.", BAD_USAGE)
    if as_json and not preview:
        fail("--json goes with --preview. Scripts undo through the Python API.", BAD_USAGE)
    if not preview:
        need_terminal()

    async def work(engine: Engine) -> None:
        chosen = [(await finding.find(engine, given)).id for given in ids or ()]
        if since:
            search = search_for(engine, since=since, until=until, tool=tool, server=server, actor=actor, tenant=tenant)
            chosen = await undoing.ids_matching(engine, search)
        await undoing.undo(engine, chosen, preview=preview, force=force, as_json=as_json)

    with_engine(journal, work)


def cancel(id: Id, force: Force = False, journal: JournalOption = None) -> None:
    """Stop a running saga at its next step and undo it."""
    need_terminal()
    with_engine(journal, lambda engine: deciding.cancel(engine, id, force))


def dismiss(id: Id, force: Force = False, journal: JournalOption = None) -> None:
    """Take a flagged saga or a failed undo off the pending list."""
    need_terminal()
    with_engine(journal, lambda engine: deciding.dismiss(engine, id, force))


def register(app: typer.Typer) -> None:
    for command in (approve, reject, resolve, undo, cancel, dismiss):
        app.command()(command)
