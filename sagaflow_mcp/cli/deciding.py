"""Showing a person what they decide, recording it, and saying what came of it."""

import asyncio
import difflib
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import typer
lazy import click

from sagaflow_mcp.cli import finding, printing, reading
from sagaflow_mcp.cli.clients.files import configured_variables
from sagaflow_mcp.cli.common import BAD_USAGE, NOT_DONE, QUEUED, confirm, fail, has_terminal, insist, parse_json, say
from sagaflow_mcp.engine import as_shown, decisions, history
from sagaflow_mcp.engine.core import Engine, os_user
from sagaflow_mcp.engine.launching import Launcher, Mismatch, NotCarriedOut
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model import display, typed_json, views
from sagaflow_mcp.model.records import Report, Run, Step

_TRAIL_STEPS = 15


@asynccontextmanager
async def launcher(engine: Engine, force: bool) -> AsyncIterator[Launcher]:
    """Missing variables are asked about. Any other difference takes --force too."""

    def consent(mismatch: Mismatch) -> bool:
        if not has_terminal() or not (force or mismatch.only_missing):
            return False
        which = "The running server" if mismatch.running else "Started from here, server"
        printing.section(f"{which} {mismatch.server} is not set up as it was:", mismatch.differences)
        if mismatch.only_missing:
            return confirm("It might act on something else without them. Start it without them?")
        return confirm("It might act on something else. Use it anyway?")

    async with Launcher(engine, consent, configured_variables) as servers:
        try:
            yield servers
        except asyncio.CancelledError:
            say("Interrupted. What you agreed to still goes ahead, now or when its server next runs.", "yellow")
            raise


def remedy(error: NotCarriedOut) -> str:
    if error.mismatch is None:
        return ""
    return f" Set the variables as they were and ask again{', or add --force' * error.mismatch.may_agree}."


def why_waiting(error: NotCarriedOut) -> str:
    return display.visible(f"NOT FINISHED: {error.message}{remedy(error)}")


async def _carry_out(engine: Engine, run_id: str, force: bool) -> Run:
    try:
        async with launcher(engine, force) as servers:
            return await servers.carry_out(run_id)
    except NotCarriedOut as error:
        fail(why_waiting(error), QUEUED)


async def _present(engine: Engine, step: Step) -> tuple[dict[str, Any], Run]:
    view, run = await history.show(engine, step), await engine.run(step.run_id)
    if run.kind != "call":
        others = [one for one in (await history.show(engine, run))["steps"] if one["step_id"] != step.id]
        if others:
            say(f"The rest of its saga ({printing.count(len(others), 'step')}, latest last)", bold=True)
            printing.trail(others[-_TRAIL_STEPS:])
            say()
    await reading.print_step(engine, view)
    say()
    return view, run


def _refuse(step: Step, verb: str) -> NoReturn:
    by = f" (decided by {step.detail['decision']['by']})" if "decision" in step.detail else ""
    fail(f"Step {step.id} is {step.status}{by}, so there is nothing to {verb}.")


def _edited(shown: dict[str, Any], whole: str | None, settings: Sequence[str], in_editor: bool) -> dict[str, Any]:
    arguments = dict(shown) if whole is None else parse_json(whole, "--args", typed_json.parse_object)
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not (equals and name):
            fail(f"--set takes NAME=VALUE. The call has: {', '.join(arguments)}.", BAD_USAGE)
        if name not in arguments:
            # Only the server has the tool's schema, and some ignore an argument that they do not know.
            if close := difflib.get_close_matches(name, arguments, 1, 0.8):
                fail(
                    f"The call has no {name}. Did you mean {close[0]}? To add {name}, use --edit or --args.", BAD_USAGE
                )
            say(f"The call had no {name}, so this adds it. Check that the tool takes it.", "yellow")
        arguments[name] = _value(name, text, arguments.get(name))
    if in_editor:
        try:
            saved = click.edit(json.dumps(arguments, indent=2), extension=".json", require_save=False)
        except click.ClickException as error:
            fail(f"{error.message}. Nothing was changed.")
        except ValueError as error:
            fail(f"VISUAL or EDITOR is not a command: {error}. Nothing was changed.")
        arguments = parse_json(saved or "", "What you saved", typed_json.parse_object)
    return arguments


def _value(name: str, text: str, old: Any) -> Any:
    """Text if the argument was, else JSON. With nothing to go by, JSON if it reads as such."""
    if isinstance(old, str):
        return text
    if old is None:
        try:
            json.loads(text)
        except ValueError, RecursionError:
            return text
    return parse_json(text, f"The value of {name}")


async def approve(
    engine: Engine,
    given: str,
    *,
    whole: str | None,
    settings: Sequence[str],
    in_editor: bool,
    reason: str | None,
    force: bool,
) -> None:
    step = await finding.find_step(engine, given, "proposed", "approved")
    editing = whole is not None or bool(settings) or in_editor
    if step.status != "proposed" and (step.status != "approved" or editing):
        _refuse(step, "edit" if step.status == "approved" else "approve")
    view, _ = await _present(engine, step)
    if step.status == "approved":
        insist("It is approved already, and has not run. Run it now?")
    else:
        arguments = _edited(view["arguments"], whole, settings, in_editor) if editing else None
        if arguments is not None:
            printing.changes("Your edit", view["arguments"], arguments)
            say()
        insist(f"Approve {step.tool}{' as edited' * editing}?")
        shown = decisions.digest(step)
        await decisions.approve(engine, step.id, by=os_user(), reason=reason, shown=shown, arguments=arguments)
        say("Approved.")
    waiting = None
    try:
        async with launcher(engine, force) as servers:
            await servers.carry_out(step.run_id)
    except NotCarriedOut as error:
        waiting = error
    step = await engine.step(step.id)
    if waiting and step.status in ("approved", "started"):
        fail(why_waiting(waiting), QUEUED)
    if (result := await engine.masked_value(step.result)) is not None:
        printing.section("Result", display.value_lines(views.plain_result(result)), printing.VALUE_LINES_MAX)
    _report_approved(step, await engine.run(step.run_id))
    if waiting:
        fail(f"The rest of its saga is {why_waiting(waiting)}", QUEUED)


def _report_approved(step: Step, run: Run) -> None:
    # A tool's error is its own text, and must not start a line of ours.
    why = display.visible(step.detail.get("error") or run.detail.get("cause") or run.flag or "").rstrip(".")
    if step.status == "completed":
        say(f"Done: {step.tool} ran.", "green")
        if run.status in ("failed", "compensated"):
            fail(f"Its saga then ended {run.status}: {why}. See sagaflow-mcp show {run.id}")
    elif step.status == "approved" and run.kind != "call":
        say("It has not run yet. It runs once its saga is committed and all of the saga's proposals are approved.")
    elif step.status == "proposed":
        why = display.visible(step.detail["proposal"]["why"]).rstrip(".")
        fail(f"NOT DONE: {why}. Look again with sagaflow-mcp approve {step.id}")
    elif step.status in ("unknown", "started"):
        fail(
            f"It may or may not have happened: {why}. "
            f"Find out, then run sagaflow-mcp resolve {step.id} with --applied or --not-applied."
        )
    else:
        fail(f"NOT DONE: {step.tool} is {step.status}{f': {why}' if why else ''}.")


async def _report_unwinding(engine: Engine, run_id: str, force: bool) -> None:
    run = await _carry_out(engine, run_id, force)
    if run.is_open:
        fail(f"NOT DONE: saga {run.id} is not undone yet. {run.flag or 'It goes on in its server'}.", QUEUED)
    report = run.detail.get("report") or Report(undone=[], standing=[])
    say(f"Its saga ended {run.status}, with {printing.count(len(report['undone']), 'step')} undone.")
    if report["standing"]:
        printing.section("Still standing", [f"{one['step_id']}: {one['reason']}" for one in report["standing"]])
        raise typer.Exit(NOT_DONE)


async def reject(engine: Engine, given: str, reason: str | None, force: bool) -> None:
    step = await finding.find_step(engine, given, "proposed", "approved")
    if step.status not in ("proposed", "approved"):
        _refuse(step, "reject")
    _, run = await _present(engine, step)
    if run.kind != "call":
        standing = sum(one.stands for one in await engine.journal.read(queries.steps_of(run.id)))
        say(f"Rejecting it also undoes its saga, which has done {printing.count(standing, 'step')}.", "yellow")
    insist(f"Reject {step.tool}?")
    await decisions.reject(engine, step.id, by=os_user(), reason=reason, shown=decisions.digest(step))
    say(f"Rejected: {step.tool} will not run.")
    if run.kind != "call":
        await _report_unwinding(engine, run.id, force)


async def resolve(
    engine: Engine, given: str, applied: bool, result: str | None, reason: str | None, force: bool
) -> None:
    value = decisions.NO_RESULT if result is None else parse_json(result, "--result")
    step = await finding.find_step(engine, given, "unknown", "undo_failed")
    corrects = step.status == "completed" and "resolved" in step.detail and result is not None
    if step.status not in ("unknown", "undo_failed") and not corrects:
        _refuse(step, "resolve")
    if result is not None and step.status == "undo_failed":
        fail(f"Step {step.id} has its result. It is its undo that is in question: leave out --result.", BAD_USAGE)
    await _present(engine, step)
    subject = f"the undo of {step.tool}" if step.status == "undo_failed" else step.tool
    if result is not None:
        printing.section("The result that you give, which its undo will act on", display.value_lines(value))
        say()
    if applied and result is None and step.status == "unknown" and step.kind == "step":
        say("Without --result it cannot be undone later.", "yellow")
    if not applied:
        say("It can then be tried again. If it did happen, it would happen twice.", "yellow")
    insist(f"Record that {subject} {'DID' if applied else 'did NOT'} happen?")
    await as_shown.require(engine, step.id, as_shown.version(step))
    step = await decisions.resolve(engine, step.id, applied=applied, by=os_user(), result=value, reason=reason)
    say(f"Recorded: step {step.id} is {step.status}.")
    run = await engine.run(step.run_id)
    if run.is_open:
        await (_carry_out if run.goes_forward else _report_unwinding)(engine, run.id, force)
    elif run.status == "failed" and step.status == "completed" and step.undoable:
        say(f"Its run has closed, so it stands. To take it back: sagaflow-mcp undo {step.id}", "yellow")


async def cancel(engine: Engine, given: str, force: bool) -> None:
    row = await finding.find(engine, given)
    run = row if isinstance(row, Run) else await engine.run(row.run_id)
    if may_stop := run.goes_forward and run.kind != "undo":
        printing.run(await history.show(engine, run))
        say()
        insist("Stop this run and undo what it has done?")
    if not (may_stop and await decisions.cancel(engine, run.id)):
        fail(f"Run {run.id} is not going forward, so it cannot be cancelled. sagaflow-mcp undo takes back its work.")
    await _report_unwinding(engine, run.id, force)


async def dismiss(engine: Engine, given: str, force: bool) -> None:
    row = await finding.find(engine, given)
    if isinstance(row, Run) and row.flag:
        printing.run(await history.show(engine, row))
        say()
        insist("Try this run again?" if row.is_open else "Keep what stands, and take it off the list?")
        await decisions.dismiss(engine, row.id)
        if row.is_open and (await _carry_out(engine, row.id, force)).flag:
            fail(f"Run {row.id} is stuck again. See sagaflow-mcp show {row.id}")
    elif isinstance(row, Step) and row.status == "undo_failed" and not row.undo_in_doubt:
        await _present(engine, row)
        insist("Give up on undoing it, and take it off the list?")
        await as_shown.require(engine, row.id, as_shown.version(row))
        await decisions.resolve(engine, row.id, applied=False, by=os_user())
    else:
        fail(f"{row.id} is neither a flagged run nor an undo that was refused or met a conflict.")
    say("Dismissed.")
