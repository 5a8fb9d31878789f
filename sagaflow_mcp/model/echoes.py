"""Finding known secrets wherever a text repeats them, in linear time however many there are."""

import json
from collections.abc import Iterable, Iterator
from collections.abc import Set as AbstractSet
from urllib.parse import quote, quote_plus

from sagaflow_mcp.model.credentials import Span

# A secret shorter than this is hidden where it is the whole value, but not hunted through other text.
SHORTEST_HUNTED = 4
# One shorter than this is hunted only as a word of its own: the password "test" leaves "latest" alone.
_SHORTEST_INSIDE_WORDS = 8
# A long secret is hunted in pieces, which also finds it where an error message has cut its middle out.
_PIECE = 20
_FEW_PIECES = 64


class Secrets(set[str]):
    """A set that only grows, and keeps its index: a saga of many steps builds that once, not at each step."""

    _indexed: AbstractSet[str] = frozenset()
    _pieces: set[str]
    _lengths: dict[str, set[int]]

    @classmethod
    def of(cls, known: Iterable[str]) -> Secrets:
        return known if isinstance(known, Secrets) else cls(known)

    def _catch_up(self) -> None:
        if not self._indexed:
            self._pieces, self._lengths = set(), {}
        for secret in self - self._indexed:
            for spelling in _spellings(secret) if len(secret) >= SHORTEST_HUNTED else ():
                for piece in _pieces(spelling):
                    self._pieces.add(piece)
                    self._lengths.setdefault(piece[:SHORTEST_HUNTED], set()).add(len(piece))
        self._indexed = frozenset(self)

    def within(self, text: str) -> Iterator[Span]:
        if not self or not text:
            return
        if text in self:
            yield 0, len(text)
            return
        if len(self._indexed) != len(self):
            self._catch_up()
        for start, end in self._by_position(text) if len(self._pieces) > _FEW_PIECES else self._by_piece(text):
            if end - start >= _SHORTEST_INSIDE_WORDS or not (_joined(text, start) or _joined(text, end)):
                yield start, end

    def _by_piece(self, text: str) -> Iterator[Span]:
        for piece in self._pieces:
            at = text.find(piece)
            while at >= 0:
                yield at, at + len(piece)
                at = text.find(piece, at + 1)

    def _by_position(self, text: str) -> Iterator[Span]:
        for at in range(len(text) - SHORTEST_HUNTED + 1):
            for length in self._lengths.get(text[at : at + SHORTEST_HUNTED], ()):
                if at + length <= len(text) and text[at : at + length] in self._pieces:
                    yield at, at + length


def _spellings(secret: str) -> set[str]:
    if secret.isascii() and secret.isalnum():
        return {secret}
    raw = secret.encode(errors="replace")
    in_json = (json.dumps(secret, ensure_ascii=ascii_only)[1:-1] for ascii_only in (True, False))
    return {secret, *in_json, repr(secret)[1:-1], quote(raw, safe=""), quote_plus(raw)}


def _pieces(text: str) -> Iterator[str]:
    yield from (text[at : at + _PIECE] for at in range(0, len(text) - _PIECE, _PIECE))
    yield text[-_PIECE:]


def _joined(text: str, at: int) -> bool:
    """Whether a run of letters, or one of digits, goes on across this point."""
    pair = text[at - 1 : at + 1] if 0 < at < len(text) else ""
    escaped = text[max(at - 2, 0) : at - 1] == "\\"  # the n of a written-out line break starts no word
    return pair.isascii() and (pair.isalpha() or pair.isdigit()) and not escaped
