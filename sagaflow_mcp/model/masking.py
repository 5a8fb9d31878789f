"""Finding secrets in values and text, and hiding them."""

import json
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

MASK = "***"
Path = list[str | int]

# A secret shorter than this is hidden in its own field but not hunted through other text.
_SHORTEST_HUNTED = 4
_ENDINGS = (
    r"pass(?:word|wd|phrase|code)s?|secrets?|token|credentials?|authorization|cookies?|cvv|cvc"
    r"|(?:api|access|private|secret|signing|encryption|license|auth)[_ -]?keys?|card[_ -]?number"
)
_CREDENTIAL_NAME = re.compile(
    rf"(?:{_ENDINGS}|(?:^|[_ .-])(?:pass|pwd|pin|otp|jwt|auth|bearer|ssn))(?:[_ -]?(?:\d+|value|hash|header))?$"
    r"|(?:^|[_ .-])(?:password|secret)[_ .-]"
)
_HINTS = re.compile(r"pass|secret|token|credential|auth|cookie|cv[vc]|key|card|pwd|pin|otp|jwt|bearer|ssn|://")
_CAMEL_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_URL_PASSWORD = re.compile(r"(://[^\s/:@\"']{0,256}:)([^\s/\"']{1,512})(?=@)")
_ASSIGNMENT = re.compile(
    rf"""((?:{_ENDINGS})(?:["']\s?:\s?|\s?=\s?|:\s?(?=bearer |basic )))"""
    r"""("(?:[^"\\\n]|\\.){1,4096}"|'[^'\n]{1,4096}'|(?:bearer |basic )?[^\s"'&,;(){}\[\]]{1,4096})""",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)
def _matches_credential(name: str) -> bool:
    return _CREDENTIAL_NAME.search(_CAMEL_HUMP.sub("_", name).lower()) is not None


def is_credential_name(name: str) -> bool:
    return _matches_credential(name[-64:])


def may_hold_secret(text: str) -> bool:
    """A quick test that lets most values skip the search."""
    return _HINTS.search(text.lower()) is not None


def mask_text(text: str, known: Collection[str] = ()) -> str:
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST_HUNTED:
            for spelling in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1]):
                text = text.replace(spelling, MASK)
        elif text == secret:
            return MASK
    if not may_hold_secret(text):
        return text
    return _ASSIGNMENT.sub(_mask_assignment, _URL_PASSWORD.sub(rf"\1{MASK}", text))


def _mask_assignment(match: re.Match[str]) -> str:
    quote = match[2][0] if match[2][0] in "\"'" else ""
    return f"{match[1]}{quote}{MASK}{quote}"


def _is_secret_field(name: str, value: Any, fields: Collection[str]) -> bool:
    if value is None or isinstance(value, bool) or value == "":
        return False
    return name in fields or is_credential_name(name)


def find_secrets(value: Any, fields: Collection[str] = ()) -> Iterator[str]:
    """The secrets in a value, so that they can be hidden wherever else they are echoed."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item) if _is_secret_field(name, item, fields) else find_secrets(item, fields)
    elif isinstance(value, list):
        for item in value:
            yield from find_secrets(item, fields)
    elif isinstance(value, str) and "://" in value:
        yield from (match[2] for match in _URL_PASSWORD.finditer(value))


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None and not isinstance(value, bool) and len(text := str(value)) >= _SHORTEST_HUNTED:
        yield text
        if text.lower().startswith(("bearer ", "basic ")):
            yield text.partition(" ")[2]


def mask(value: Any, fields: Collection[str] = (), known: Collection[str] = ()) -> tuple[Any, list[tuple[Path, Any]]]:
    """The value with its secrets hidden, and what was taken from where."""
    taken: list[tuple[Path, Any]] = []

    def walk(item: Any, path: Path) -> Any:
        if isinstance(item, dict):
            mark = len(taken)
            masked = {
                mask_text(name, known) if known and len(name) >= _SHORTEST_HUNTED else name: (
                    take(inner, [*path, name], MASK)
                    if _is_secret_field(name, inner, fields)
                    else walk(inner, [*path, name])
                )
                for name, inner in item.items()
            }
            if masked.keys() == item.keys():
                return masked
            del taken[mark:]  # a secret was used as a key, so the paths below here lead nowhere
            return take(item, path, masked)
        if isinstance(item, list | tuple):
            return [walk(inner, [*path, index]) for index, inner in enumerate(item)]
        if isinstance(item, str):
            hidden = mask_text(item, known)
            return item if hidden == item else take(item, path, hidden)
        return take(item, path, MASK) if type(item) is int and str(item) in known else item

    def take(original: Any, path: Path, shown: Any) -> Any:
        taken.append((path, original))
        return shown

    return walk(value, []), taken


def unmask(value: Any, taken: list[tuple[Path, Any]]) -> Any:
    """Put back what `mask` took. Changes `value` in place."""
    root = [value]
    for path, original in taken:
        *above, last = [0, *path]
        parent: Any = root
        for part in above:
            parent = parent[part]
        parent[last] = original
    return root[0]


def keep_secrets(edited: Any, shown: Any, whole: Any) -> Any:
    """A person's edit of masked arguments, with the secrets that they left alone put back."""
    if edited == shown:
        return whole if shown != whole else edited
    if isinstance(edited, dict) and isinstance(shown, dict) and isinstance(whole, dict):
        return {
            name: keep_secrets(item, shown[name], whole[name]) if name in shown and name in whole else item
            for name, item in edited.items()
        }
    if isinstance(edited, list) and isinstance(shown, list) and len(edited) == len(shown):
        return [keep_secrets(*three) for three in zip(edited, shown, whole, strict=True)]
    if shown != whole and MASK in json.dumps(edited):
        raise ValueError(f"an edited value still holds {MASK} in place of a secret; type that value in full")
    return edited


def hidden_fields(shown: Any, whole: Any) -> Iterator[str]:
    """The names of the fields that were masked outright."""
    if isinstance(shown, dict) and isinstance(whole, dict):
        for name in shown.keys() & whole.keys():
            yield from ([name] if shown[name] == MASK != whole[name] else hidden_fields(shown[name], whole[name]))
    elif isinstance(shown, list) and isinstance(whole, list):
        for pair in zip(shown, whole, strict=False):
            yield from hidden_fields(*pair)
