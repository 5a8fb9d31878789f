"""JSON values: encoding, comparing, measuring and shortening."""

import json
from _json import encode_basestring_ascii, make_encoder
from collections.abc import Callable
from datetime import UTC, datetime
from sys import getsizeof
from typing import Any

SCALARS = frozenset({str, int, float, bool, type(None)})


def _encoder(*, sort_keys: bool) -> Callable[[Any], str]:
    """The standard library's encoder, made once: `json.dumps` spends more on making it than on a small value.

    ASCII only, so that NULs and lone surrogates survive in any database.
    """
    refuse = json.JSONEncoder().default
    chunks = make_encoder(None, refuse, encode_basestring_ascii, None, ":", ",", sort_keys, False, True)
    return lambda value: "".join(chunks(value, 0))


encode = _encoder(sort_keys=False)
_encode_sorted = _encoder(sort_keys=True)
_decode = json.JSONDecoder().raw_decode


def decode(text: str) -> Any:
    """The value that `encode` made a text of."""
    return _decode(text)[0]


def is_flat(value: dict[Any, Any]) -> bool:
    """Whether every item is a JSON scalar, as in most arguments, so that there is nothing to walk."""
    return SCALARS.issuperset(map(type, value.values()))


def canonical(value: Any) -> str:
    """Text that is equal for equal values, whatever their key order, and for 1 and 1.0."""
    text = _encode_sorted(value)
    return _encode_sorted(_whole_numbers(value)) if ".0" in text or "e+" in text else text


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_whole_numbers(item) for item in value]
    return value


def excess(value: Any, *, max_bytes: int, max_depth: int) -> str | None:
    """Which limit the value breaks, if any. Stops at the first, and never recurses."""
    # No scalar counts for three times its memory, so most arguments need no counting.
    if type(value) is dict and is_flat(value) and 3 * sum(map(getsizeof, (*value, *value.values()))) < max_bytes:
        return None
    size = 0
    level = [value]
    for _ in range(max_depth + 1):
        below: list[Any] = []
        for item in level:
            # An item's first character and its comma were counted with its container.
            if isinstance(item, str):
                size += 1 + (
                    len(item) if item.isascii() or len(item) > max_bytes else len(item.encode(errors="replace"))
                )
            elif isinstance(item, int):
                size += item.bit_length() * 3 // 10
            elif isinstance(item, (dict, list, tuple)):
                size += 1 + len(item) * (4 if isinstance(item, dict) else 2)
                if size <= max_bytes:  # so that a huge list is never copied
                    below += item
                    below += item.values() if isinstance(item, dict) else ()
            else:
                size += len(item) if isinstance(item, bytes) else len(repr(item)) - 1 if isinstance(item, float) else 3
            if size > max_bytes:
                return f"larger than the limit of {max_bytes:,} bytes"
        if not below:
            return None
        level = below
    return f"nested deeper than the limit of {max_depth} levels"


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}… ({len(text):,} characters)"


def shorten(value: Any, budget: int) -> Any:
    """The value cut down to about `budget` characters, saying where it was cut."""
    if isinstance(value, str):
        return clip(value, budget)
    if not isinstance(value, dict | list) or not value:
        return value
    if budget < 24:
        return f"… ({len(value):,} items)"
    if len(value) <= budget and len(encode(value)) <= budget:
        return value
    kept = min(len(value), max(1, budget // 48))
    share, more = budget // kept - 8, f"{len(value) - kept:,} more"
    if isinstance(value, list):
        return [shorten(item, share) for item in value[:kept]] + [f"… {more}"] * (kept < len(value))
    pairs = {clip(key, 48): shorten(value[key], share) for key, _ in zip(value, range(kept), strict=False)}
    return pairs | {"…": more} if kept < len(value) else pairs


def readable(value: Any) -> str:
    """JSON for people and models."""
    return storable(json.dumps(value, ensure_ascii=False))


def storable(text: str) -> str:
    """Text without the NULs and lone surrogates that databases and transports refuse."""
    return text.replace("\0", "\\u0000").encode(errors="backslashreplace").decode()


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def spoken_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds % size == 0:
            return f"{seconds / size:g} {unit}"
    return f"{seconds:g} s"
