"""History search on FTS5. Steps are indexed in batches, never while a caller waits for a write."""

from sagaflow_mcp.journal import listing, queries
from sagaflow_mcp.journal.queries import STEP, Query
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.search import Search

_BATCH_STEPS = 256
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
        # Words hold only letters and digits, so once quoted they cannot be search syntax.
        match = " AND ".join(f'"{word}"' for word in words)
        position = "saga_words.rowid" if words else "s.position"
        where, params = listing.conditions(search, position)
        if words:
            source = STEP.replace("saga_step s", "saga_words CROSS JOIN saga_step s")
            sql = f"{source} ON s.position = {position} WHERE saga_words MATCH ? AND {where}"
            params.insert(0, match)
        else:
            sql = f"{STEP} WHERE {where}"
        return Query(f"{sql} ORDER BY {position} DESC LIMIT ?", [*params, search.limit], queries.all_steps)
