"""Undo from a terminal: choose the steps, preview, ask, and report only what the journal shows."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import typer

from sagaflow_mcp.cli import deciding, finding, printing
from sagaflow_mcp.cli.common import NOT_DONE, QUEUED, fail, insist, print_json, say
from sagaflow_mcp.engine import history, selecting
from sagaflow_mcp.engine.core import Engine, os_user
from sagaflow_mcp.engine.launching import Launcher, Tick
from sagaflow_mcp.engine.undo_requests import Request, UndoReport
from sagaflow_mcp.model import views
from sagaflow_mcp.model.search import Search


async def ids_matching(engine: Engine, search: Search) -> list[str]:
    if not (ids := await selecting.to_undo(engine, search)):
        for kind in ("server", "tool", "actor", "tenant"):
            await finding.require_known(engine, kind, getattr(search, kind))
    return ids


async def _list(engine: Engine, title: str, ids: Sequence[str], reasons: Mapping[str, str] | None = None) -> None:
    if not ids:
        return
    say(f"{title} ({len(ids):,})", bold=True)
    found = await selecting.steps_by_id(engine, ids)
    steps = sorted(found.values(), key=lambda step: step.start_order, reverse=True)
    if reasons is None:
        printing.steps_table(steps)
    else:
        for step in steps:
            printing.table(("", "", ""), [(step.id, step.tool, views.summary(step))], headed=False)
            say(f"    {reasons[step.id]}", "yellow")
    say()


def _reasons(report: UndoReport) -> dict[str, str]:
    return {one["step_id"]: one["reason"] for one in report["standing"]}


@asynccontextmanager
async def _progress(engine: Engine, ids: Sequence[str]) -> AsyncIterator[Tick | None]:
    if len(ids) < 2:
        yield None
        return
    waiting = list(ids)
    with typer.progressbar(length=len(ids), label="Undoing", show_pos=True, show_eta=False) as bar:

        async def tick() -> None:
            # Steps go in order, so only the front of the queue needs a look.
            front = await selecting.steps_by_id(engine, waiting[: history.ROWS_PER_QUERY])
            ended = {step.id for step in front.values() if step.status in ("undone", "undo_failed")}
            waiting[:] = [step_id for step_id in waiting if step_id not in ended]
            bar.update(len(ended))

        yield tick


async def _preview(engine: Engine, servers: Launcher, request: Request) -> tuple[UndoReport, list[str]]:
    """Print what the undo would do. Also returns the steps that no server could check."""
    preview = replace(request, preview=True)
    report, waiting = await servers.undo(preview)
    conflicts = _reasons((await servers.undo(replace(preview, force=False)))[0]) if request.force else {}
    overwriting = [step_id for step_id in report["undone"] if step_id in conflicts]
    await _list(engine, "Would be undone", [step_id for step_id in report["undone"] if step_id not in conflicts])
    await _list(engine, "Would be FORCED, overwriting what was changed since", overwriting)
    await _list(engine, "Would be withdrawn", report.get("withdrawn", []))
    await _list(engine, "Would still stand", list(_reasons(report)), _reasons(report))
    unchecked = {
        step_id: f"{error.why}.{deciding.remedy(error)}" for error in waiting for step_id in error.run.detail["steps"]
    }
    await _list(engine, "Cannot be checked or undone from here now", list(unchecked), unchecked)
    return report, list(unchecked)


async def undo(engine: Engine, ids: list[str], *, preview: bool, force: bool, as_json: bool) -> None:
    request = Request(ids=ids, by=os_user(), force=force)
    async with deciding.launcher(engine, force) as servers:
        if as_json:
            report, waiting = await servers.undo(replace(request, preview=True))
            unchecked = [{"step_id": one, "reason": e.why} for e in waiting for one in e.run.detail["steps"]]
            print_json({**report, "unchecked": unchecked})
            raise typer.Exit(NOT_DONE if waiting else 0)
        planned, unchecked_ids = await _preview(engine, servers, request)
        sagas = [run.id for run in await selecting.open_sagas(engine, ids)]
        if sagas:
            say(f"This also stops {printing.count(len(sagas), 'open saga')}: {', '.join(sagas)}", "yellow")
        count = len(planned["undone"]) + len(planned.get("withdrawn", ())) + len(unchecked_ids)
        uncertain = sum(bool(one.get("uncertain")) for one in planned["standing"])
        if not (count or planned["standing"] or sagas):
            return say("Nothing to undo" + (": it is undone already." if planned.get("already_undone") else "."))
        if preview:
            say("This was a preview: nothing was changed.")
            raise typer.Exit(NOT_DONE if unchecked_ids else 0)
        queue = " What cannot be done now will be queued for its server." * bool(unchecked_ids)
        what = (
            "up to " * bool(uncertain)
            + printing.count(count + uncertain, "step")
            + ", overwriting any later edit" * force
        )
        insist(f"Undo {what}?{queue}" if count or uncertain else "No step can be undone now. Go on anyway?")
        async with _progress(engine, planned["undone"]) as tick:
            report, waiting = await servers.undo(request, tick)
    await _list(engine, "Still standing", list(_reasons(report)), _reasons(report))
    tally = f"{printing.count(len(report['undone']), 'step')} undone"
    tally += f", {len(report['withdrawn']):,} withdrawn" if "withdrawn" in report else ""
    if waiting:
        fail("\n".join([f"{tally}.", *dict.fromkeys(map(deciding.why_waiting, waiting))]), QUEUED)
    if report["standing"]:
        conflicts = any(reason.startswith("conflict") for reason in _reasons(report).values())
        hint = " See a conflict with sagaflow-mcp show ID, and overwrite it with undo --force." * conflicts
        fail(f"{tally}, {len(report['standing']):,} still standing.{hint}")
    say(f"Done: {tally}.", "green")
