"""History search on PostgreSQL's own stemmer and a GIN index."""

import re
import unicodedata

from sagaflow_mcp.journal import listing, queries
from sagaflow_mcp.journal.indexing import BatchedIndex
from sagaflow_mcp.journal.queries import STEP, Query
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.search import Search

_ACCENT = re.compile("[\u0300-\u036f]")


def _without_accents(words: str) -> str:
    return words if words.isascii() else _ACCENT.sub("", unicodedata.normalize("NFD", words))


class StemIndex(BatchedIndex):
    def add(self, tx: Transaction, position: int, words: str) -> None:
        tx.put("INSERT INTO saga_words VALUES (?, saga_stems(?))", (position, _without_accents(words)))

    def find(self, search: Search) -> Query[list[Step]]:
        words = listing.words_wanted(search)
        if not words:
            return listing.from_table(search)
        where, params = listing.conditions(search, "w.rowid")
        sql = f"""{STEP} JOIN saga_words w ON s.position = w.rowid WHERE w.stems @> saga_stems(?) AND {where}
                  ORDER BY w.rowid DESC LIMIT ?"""
        return Query(sql, [_without_accents(" ".join(words)), *params, search.limit], queries.all_steps)
