"""History search on PostgreSQL's own stemmer and a GIN index."""

import re
import unicodedata
from dataclasses import replace

from sagaflow_mcp.journal import listing, queries
from sagaflow_mcp.journal.indexing import BatchedIndex
from sagaflow_mcp.journal.queries import STEP, Query
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.search import Search

_NEWEST_FOR_EACH_WANTED = 25
_NEWEST_MAX = 25_000
_ACCENT = re.compile("[\u0300-\u036f]")


def _without_accents(words: str) -> str:
    return words if words.isascii() else _ACCENT.sub("", unicodedata.normalize("NFD", words))


class StemIndex(BatchedIndex):
    def add(self, tx: Transaction, position: int, words: str) -> None:
        tx.put("INSERT INTO saga_words VALUES (?, saga_stems(?))", (position, _without_accents(words)))

    def catch_up(self, tx: Transaction) -> bool:
        # Each search reads all of GIN's list of new entries, which by default grows to 4 MB.
        tx.put("SET LOCAL gin_pending_list_limit = '256kB'")
        return super().catch_up(tx)

    def find(self, search: Search) -> Query[list[Step]]:
        """Look among the newest steps, which is enough for common words; then ask the index, which has no order.

        Left to choose, the planner takes a rare word for a common one and walks back through every step.
        """
        words = listing.words_wanted(search)
        if not words:
            return listing.from_table(search)
        text, limit = _without_accents(" ".join(words)), search.limit
        window = min(_NEWEST_FOR_EACH_WANTED * limit, _NEWEST_MAX)
        untagged = replace(search, tool=None, server=None, actor=None, tenant=None, reads=True, limit=window)
        newest = listing.from_table(untagged)
        where, params = listing.conditions(search, "s.position")
        # `+ 0` keeps the planner off the primary key, and `OFFSET 0` off a join that reads all the steps.
        matches = "SELECT rowid + 0 AS position FROM saga_words WHERE stems @> saga_stems(?) ORDER BY 1 DESC"
        # `newest` is read only as far as `near` needs, and in its own order.
        sql = f"""
            WITH newest AS ({newest.sql}),
            near AS (
                SELECT * FROM newest s WHERE {where}
                AND (SELECT stems @> saga_stems(?) FROM saga_words WHERE rowid = s.position) LIMIT ?),
            enough AS (SELECT (SELECT count(*) FROM near) = ? OR (SELECT count(*) FROM newest) < ?),
            far AS (
                SELECT s.* FROM ({matches}) w, LATERAL ({STEP} WHERE s.position = w.position OFFSET 0) s
                WHERE {listing.conditions(search, "w.position")[0]} ORDER BY w.position DESC LIMIT ?)
            SELECT * FROM near WHERE (TABLE enough) UNION ALL SELECT * FROM far WHERE NOT (TABLE enough)
            ORDER BY 1 DESC"""
        near, enough, far = [*params, text, limit], [limit, window], [text, *params, limit]
        return Query(sql, [*newest.params, *near, *enough, *far], queries.all_steps)
