"""A run's view told as text, or drawn for Mermaid."""

from collections.abc import Mapping
from typing import Any

from sagaflow_mcp.model.display import visible


def as_text(run: Mapping[str, Any]) -> str:
    lines = [f"{run.get('goal') or run.get('name')} (run {run['run_id']}): {run['status']}"]
    lines += [
        f"  {number}. {step['name']}: {step['status']}  {step['summary']}"
        for number, step in enumerate(run["steps"], 1)
    ]
    lines += [f"  {label}: {run[label]}" for label in ("cause", "flag") if label in run]
    lines += [f"  standing: {one['step_id']}: {one['reason']}" for one in run.get("standing", ())]
    return "\n".join(map(visible, lines))


def as_mermaid(run: Mapping[str, Any]) -> str:
    steps = run["steps"]
    lines = ["flowchart TD", f'  s0(["{_label(run.get("goal") or run.get("name", ""))}"])']
    for number, step in enumerate(steps, 1):
        lines.append(f'  s{number - 1} --> s{number}["{_label(step["name"])}: {_label(step["status"])}"]')
    last = f"s{len(steps)}"
    for number, step in reversed(list(enumerate(steps, 1))):
        if step["status"] in ("undone", "undo_failed"):
            lines.append(f'  {last} -.-> u{number}["undo {_label(step["name"])}: {_label(step["status"])}"]')
            last = f"u{number}"
    return "\n".join([*lines, f'  {last} --> ending(["{run["status"]}"])'])


def _label(text: str) -> str:
    """Mermaid's entity codes keep a name from being read as syntax or markup."""
    return "".join(letter if letter.isalnum() or letter in " _-./," else f"#{ord(letter)};" for letter in text)
