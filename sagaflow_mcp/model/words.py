"""Turning records and questions into the words that search compares."""

import re
from collections.abc import Iterator
from typing import Any

INDEXED_CHARACTERS_MAX = 1024 * 1024
QUERY_WORDS_MAX = 32

# Scripts written without spaces are searched character by character.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[^\W_]|[\u0300-\u036f]){{1,64}}")
_ASCII_WORD = re.compile(r"[A-Za-z0-9]{1,64}")
_PART = re.compile(r"\d+|[A-Z]+(?![^\W\dA-Z_])|[A-Z]?[^\W\dA-Z_]+")
_FILLER = re.compile(r"\b[a-z]+n['\u2019]t\b|\b['\u2019](?:re|ve|ll|d|m)\b|\bstatus of\b", re.IGNORECASE)
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about after all an and any anything are at be been before by can did do does done for from had
        happen happened happens has have how i in is it its made make me my of on or our please regarding s show so
        tell that the their them there these they this those to us was we were what when where which who why
        with you your today earlier just now recently lately far yet already""",
    )
)


def _split(text: str) -> list[str]:
    return (_ASCII_WORD if text.isascii() else _WORD).findall(text)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield name
            yield from _texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)[:INDEXED_CHARACTERS_MAX]


def record_words(*values: Any) -> set[str]:
    """Every word of the values, whole and in parts: `invoiceId` is also `invoice` and `id`."""
    words: set[str] = set()
    for value in values:
        if value is not None:
            words.update(_split(" ".join(_texts(value))[:INDEXED_CHARACTERS_MAX]))
    mixed = [word for word in words if not word.isdigit() and not (word.isalpha() and word.islower())]
    words.update(_PART.findall(" ".join(mixed)))
    return {word.casefold() for word in words}


def query_words(query: str) -> list[str]:
    words = _split(_FILLER.sub(" ", query))
    # After the first word, a capital A is a name, as in "row A".
    kept = (word for at, word in enumerate(words) if word.casefold() not in _STOP_WORDS or (word == "A" and at))
    return list(dict.fromkeys(word.casefold() for word in kept))
