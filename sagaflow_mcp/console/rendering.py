"""Templates, and the words that they use. All text is escaped and has its invisible characters spelled out."""

import json
import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from sagaflow_mcp.model import display, views
from sagaflow_mcp.model.records import STEP_STATUSES
from sagaflow_mcp.model.values import timestamp

# For each status of a step or a run: what a person calls it, and its colour.
_STATUSES = {
    "proposed": ("Needs approval", "ask"),
    "approved": ("Approved, not run yet", "busy"),
    "rejected": ("Rejected", "off"),
    "expired": ("Expired", "off"),
    "withdrawn": ("Withdrawn", "off"),
    "started": ("Running", "busy"),
    "completed": ("Done", "good"),
    "failed": ("Failed", "bad"),
    "unknown": ("Outcome unknown", "bad"),
    "undoing": ("Being undone", "busy"),
    "undone": ("Undone", "back"),
    "undo_failed": ("Not undone", "bad"),
    "running": ("Open", "busy"),
    "compensated": ("Undone", "back"),
    "cancelled": ("Cancelled", "off"),
}
_SPELLED = re.compile(r"⟨U\+[0-9A-F]{4,6}⟩")


def _finalize(value: Any) -> Any:
    return display.visible(value, keep="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value


def marked(text: str) -> Markup:
    """Text with its spelled-out characters highlighted."""
    return Markup(_SPELLED.sub(r"<mark>\g<0></mark>", str(escape(display.visible(text, keep="\n\t")))))


def as_text(value: Any) -> str:
    return "\n".join(display.value_lines(value))


def editable(value: Any) -> str:
    return escaped_in_json(json.dumps(value, ensure_ascii=False, indent=2))


def escaped_in_json(text: str) -> Markup:
    """Invisible characters as JSON escapes, so that they can be seen and still mean the same."""

    def spell(match: re.Match[str]) -> str:
        character = match.group()
        return character if display.visible(character) == character else json.dumps(character)[1:-1]

    return escape(re.sub(r"[^ -~\r\n\t]", spell, text))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:].rstrip(".") + "."


@cache
def environment() -> Environment:
    templates = Environment(
        loader=PackageLoader("sagaflow_mcp.console"),
        autoescape=True,
        finalize=_finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters.update(
        marked=marked,
        as_text=as_text,
        editable=editable,
        escaped_in_json=escaped_in_json,
        plain_result=views.plain_result,
        sentence=sentence,
        summary=views.summary,
        timestamp=timestamp,
    )
    templates.globals.update(diff=display.diff, statuses=_STATUSES, step_statuses=STEP_STATUSES)
    return templates
