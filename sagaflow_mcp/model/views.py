"""Records as people and models read them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sagaflow_mcp.model import stored
from sagaflow_mcp.model.errors import receipt_of
from sagaflow_mcp.model.records import Run, Standing, Step
from sagaflow_mcp.model.repeats import veto
from sagaflow_mcp.model.values import clip, readable, shorten, timestamp

_SUMMARY_PART_CHARACTERS = 160
_ENVELOPE = {"_meta", "content", "structuredContent"}
_BLOCK_TYPES = ("text", "image", "audio", "resource", "resource_link")


def plain_result(value: Any) -> Any:
    """What a wrapped tool said, without the protocol's envelope. Any other result is left as it is."""
    blocks = value.get("content") if isinstance(value, dict) and value.keys() <= _ENVELOPE else None
    if not isinstance(blocks, list):
        return value
    if not blocks:
        return value.get("structuredContent", value)
    if not (isinstance(blocks[0], dict) and blocks[0].get("type") in _BLOCK_TYPES):
        return value
    # An excerpt ends its list with text that says how much is left out.
    text = "\n".join(str(one.get("text", f"[{one.get('type')}]") if isinstance(one, dict) else one) for one in blocks)
    with suppress(ValueError, RecursionError):
        if isinstance(data := json.loads(text), dict | list):
            return data
    return text


def _part(value: Any) -> str:
    return clip(readable(shorten(value, _SUMMARY_PART_CHARACTERS)), 2 * _SUMMARY_PART_CHARACTERS)


def summary(step: Step) -> str:
    """One line: the arguments, what came of them, and what a person did about it."""
    detail = step.detail
    line = _part(stored.excerpt(step.args))
    if step.result not in (None, "null"):
        line += f" -> {_part(plain_result(stored.excerpt(step.result)))}"
    remarks = [detail.get("error")]
    if decision := veto(step):
        remarks += [
            f"{'rejected' if step.status == 'rejected' else 'undone'} by {decision['by']}",
            decision["reason"],
        ]
    elif "decision" in detail:
        remarks.append(f"{'edited and ' if 'edited_from' in detail else ''}approved by {detail['decision']['by']}")
    if step.status == "undo_failed":
        remarks.append(detail.get("undo", {}).get("reason"))
    said = "; ".join(clip(remark, _SUMMARY_PART_CHARACTERS) for remark in remarks if remark)
    return f"{line} ({said})" if said else line


def outline(step: Step) -> dict[str, Any]:
    """All that an agent may see of another server's step."""
    return {
        "step_id": step.id,
        "run_id": step.run_id,
        "tool": step.tool,
        "status": step.status,
        "at": timestamp(step.at),
    }


def listed(step: Step) -> dict[str, Any]:
    return {**outline(step), "summary": summary(step), "actor": step.actor}


def _dated(record: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: timestamp(value) if name in ("at", "expires_at") else value
        for name, value in record.items()
        if value is not None and name != "found"
    }


def step_view(step: Step, run: Run | None) -> dict[str, Any]:
    """Everything about a step but its stored values."""
    detail = step.detail
    attempts = detail.get("attempts")
    if not attempts and step.ended_at and step.kind != "wait" and (step.stands or step.status == "undone"):
        attempts = [
            {
                "at": step.ended_at,
                "outcome": "unknown" if step.status == "unknown" else "completed",
                "error": None,
            }
        ]
    undo = detail.get("undo")
    view = {
        **outline(step),
        "name": step.name,
        "kind": step.kind,
        "server": step.server,
        "tenant": step.tenant,
        "actor": step.actor,
        "goal": run.name if run and run.kind == "agent" else None,
        "in_saga": run is not None and run.kind != "call",
        "resource": step.resource,
        "undoable": receipt_of(step)["undoable"],
        "error": detail.get("error"),
        "note": detail.get("note"),
        "repeat_of": detail.get("repeat_of"),
        "attempts": [_dated(attempt) for attempt in attempts or ()],
        "proposal": _dated(detail["proposal"]) if "proposal" in detail else None,
        "approver": detail["decision"]["by"] if "decision" in detail and step.status != "rejected" else None,
        "decision": _dated(detail["decision"]) if "decision" in detail else None,
        "resolved": _dated(detail["resolved"]) if "resolved" in detail else None,
        "undo": undo and {**_dated(undo), "attempts": [_dated(one) for one in undo.get("attempts", ())]},
    }
    return {name: value for name, value in view.items() if value is not None}


def run_view(run: Run, steps: Sequence[Step], children: Sequence[Run]) -> dict[str, Any]:
    detail = run.detail
    head = next((step for step in steps if step.kind == "saga"), None)
    view = {
        "run_id": run.id,
        "kind": run.kind,
        "goal" if run.kind == "agent" else "name": run.name,
        "status": run.status,
        "phase": run.phase if run.is_open else None,
        "server": run.server,
        "tenant": run.tenant,
        "actor": run.actor,
        "at": timestamp(run.at),
        "ended_at": run.ended_at and timestamp(run.ended_at),
        "parent_id": run.parent_id,
        "linked_runs": [child.id for child in children if not child.detail.get("preview")] or None,
        "flag": run.flag,
        "cause": detail.get("cause"),
        "failed_step": detail.get("failed_step"),
        "input": head and stored.excerpt(head.args),
        "output": head and stored.excerpt(head.result),
        "standing": _still_standing(detail["report"]["standing"], steps) if "report" in detail else None,
        "steps": [{**listed(step), "name": step.name} for step in steps if step is not head],
    }
    return {name: value for name, value in view.items() if value is not None}


def _still_standing(reported: Sequence[Standing], steps: Sequence[Step]) -> list[Standing]:
    """A report is of the moment when its run closed. A person may have resolved or undone a step since."""
    gone = {step.id for step in steps if not step.stands}
    settled = {step.id for step in steps if step.status == "completed" and "resolved" in step.detail}
    why = "a person found that it is in place after its run had closed. Undo it, or keep it"
    return [
        Standing(step_id=one["step_id"], reason=why) if one["step_id"] in settled else one
        for one in reported
        if one["step_id"] not in gone
    ]
