"""Records on a terminal. Every piece of their text goes through `styled`, so none of it acts as an escape."""

import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import typer

from sagaflow_mcp.cli.common import say, styled
from sagaflow_mcp.model import display, views
from sagaflow_mcp.model.records import Step

_STATUS_COLOURS = {
    "completed": "green",
    **dict.fromkeys(("proposed", "approved", "started", "undoing", "running"), "yellow"),
    **dict.fromkeys(("unknown", "undo_failed", "failed"), "red"),
    **dict.fromkeys(("undone", "compensated"), "cyan"),
}
_DIFF_MARKS = {"same": (" ", None), "removed": ("-", "red"), "added": ("+", "green"), "skipped": ("…", "cyan")}
_LAST_COLUMN_MIN = 30
VALUE_LINES_MAX = 40


def local_time(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M:%S}"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], *, headed: bool = True) -> None:
    """Aligned columns. The last is cut to fit a terminal, or goes on a line of its own in a narrow one."""
    lines = [list(heads), *([display.visible(cell) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(heads) - 1)]
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    room, gap = columns - sum(widths) - 2 * len(widths), "  "
    if room < _LAST_COLUMN_MIN:
        room, gap = max(columns - 4, _LAST_COLUMN_MIN), "\n    "
    for number, (*cells, last) in list(enumerate(lines))[0 if headed else 1 :]:
        padded = [
            styled(cell.ljust(width), _STATUS_COLOURS.get(cell) if head == "STATUS" else None, bold=not number)
            for cell, width, head in zip(cells, widths, heads, strict=False)
        ]
        last = last if len(last) <= room else f"{last[: room - 1]}…"
        typer.echo("  ".join(padded) + (gap + styled(last, bold=not number) if number or gap == "  " else ""))


def steps_table(steps: Sequence[Step], *, headed: bool = True) -> None:
    rows = [
        (local_time(views.outline(step)["at"]), step.id, step.server, step.tool, step.status, views.summary(step))
        for step in steps
    ]
    table(("WHEN", "STEP", "SERVER", "TOOL", "STATUS", "WHAT"), rows, headed=headed)


def trail(listed: Sequence[Mapping[str, Any]]) -> None:
    rows = [(step["step_id"], step["name"], step["status"], step["summary"]) for step in listed]
    table(("STEP", "NAME", "STATUS", "WHAT"), rows)


def fields(named: Mapping[str, object]) -> None:
    shown = {name: value for name, value in named.items() if value}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        say(f"  {name.ljust(width)}  {value}")


def section(title: str, lines: Sequence[str], most: int | None = None) -> None:
    say()
    say(title, bold=True)
    for line in lines[:most]:
        say(f"  {line}")
    if most is not None and len(lines) > most:
        say(f"  … {len(lines) - most:,} more lines: see them with sagaflow-mcp show --full", "cyan")


def changes(title: str, before: Any, after: Any) -> None:
    lines = display.diff(before, after)
    section(title, [] if lines else ["(no change)"])
    for line in lines:
        mark, colour = _DIFF_MARKS[line.kind]
        say(f"{mark} {line.text}", colour)


def _who(decision: Mapping[str, Any] | None) -> str | None:
    if not decision:
        return None
    reason = f": {decision['reason']}" if decision.get("reason") else ""
    return f"by {decision.get('by', 'the agent or its saga')} at {local_time(decision['at'])}{reason}"


def _heading(name: str, status: str, row_id: str) -> None:
    typer.echo(f"{styled(name, bold=True)}  {styled(status, _STATUS_COLOURS.get(status))}  {styled(row_id)}")


def step(view: Mapping[str, Any], diffs: Mapping[str, tuple[Any, Any]], *, full: bool = False) -> None:
    """Everything about a step. Its arguments are never cut short."""
    proposal, most = view.get("proposal", {}), None if full else VALUE_LINES_MAX
    waiting = view["status"] in ("proposed", "approved")
    _heading(view["tool"], view["status"], view["step_id"])
    fields(
        {
            "server": view["server"],
            "actor": f"{view['actor']} (tenant {view['tenant']})",
            "when": local_time(view["at"]),
            "goal": view.get("goal"),
            "saga": view["in_saga"] and view["run_id"],
            "changes": view.get("resource"),
            "undo": {"step": "possible", "irreversible": "NOT possible"}.get(view["kind"])
            if waiting
            else view["undoable"] and f"sagaflow-mcp undo {view['step_id']}",
            "held because": proposal.get("why"),
            "expires": waiting and local_time(proposal["expires_at"]),
            "rejected" if view["status"] == "rejected" else "approved": _who(view.get("decision")),
            "resolved": _who(view.get("resolved")),
            "undone" if view["status"] == "undone" else "undo asked": _who(view.get("undo")),
            "repeats": view.get("repeat_of"),
            "error": view.get("error"),
            "note": view.get("note"),
        }
    )
    if proposal.get("preview"):
        section("Preview", [f"| {line}" for line in proposal["preview"].split("\n")])
    section("Arguments", display.value_lines(view["arguments"]))
    if "arguments_before_edit" in view:
        changes("Edited by the approver", view["arguments_before_edit"], view["arguments"])
    if view.get("result") is not None:
        section("Result", display.value_lines(view["result"] if full else views.plain_result(view["result"])), most)
    if "before" in view and "after" not in view:
        section("What it would change" if waiting else "Before", display.value_lines(view["before"]), most)
    for title, (old, new) in diffs.items():
        changes(title, old, new)
    for title, attempts in (("Attempts", view["attempts"]), ("Undo attempts", view.get("undo", {}).get("attempts"))):
        if attempts and len(attempts) > 1:
            section(title, [f"{local_time(one['at'])}  {one['outcome']}  {one.get('error', '')}" for one in attempts])


def run(view: Mapping[str, Any]) -> None:
    _heading(view.get("goal") or view.get("name", ""), view["status"], view["run_id"])
    fields(
        {
            "kind": view["kind"],
            "phase": view.get("phase"),
            "server": view["server"],
            "actor": f"{view['actor']} (tenant {view['tenant']})",
            "began": local_time(view["at"]),
            "ended": "ended_at" in view and local_time(view["ended_at"]),
            "cause": view.get("cause"),
            "needs a look": view.get("flag"),
            "linked runs": ", ".join(filter(None, [view.get("parent_id"), *view.get("linked_runs", ())])),
        }
    )
    for name in ("input", "output"):
        if name in view:
            section(name.capitalize(), display.value_lines(view[name]))
    say()
    trail(view["steps"])
    if view.get("standing"):
        section("Left standing", [f"{one['step_id']}: {one['reason']}" for one in view["standing"]])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
