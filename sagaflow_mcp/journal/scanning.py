"""Searching a journal whose index is behind and cannot be written: slower, with the same answers."""

import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from sagaflow_mcp.journal import listing, queries
from sagaflow_mcp.journal.queries import Query
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import stored
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.search import Search

Read = Callable[[Query[Any]], Awaitable[Any]]
_PAGE_STEPS = 256


async def scan(read: Read, search: Search) -> list[Step]:
    """Go through the steps, newest first, until enough of them match."""
    found: list[Step] = []
    page = replace(search, limit=_PAGE_STEPS)
    while len(found) < search.limit and (steps := await read(listing.from_table(page))):
        page = replace(page, below=steps[-1].position)
        found += await _matching(read, steps, search.words) if search.words else steps
    return found[: search.limit]


async def _matching(read: Read, steps: list[Step], words: tuple[str, ...]) -> list[Step]:
    runs = await read(queries.runs([step.run_id for step in steps]))
    goals = {run.id: run.name for run in runs if run.kind == "agent"}
    with closing(sqlite3.connect(":memory:")) as scratch:
        scratch.execute(
            "CREATE VIRTUAL TABLE page USING fts5 (words, tokenize = 'porter unicode61 remove_diacritics 2')"
        )
        scratch.execute("CREATE TABLE saga_blob (hash TEXT PRIMARY KEY, body BLOB)")
        tx = Transaction(scratch.execute, 0.0, 0)
        for place, step in enumerate(steps):
            for blob_hash in {stored.blob_of(text) for text in (step.args, step.result) if text}:
                if blob_hash is not None:
                    tx.change("INSERT INTO saga_blob VALUES (?, ?)", (blob_hash, await read(queries.blob(blob_hash))))
            text = listing.words_of(tx, step, goals.get(step.run_id))
            tx.change("INSERT INTO page (rowid, words) VALUES (?, ?)", (place, text))
            tx.change("DELETE FROM saga_blob")
        matches = scratch.execute("SELECT rowid FROM page(?) ORDER BY rowid", (listing.all_of(words),))
        return [steps[at] for (at,) in matches]
