"""Finding secrets in values and text, hiding them, and putting them back."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any
from urllib.parse import unquote

from sagaflow_mcp.model import credentials
from sagaflow_mcp.model.credentials import is_credential_name as is_credential_name
from sagaflow_mcp.model.credentials import may_hold_secret as may_hold_secret
from sagaflow_mcp.model.echoes import SHORTEST_HUNTED, Secrets
from sagaflow_mcp.model.values import canonical, encode

MASK = "***"
# What `mask` took from a value: None if nothing, `[original]` if it replaced the value, or, by key or
# index, what it took from each of the value's items.
Taken = list[Any] | dict[str, Any] | None

_COVERED = re.compile(rb"\x01+")
_RANDOM_LOOKING = re.compile(r"(?=\D*+\d)\S{8,}")
_NAMING_KEYS = ("name", "key", "Name", "Key")


def mask_text(text: str, known: Collection[str] = ()) -> str:
    return _hide(text, Secrets.of(known)) if known or may_hold_secret(text) else text


def _hide(text: str, secrets: Secrets) -> str:
    cover = bytearray()
    by_looks = (credentials.url_passwords(text), credentials.assigned(text), credentials.issued(text))
    for start, end in chain(*by_looks, secrets.within(text)):
        cover = cover or bytearray(len(text))
        cover[start:end] = b"\1" * (end - start)
    if not cover:
        return text
    edges = [0, *(edge for run in _COVERED.finditer(cover) for edge in run.span()), len(text)]
    return MASK.join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _items(value: Any, fields: Collection[str]) -> Iterator[tuple[Any, Any, bool]]:
    """Each key or index, its item, and whether the item is a secret by the name that it is given."""
    if isinstance(value, dict):
        for key, item in value.items():
            names = [key]
            if key in ("value", "Value"):  # as in {"name": "DB_PASSWORD", "value": …}
                names += [name for naming in _NAMING_KEYS if isinstance(name := value.get(naming), str)]
            yield key, item, _has_content(item) and any(_names_secret(name, fields) for name in names)
    else:
        after_flag = False  # as in ["--token", …]
        for index, item in enumerate(value):
            is_flag = isinstance(item, str) and item.startswith("--")
            yield index, item, after_flag and not is_flag and _has_content(item)
            after_flag = is_flag and item[2:].replace("-", "").isalnum() and _takes_secret(item[2:])


def _names_secret(name: Any, fields: Collection[str]) -> bool:
    return isinstance(name, str) and (name in fields or is_credential_name(name))


def _takes_secret(flag: str) -> bool:
    return is_credential_name(flag) and not flag.startswith(("no-", "skip-", "ask-")) and not flag.endswith("stdin")


def _has_content(value: Any) -> bool:
    return not (value is None or isinstance(value, bool) or value in ("", [], {}))


def find_secrets(value: Any, fields: Collection[str] = ()) -> Iterator[str]:
    """The secrets in a value, so that they can be hidden wherever else they are echoed."""
    if isinstance(value, dict | list | tuple):
        for _, item, is_secret in _items(value, fields):
            yield from leaves(item) if is_secret else find_secrets(item, fields)
    elif isinstance(value, str):
        for start, end in credentials.url_passwords(value):
            yield from (text for text in (value[start:end], unquote(value[start:end])) if len(text) >= SHORTEST_HUNTED)
        # In `self.token = token` the value is only a word, and the rest of the text must stay readable.
        found = (value[start:end] for start, end in credentials.assigned(value))
        yield from filter(_RANDOM_LOOKING.fullmatch, found)


def leaves(value: Any) -> Iterator[str]:
    """The texts to hunt for, given a value that is secret as a whole. A login's user name is not one."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from find_secrets(item) if credentials.is_label(str(name)) else leaves(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif _has_content(value) and len(text := str(value)) >= SHORTEST_HUNTED:
        yield text
        yield from find_secrets(text)
        if text[:7].lower().startswith(("bearer ", "basic ", "token ")):
            yield text.partition(" ")[2]


def mask(value: Any, fields: Collection[str] = (), known: Collection[str] = ()) -> tuple[Any, Taken]:
    """The value with its secrets hidden, and what was taken from where."""
    secrets = Secrets.of(known)

    def walk(item: Any) -> tuple[Any, Taken]:
        if isinstance(item, str):
            hidden = _hide(item, secrets)
            return hidden, None if hidden == item else [item]
        if not isinstance(item, dict | list | tuple):
            is_echo = bool(secrets) and type(item) in (int, float) and str(item) in secrets
            return (MASK, [item]) if is_echo else (item, None)
        shown, taken = [], {}
        for key, inner, is_secret in _items(item, fields):
            masked, took = (MASK, [inner]) if is_secret else walk(inner)
            shown.append(masked)
            if took:
                taken[str(key)] = took
        if not isinstance(item, dict):
            return shown, taken or None
        keys = [hide_key(key) for key in item]
        if keys == list(item):
            return dict(zip(keys, shown, strict=True)), taken or None
        return dict(zip(_numbered(keys), shown, strict=True)), [item]

    def hide_key(key: Any) -> Any:
        if not isinstance(key, str) or len(key) < SHORTEST_HUNTED:
            return key
        # The password "password" must not take its own field's name with it.
        return key if key.isalpha() and _names_secret(key, fields) else _hide(key, secrets)

    return walk(value)


def find_and_mask(value: Any, fields: Collection[str] = (), known: Collection[str] = ()) -> tuple[Any, Taken]:
    """`mask`, with the value's own secrets hunted too. They are added to `known` if that is a `Secrets`."""
    secrets = Secrets.of(known)
    secrets.update(find_secrets(value, fields))
    return mask(value, fields, secrets)


def _numbered(keys: list[Any]) -> Iterator[Any]:
    """Keys that masking made equal must not swallow each other's values."""
    counts = Counter(keys)
    return (key if counts[key] == 1 else f"{key} ({place})" for place, key in enumerate(keys, 1))


def unmask(value: Any, taken: Taken) -> Any:
    """Put back what `mask` took. Changes `value` in place."""
    if isinstance(taken, list):
        return taken[0]
    for key, inner in (taken or {}).items():
        at = int(key) if isinstance(value, list) else key
        value[at] = unmask(value[at], inner)
    return value


def keep_secrets(edited: Any, shown: Any, whole: Any) -> Any:
    """A person's edit of masked arguments, with the secrets that they left alone put back."""
    if canonical(edited) == canonical(shown):
        return whole
    if MASK not in encode(edited) or canonical(shown) == canonical(whole):
        return edited
    if isinstance(edited, dict) and isinstance(shown, dict) and shown.keys() == whole.keys():
        return {
            name: keep_secrets(item, shown[name], whole[name]) if name in shown else _typed_in_full(item)
            for name, item in edited.items()
        }
    if isinstance(edited, list) and isinstance(shown, list):
        return _keep_in_list(edited, shown, whole)
    return _typed_in_full(edited)


def _keep_in_list(edited: list[Any], shown: list[Any], whole: list[Any]) -> list[Any]:
    """An item that was moved takes its own secret along, not that of the item whose place it took."""
    places: dict[str, list[int]] = {}
    for place, item in enumerate(shown):
        places.setdefault(canonical(item), []).append(place)
    sources = [places.get(canonical(item), []) for item in edited]
    in_order = len(edited) == len(shown) and all(
        not found or canonical(edited[place]) == canonical(shown[place]) for place, found in enumerate(sources)
    )
    if in_order:
        return [keep_secrets(*three) for three in zip(edited, shown, whole, strict=True)]
    return [
        whole[found[0]] if len(found) == 1 else _typed_in_full(item)
        for item, found in zip(edited, sources, strict=True)
    ]


def _typed_in_full(edited: Any) -> Any:
    if MASK in encode(edited):
        raise ValueError(f"an edited value still holds {MASK} in place of a secret; type that value in full")
    return edited


def hidden_fields(shown: Any, whole: Any) -> Iterator[str]:
    """The names of the fields that were masked outright, or whose list was, item by item."""
    if isinstance(shown, dict) and isinstance(whole, dict):
        for name in shown.keys() & whole.keys():
            outright = shown[name] == MASK or (isinstance(shown[name], list) and set(map(str, shown[name])) == {MASK})
            yield from [name] if outright and shown[name] != whole[name] else hidden_fields(shown[name], whole[name])
    elif isinstance(shown, list) and isinstance(whole, list):
        for pair in zip(shown, whole, strict=False):
            yield from hidden_fields(*pair)


def hidden_texts(shown: Any, whole: Any) -> Iterator[str]:
    """The secrets that a stored value was masked for, whatever told that they were secrets at the time."""
    if shown == whole:
        return
    if shown == MASK:
        yield from leaves(whole)
    elif isinstance(shown, str):
        first, *rest = shown.split(MASK)
        at = len(first)
        for number, part in enumerate(rest, 1):
            end = len(whole) - len(part) if number == len(rest) else whole.find(part, at + 1)
            if end < at:
                return
            if end - at >= SHORTEST_HUNTED:
                yield whole[at:end]
            at = end + len(part)
    else:
        for pair in zip(_parts(shown), _parts(whole), strict=False):
            yield from hidden_texts(*pair)


def _parts(value: Any) -> list[Any]:
    return [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
