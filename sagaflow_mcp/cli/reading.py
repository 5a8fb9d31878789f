"""The work of the commands that only read."""

import asyncio
import json
from dataclasses import replace
from typing import Any, TextIO

from sagaflow_mcp.cli import finding, printing
from sagaflow_mcp.cli.common import print_json, say
from sagaflow_mcp.engine import history
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model import views
from sagaflow_mcp.model.records import Run, Step
from sagaflow_mcp.model.search import Search
lazy from sagaflow_mcp.engine import file_states, intents, selecting

_FOLLOW_SECONDS = 0.3
_FOLLOWED_STEPS = 500
_LISTED_MAX = 1000
_KEPT = {"as the undo found it": "found_by_undo", "before the step": "before"}


def _listed(step: Step) -> dict[str, object]:
    return {**views.listed(step), "server": step.server, "tenant": step.tenant}


async def log(engine: Engine, search: Search, as_json: bool) -> None:
    steps, cursor = await history.page(engine, search)
    if not steps:
        await finding.require_known(engine, "server", search.server)
    if as_json:
        return print_json({"steps": [_listed(step) for step in steps], "next_cursor": cursor})
    if not steps:
        return say(f"No steps found in {engine.journal.driver.place}.")
    printing.steps_table(steps)
    if cursor:
        say(f"There are older ones: raise --limit, or add --cursor {cursor}")


async def follow(engine: Engine, search: Search, as_json: bool) -> None:
    """The latest steps, oldest first, then each new one and each change of status among the recent ones."""
    window = max(_FOLLOWED_STEPS, search.limit)
    recent, _ = await history.page(engine, replace(search, limit=window))
    fresh, headed = recent[: search.limit], True
    while True:
        if as_json:
            for step in reversed(fresh):
                print_json(_listed(step), indent=None)
        elif fresh or headed:
            printing.steps_table(fresh[::-1], headed=headed)
        seen, newest = {(step.id, step.status) for step in recent}, recent[0].position if recent else 0
        await asyncio.sleep(_FOLLOW_SECONDS)
        recent = []
        async for step in selecting.every_step(engine, search):
            if len(recent) >= window and step.position <= newest:
                break
            recent.append(step)
        fresh, headed = [step for step in recent if (step.id, step.status) not in seen], False


async def show(engine: Engine, given: str, as_json: bool, full: bool) -> None:
    row = await finding.find(engine, given)
    view = await history.show(engine, row)
    if as_json:
        print_json(view)
    elif isinstance(row, Run):
        printing.run(view)
    else:
        await print_step(engine, view, full=full)


async def print_step(engine: Engine, view: dict[str, Any], *, full: bool = False) -> None:
    pairs = {"Before and after": ("before", "after"), "Changed since, as the undo found it": ("after", "found_by_undo")}
    diffs = {
        title: await file_states.comparable(engine, view.get(old), view[new], view["arguments"])
        for title, (old, new) in pairs.items()
        if new in view
    }
    printing.step(view, diffs, full=full)
    if kept := [line for label, name in _KEPT.items() for line in await _kept_files(engine, label, view.get(name))]:
        printing.section(
            "Kept files (sagaflow-mcp snapshot HASH FILE writes one out)",
            kept,
            None if full else printing.VALUE_LINES_MAX,
        )


async def _kept_files(engine: Engine, label: str, state: Any) -> list[str]:
    files = state.get("files") if isinstance(state, dict) else None
    lines = []
    for path, node in files.items() if isinstance(files, dict) else ():
        digest = str(node.get("hash")) if isinstance(node, dict) else ""
        if digest.startswith("file-") and await engine.journal.read(queries.blob(digest)) is not None:
            lines.append(f"{digest}  {path}, {label}")
    return lines


def _advice(step: Step) -> str:
    if step.status == "proposed":
        return "Waiting for approval (sagaflow-mcp approve ID, or reject ID)"
    if step.status == "approved":
        return "Approved, and waiting for their server or saga (sagaflow-mcp approve ID tries again)"
    if step.status == "unknown" or step.undo_in_doubt:
        return "Outcome unknown (find out, then sagaflow-mcp resolve ID --applied or --not-applied)"
    if step.detail.get("undo", {}).get("trouble") == "conflict":
        return "Changed since, so not undone (sagaflow-mcp undo ID --force, or dismiss ID to keep it)"
    return "Undo failed (sagaflow-mcp undo ID tries again, dismiss ID keeps it)"


async def pending(engine: Engine, tenant: str | None, server: str | None, as_json: bool) -> None:
    await finding.require_known(engine, "server", server)
    steps, runs = await history.needing_a_person(engine, tenant)
    approved = await engine.journal.read(queries.steps_with_status("approved", tenant, _LISTED_MAX))
    steps, approved = ([step for step in some if server in (None, step.server)] for some in (steps, approved))
    runs = [run for run in runs if server in (None, run.server)]
    paused_by = await engine.journal.read(queries.setting(intents.PAUSED))
    if as_json:
        shown = [view async for view in history.show_each(engine, steps)]
        return print_json(
            {
                "steps": [{**_listed(step), **view} for step, view in zip(steps, shown, strict=True)],
                "runs": [await history.show(engine, run) for run in runs],
                "approved": [_listed(step) for step in approved],
                "paused_by": paused_by,
            }
        )
    if paused_by:
        say(f"{paused_by} paused all writes. sagaflow-mcp resume lets them go on.", "yellow")
    if not steps and not runs:
        say("Nothing needs a person.")
    groups: dict[str, list[Step]] = {}
    for step in steps + [step for step in approved if step.is_write]:
        groups.setdefault(_advice(step), []).append(step)
    for advice, group in groups.items():
        say(advice, bold=True)
        printing.steps_table(group)
        say()
    if runs:
        say("Sagas to look at (sagaflow-mcp show ID, then undo ID or dismiss ID)", bold=True)
        printing.table(
            ("RUN", "SERVER", "STATUS", "WHY"), [(r.id, r.server, r.status, f"{r.name}: {r.flag}") for r in runs]
        )


async def export(engine: Engine, search: Search, file: TextIO) -> int:
    written = 0
    async for steps in history.pages(engine, search):
        async for view in history.show_each(engine, steps):
            file.write(json.dumps(view) + "\n")
        written += len(steps)
    return written
