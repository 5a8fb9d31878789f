"""How a value stands in a journal column.

The last line is always masked JSON. A line before it is either `!` and the encrypted secrets,
or `@` and the hash of a blob that holds the whole stored text, the JSON then being an excerpt.
"""

from typing import Any

from sagaflow_mcp.model.values import decode, encode, shorten

INLINE_CHARACTERS_MAX = 4096
_EXCERPT_CHARACTERS = 400


class Large(str):
    """A column's text, carrying the blob that must be written in the same transaction."""

    hash: str
    body: bytes


def large(blob_hash: str, body: bytes, masked: Any) -> Large:
    text = Large(f"@{blob_hash}\n{encode(shorten(masked, _EXCERPT_CHARACTERS))}")
    text.hash, text.body = blob_hash, body
    return text


def with_sealed(masked_json: str, sealed: str) -> str:
    return f"!{sealed}\n{masked_json}"


def is_plain(text: str) -> bool:
    """Whether the text is the whole value, with nothing hidden and nothing cut."""
    return text[0] not in "!@"


def blob_of(text: str) -> str | None:
    return text[1 : text.index("\n")] if text[0] == "@" else None


def sealed_of(text: str) -> str | None:
    return text[1 : text.index("\n")] if text[0] == "!" else None


def excerpt(text: str | None) -> Any:
    """The masked value, cut short if it is large."""
    return None if text is None else decode(text.rpartition("\n")[2])
