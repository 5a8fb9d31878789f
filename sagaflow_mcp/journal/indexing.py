"""Keeping a search index up to date. Steps are indexed in batches, never while a caller waits for a write."""

import time
from abc import ABC, abstractmethod

from sagaflow_mcp.journal import listing, queries
from sagaflow_mcp.journal.queries import STEP, Query
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import Step

_BATCH_STEPS = 256
_BATCH_SECONDS = 0.03  # a full batch of large values would hold the lock for seconds
# Raise its number when steps are to be indexed under other words: each journal's index is then built again.
INDEXED_UP_TO = "index_2_up_to"
_WATERMARK = f"coalesce((SELECT CAST(value AS BIGINT) FROM saga_setting WHERE name = '{INDEXED_UP_TO}'), 0)"
_WITH_GOAL = STEP.replace(" FROM ", ", (SELECT name FROM saga_run r WHERE r.id = s.run_id AND r.kind = 'agent') FROM ")
# Not a join, for which PostgreSQL may read all the steps.
_CHANGED = """SELECT position FROM saga_words_early e
              WHERE status <> (SELECT status FROM saga_step WHERE position = e.position)"""
_WITHOUT_OUTCOME = ("proposed", "approved", "started", "unknown")


class BatchedIndex(ABC):
    @abstractmethod
    def add(self, tx: Transaction, position: int, words: str) -> None:
        """Put a row in `saga_words`, with the step's position as its `rowid`."""

    def start_afresh(self, tx: Transaction) -> None:
        tx.put("DELETE FROM saga_words")
        tx.put("DELETE FROM saga_words_early")

    def is_behind(self) -> Query[bool]:
        sql = f"SELECT (SELECT max(position) FROM saga_step) > {_WATERMARK} OR EXISTS ({_CHANGED})"
        return Query(sql, (), queries.value)

    def catch_up(self, tx: Transaction) -> bool:
        if tx.setting(INDEXED_UP_TO) is None:
            self.start_afresh(tx)
        rows = queries.many(lambda row: (Step._make(row[:-1]), row[-1]))
        changed = tx.read(Query(f"{_WITH_GOAL} WHERE s.position IN ({_CHANGED} LIMIT ?)", (_BATCH_STEPS,), rows))
        sql = f"{_WITH_GOAL} WHERE s.position > {_WATERMARK} ORDER BY s.position LIMIT ?"
        new = tx.read(Query(sql, (_BATCH_STEPS,), rows))
        deadline = time.monotonic() + _BATCH_SECONDS  # from here, or a slow read would be repeated for each step
        for step, goal in changed:
            self.forget(tx, step.position)
            self._index(tx, step, goal)
            if time.monotonic() > deadline:
                return True
        done = 0
        for step, goal in new:
            self._index(tx, step, goal)
            done += 1
            if time.monotonic() > deadline:
                break
        if done:
            tx.put_setting(INDEXED_UP_TO, str(step.position))
        return done < len(new) or _BATCH_STEPS in (len(changed), len(new))

    def _index(self, tx: Transaction, step: Step, goal: str | None) -> None:
        if step.kind != "wait":
            self.add(tx, step.position, listing.words_of(tx, step, goal))
            if step.status in _WITHOUT_OUTCOME:
                tx.put("INSERT INTO saga_words_early VALUES (?, ?)", (step.position, step.status))

    def forget(self, tx: Transaction, position: int) -> None:
        tx.put("DELETE FROM saga_words WHERE rowid = ?", (position,))
        tx.put("DELETE FROM saga_words_early WHERE position = ?", (position,))
