"""Making records safe to look at: nothing hidden, nothing reordered, and changes as a diff."""

import difflib
import json
import re
import unicodedata
from typing import Any, Literal, NamedTuple

_UNUSUAL = re.compile(r"[^ -~]")
# Controls, formatting (direction marks, zero widths, tags), surrogates, private and unassigned, odd spaces.
_HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp", "Zs"})
# Letters and marks by category, but drawn as nothing: fillers, joiners and variation selectors.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")
# Matching takes time that grows with the square of this. Beyond it, the changed block is shown whole.
_MATCHED_LINES_MAX = 2000


def visible(text: str, *, keep: str = "") -> str:
    """The text with each invisible, control or direction-changing character spelled out, as ⟨U+202E⟩.

    Characters in `keep`, such as line breaks and tabs, stay. The result still needs escaping in a page.
    """

    def spell(match: re.Match[str]) -> str:
        character = match.group()
        hidden = unicodedata.category(character) in _HIDDEN_CATEGORIES or _BLANK.match(character)
        return f"⟨U+{ord(character):04X}⟩" if hidden and character not in keep else character

    return _UNUSUAL.sub(spell, text)


def value_lines(value: Any) -> list[str]:
    """A whole JSON value as visible lines. Text of several lines is set out as such, each behind a bar."""
    if isinstance(value, str) and "\n" in value:
        return [f"| {visible(line, keep=chr(9))}" for line in value.split("\n")]
    if isinstance(value, dict) and value:
        labelled = [(f"{name if name.isidentifier() else _json(name)}:", item) for name, item in value.items()]
    elif isinstance(value, list) and value:
        labelled = [("-", item) for item in value]
    else:
        return [visible(_json(value))]
    lines = []
    for label, item in labelled:
        inner = value_lines(item)
        if len(inner) == 1 and not (item and isinstance(item, dict | list)):
            lines.append(f"{visible(label)} {inner[0]}")
        else:
            lines += [visible(label), *(f"  {line}" for line in inner)]
    return lines


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class DiffLine(NamedTuple):
    kind: Literal["same", "removed", "added", "skipped"]
    text: str  # already visible; for "skipped", how many unchanged lines are left out


def diff(before: Any, after: Any, *, context: int = 3) -> list[DiffLine]:
    """How one JSON value became another, line by line. Empty if they read the same."""
    old, new = value_lines(before), value_lines(after)
    if old == new:
        return []
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    gone, came = old[start : len(old) - end], new[start : len(new) - end]
    lines = _unchanged(old[:start], 0, context)
    blocks = [("replace", 0, len(gone), 0, len(came))]
    if max(len(gone), len(came)) <= _MATCHED_LINES_MAX:
        blocks = list(difflib.SequenceMatcher(None, gone, came).get_opcodes())
    for how, old_from, old_to, new_from, new_to in blocks:
        if how == "equal":
            lines += _unchanged(gone[old_from:old_to], context, context)
        else:
            lines += [DiffLine("removed", line) for line in gone[old_from:old_to]]
            lines += [DiffLine("added", line) for line in came[new_from:new_to]]
    return lines + _unchanged(old[len(old) - end :], context, 0)


def _shared(old: list[str], new: list[str]) -> int:
    differing = (at for at, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    return next(differing, min(len(old), len(new)))


def _unchanged(lines: list[str], first: int, last: int) -> list[DiffLine]:
    same = [DiffLine("same", line) for line in lines]
    skipped = len(same) - first - last
    if skipped < 2:
        return same
    return [*same[:first], DiffLine("skipped", f"{skipped:,} unchanged lines"), *same[len(same) - last :]]
