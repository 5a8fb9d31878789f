"""History search on FTS5. Steps are indexed in batches, never while a caller waits for a write."""

from sagaflow_mcp.journal import listing, queries
from sagaflow_mcp.journal.queries import STEP, Query, all_steps
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.search import Search

_BATCH_STEPS = 256
_FEW_STEPS = 1000
_INDEXED_UP_TO = "indexed_up_to"
_WATERMARK = f"coalesce((SELECT CAST(value AS INTEGER) FROM saga_setting WHERE name = '{_INDEXED_UP_TO}'), 0)"
_WITH_GOAL = STEP.replace(
    " FROM saga_step s", ", (SELECT name FROM saga_run r WHERE r.id = s.run_id AND r.kind = 'agent') FROM"
)
_CHANGED = "saga_words_early e CROSS JOIN saga_step s ON s.position = e.position WHERE s.status <> e.status"
_WITHOUT_OUTCOME = ("proposed", "approved", "started", "unknown")


class FullTextIndex:
    def is_behind(self) -> Query[bool]:
        sql = (
            f"SELECT EXISTS (SELECT 1 FROM saga_step WHERE position > {_WATERMARK})"
            f" OR EXISTS (SELECT 1 FROM {_CHANGED})"
        )
        return Query(sql, (), queries.value)

    def catch_up(self, tx: Transaction) -> bool:
        rows = queries.many(lambda row: (Step._make(row[:-1]), row[-1]))
        changed = tx.read(Query(f"{_WITH_GOAL} {_CHANGED} LIMIT ?", (_BATCH_STEPS,), rows))
        sql = f"{_WITH_GOAL} saga_step s WHERE s.position > {_WATERMARK} ORDER BY s.position LIMIT ?"
        new = tx.read(Query(sql, (_BATCH_STEPS,), rows))
        for step, _ in changed:
            self.forget(tx, step.position)
        for step, goal in changed + new:
            if step.kind != "wait":
                words = listing.words_of(tx, step, goal)
                tx.change("INSERT INTO saga_words (rowid, words) VALUES (?, ?)", (step.position, words))
                if step.status in _WITHOUT_OUTCOME:
                    tx.change("INSERT INTO saga_words_early VALUES (?, ?)", (step.position, step.status))
        if new:
            tx.put_setting(_INDEXED_UP_TO, str(new[-1][0].position))
        return _BATCH_STEPS in (len(changed), len(new))

    def forget(self, tx: Transaction, position: int) -> None:
        tx.change("DELETE FROM saga_words WHERE rowid = ?", (position,))
        tx.change("DELETE FROM saga_words_early WHERE position = ?", (position,))

    def find(self, search: Search) -> Query[list[Step]]:
        words = listing.words_wanted(search)
        where, params = listing.conditions(search, "s.position")
        if not words:
            return Query(f"{STEP} WHERE {where} ORDER BY s.position DESC LIMIT ?", [*params, search.limit], all_steps)
        # Words hold only letters and digits, so once quoted they cannot be search syntax.
        match = " AND ".join(f'"{word}"' for word in words)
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
