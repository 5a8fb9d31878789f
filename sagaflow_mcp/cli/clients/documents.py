"""JSON (with comments) and TOML, edited in place so that the rest of the text stays as it is."""

import difflib
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import tomlkit
from tomlkit.exceptions import TOMLKitError

Keys = Sequence[str]
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*.*?\*/)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[}}\]])")
_GAP = re.compile(r"[\s,:]*")
_decode_at = json.JSONDecoder().raw_decode


class Document(Protocol):
    """Text that does not parse raises ValueError, naming the line."""

    @property
    def text(self) -> str: ...
    @property
    def data(self) -> Any: ...
    def put(self, keys: Keys, value: Any) -> None: ...
    def remove(self, keys: Keys) -> None: ...
    def prepend(self, keys: Keys, items: Sequence[str]) -> None: ...
    def drop_first(self, keys: Keys, count: int) -> None: ...


def _blank(pattern: re.Pattern[str], text: str) -> str:
    """The text with the pattern's first group turned into spaces, so that every position stays true."""
    return pattern.sub(lambda match: re.sub(r"[^\r\n]", " ", match[1]) if match[1] else match[0], text)


def _dump(value: Any, indent: str | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


class _Member(NamedTuple):
    name: str | None
    start: int
    value: int
    end: int


class JsonDocument:
    def __init__(self, text: str) -> None:
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._read(text if _blank(_COMMENT, text).strip() else f"{text}{{}}{self._newline}")

    def _read(self, text: str) -> None:
        self.text, self._bare = text, _blank(_COMMENT, text)
        self._strict = _blank(_TRAILING_COMMA, self._bare)
        self.data = json.loads(self._strict)

    def _splice(self, *edits: tuple[int, int, str]) -> None:
        text = self.text
        for start, end, new in sorted(edits, key=lambda edit: edit[:2])[::-1]:
            text = text[:start] + new.replace("\n", self._newline) + text[end:]
        self._read(text)

    def _past_gap(self, at: int) -> int:
        gap = _GAP.match(self._strict, at)
        return gap.end() if gap else at

    def _members(self, opening: int) -> list[_Member]:
        members, at = [], self._past_gap(opening + 1)
        while self._strict[at] not in "]}":
            name, value = None, at
            if self._strict[opening] == "{":
                name, after = _decode_at(self._strict, at)
                value = self._past_gap(after)
            members.append(_Member(name, at, value, _decode_at(self._strict, value)[1]))
            at = self._past_gap(members[-1].end)
        return members

    def _find(self, keys: Keys) -> _Member | None:
        start = self._past_gap(0)
        found: _Member | None = _Member(None, start, start, len(self._strict.rstrip()))
        for key in keys:
            # Of two members with one name, parsers take the last.
            found = found and {member.name: member for member in self._members(found.value)}.get(key)
        return found

    def _need(self, keys: Keys) -> _Member:
        found = self._find(keys)
        if found is None:
            raise KeyError(keys)
        return found

    def _margin(self, at: int) -> str:
        line = self.text[self.text.rfind("\n", 0, at) + 1 : at]
        return line[: len(line) - len(line.lstrip())]

    def put(self, keys: Keys, value: Any) -> None:
        if found := self._find(keys):
            return self._splice((found.value, found.end, _dump(value)))
        parent = self._find(keys[:-1])
        if parent is None:
            return self.put(keys[:-1], {keys[-1]: value})
        members, outer = self._members(parent.value), self._margin(parent.start)
        # After any comment on the last member, before the space that leads to the closing brace.
        at = len(self.text[: parent.end - 1].rstrip())
        if members and "\n" not in self.text[parent.value : parent.end]:
            new = f" {_dump(keys[-1])}: {_dump(value)}"
        else:
            margin = self._margin(members[-1].start) if members else f"{outer}  "
            body = _dump(value, (margin.removeprefix(outer) or "  ") if isinstance(value, dict) else None)
            new = f"\n{_dump(keys[-1])}: {body}".replace("\n", f"\n{margin}")
            new += "" if members or "\n" in self.text[at : parent.end] else f"\n{outer}"
        if not members:
            self._splice((at, at, new))
        elif "," in self._bare[members[-1].end : parent.end]:
            self._splice((at, at, f"{new},"))
        else:
            self._splice((members[-1].end, members[-1].end, ","), (at, at, new))

    def remove(self, keys: Keys) -> None:
        parent, member = self._need(keys[:-1]), self._need(keys)
        members = self._members(parent.value)
        start, after = len(self.text[: member.start].rstrip()), self._past_gap(member.end)
        if "//" in self.text[self.text.rfind("\n", 0, start) + 1 : start] and "\n" not in self.text[member.end : after]:
            start = member.start  # the line break before it ends a comment
        edits = [(start, member.end, "")]
        comma = self._bare.find(",", member.end, after)
        if comma < 0 and len(members) > 1:
            comma = self._bare.find(",", members[-2].end, member.start)
        if comma >= 0:
            edits.append((comma, comma + 1, ""))
        elif not (self.text[parent.value + 1 : start] + self.text[member.end : parent.end - 1]).strip():
            edits = [(parent.value + 1, parent.end - 1, "")]
        self._splice(*edits)

    def prepend(self, keys: Keys, items: Sequence[str]) -> None:
        array = self._need(keys)
        new = ", ".join(map(_dump, items))
        if members := self._members(array.value):
            self._splice((members[0].start, members[0].start, f"{new}, "))
        else:
            self._splice((array.value + 1, array.value + 1, new))

    def drop_first(self, keys: Keys, count: int) -> None:
        members = self._members(self._need(keys).value)
        end = members[count - 1].end
        comma = self._bare.find(",", end, self._past_gap(end))
        if comma >= 0:
            end = comma + 1 + (self.text[comma + 1] == " ")
        self._splice((members[0].start, end, ""))


class TomlDocument:
    def __init__(self, text: str) -> None:
        self._crlf = text.count("\r\n") == text.count("\n") > 0
        self._root = _parse_toml(text.replace("\r\n", "\n") if self._crlf else text)

    @property
    def text(self) -> str:
        text = self._root.as_string()
        return text.replace("\n", "\r\n") if self._crlf else text

    @property
    def data(self) -> Any:
        return self._root.unwrap()

    def _at(self, keys: Keys) -> Any:
        """None if it is not there."""
        found: Any = self._root
        for key in keys:
            found = None if found is None else found.get(key)
        return found

    def put(self, keys: Keys, value: Any) -> None:
        parent = self._at(keys[:-1])
        if parent is None and len(keys) > 2:
            return self.put(keys[:-1], {keys[-1]: value})
        # Among dotted keys, tomlkit would set a table's header above settings that then belong to it.
        if len(keys) == 2 and isinstance(value, dict) and not isinstance(parent, tomlkit.items.InlineTable):
            text = self._root.as_string()
            gap = "\n" * (bool(text) + bool(text and not text.endswith("\n")))
            self._root = _parse_toml(text + gap + tomlkit.dumps({keys[0]: {keys[1]: value}}))
        else:
            parent[keys[-1]] = _inline(value)

    def remove(self, keys: Keys) -> None:
        """Lines of comment stay: to tomlkit, those above the next table are part of this one."""
        old = self._root.as_string().split("\n")
        del self._at(keys[:-1])[keys[-1]]
        new, lines = self._root.as_string().split("\n"), []
        for how, old_from, old_to, new_from, new_to in difflib.SequenceMatcher(None, old, new).get_opcodes():
            gone = old[old_from:old_to] if how != "equal" else []
            last_setting = max((at for at, line in enumerate(gone) if line.strip()[:1] not in "#"), default=-1)
            following = gone[last_setting + 1 :]
            lines += new[new_from:new_to] + following * any(map(str.strip, following))
        self._root = _parse_toml("\n".join(lines))

    def prepend(self, keys: Keys, items: Sequence[str]) -> None:
        for item in reversed(items):
            self._at(keys).insert(0, item)

    def drop_first(self, keys: Keys, count: int) -> None:
        for _ in range(count):
            del self._at(keys)[0]


def _parse_toml(text: str) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(text)
    except TOMLKitError as error:
        raise ValueError(str(error)) from error


def _inline(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update({name: _inline(item) for name, item in value.items()})
    return table
