"""History search on FTS5."""

from sagaflow_mcp.journal import listing, queries
from sagaflow_mcp.journal.indexing import BatchedIndex
from sagaflow_mcp.journal.queries import STEP, Query, all_steps
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.search import Search

_FEW_STEPS = 1000


class FullTextIndex(BatchedIndex):
    def start_afresh(self, tx: Transaction) -> None:
        super().start_afresh(tx)
        # Small pages, because to go newest first FTS5 decodes the whole page around each hit, for each word.
        tx.put("INSERT INTO saga_words (saga_words, rank) VALUES ('pgsz', 1000)")

    def add(self, tx: Transaction, position: int, words: str) -> None:
        tx.put("INSERT INTO saga_words (rowid, words) VALUES (?, ?)", (position, words))

    def find(self, search: Search) -> Query[list[Step]]:
        words = listing.words_wanted(search)
        if not words:
            return listing.from_table(search)
        match = listing.all_of(words)
        where, params = listing.conditions(search, "s.position")
        by_words = (
            f"{STEP.replace('saga_step s', 'saga_words CROSS JOIN saga_step s')} ON s.position = saga_words.rowid"
            f" WHERE saga_words MATCH ? AND {listing.conditions(search, 'saga_words.rowid')[0]}"
            " ORDER BY saga_words.rowid DESC"
        )
        if search.status in (None, "completed"):
            return Query(f"{by_words} LIMIT ?", [match, *params, search.limit], all_steps)
        # Few steps with this status may hide among very many with these words: then start from the status.
        has_words = "EXISTS (SELECT 1 FROM saga_words WHERE saga_words MATCH ? AND rowid = s.position)"
        by_status = f"{STEP} WHERE {has_words} AND {where} ORDER BY s.position DESC"
        count = f"(SELECT count(*) FROM (SELECT 1 FROM saga_step s WHERE {queries.WITH_STATUS} LIMIT {_FEW_STEPS}))"
        sql = (
            f"SELECT * FROM ({by_status} LIMIT ? * ({count} < {_FEW_STEPS})) UNION ALL"
            f" SELECT * FROM ({by_words} LIMIT ? * ({count} = {_FEW_STEPS})) ORDER BY 1 DESC"
        )
        return Query(sql, [match, *params, search.limit, search.status] * 2, all_steps)
