"""The parts of history search that every driver shares."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.queries import STEP, Query
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import stored
from sagaflow_mcp.model.records import DEFAULT_TENANT, Step
from sagaflow_mcp.model.search import Search
from sagaflow_mcp.model.words import record_words

# Filters that have no index on the table, which every write would pay for. Their values are words in the search index.
TAGGED = ("tool", "server", "actor", "tenant")
_LATE = "SELECT max(position) FROM saga_step WHERE position > (at + 1) * 1000000 AND at <= ?"


@lru_cache(maxsize=4096)
def _tags(*values: str | None) -> tuple[str, ...]:
    """The exact values of the `TAGGED` fields as words. Digits only, so that no stemmer changes them."""
    texts = [f"{field}:{value}" for field, value in zip(TAGGED, values, strict=True) if value is not None]
    return tuple(f"0{int.from_bytes(hashlib.blake2s(text.encode(), digest_size=6).digest())}" for text in texts)


def words_of(tx: Transaction, step: Step, goal: str | None) -> str:
    """The text under which a step is indexed. States are left out: they may be whole files."""
    values = [_whole(tx, step.args), _whole(tx, step.result), f"{step.tool} {step.name} {goal or ''}"]
    if step.detail_json:
        detail = step.detail
        values.append([detail.get("error"), detail["decision"]["reason"] if "decision" in detail else None])
    return " ".join([*record_words(*values), *_tags(step.tool, step.server, step.actor, step.tenant)])


def _whole(tx: Transaction, text: str | None) -> Any:
    return stored.excerpt(text and tx.whole_text(text))


def words_wanted(search: Search) -> list[str]:
    """The indexed words that a step must have; none if the table alone can answer."""
    # The default tenant's steps are seldom few among many, and a status other than completed has its own index.
    sparse = search.tenant not in (None, DEFAULT_TENANT) or search.server is not None or search.actor is not None
    if search.words or search.tool or (sparse and search.status in (None, "completed")):
        return [*search.words, *_tags(search.tool, search.server, search.actor, search.tenant)]
    return []


def all_of(words: Iterable[str]) -> str:
    """An FTS5 query. Words hold only letters and digits, so once quoted they cannot be search syntax."""
    return " AND ".join(f'"{word}"' for word in words)


def from_table(search: Search) -> Query[list[Step]]:
    """The steps that pass the search's filters, whatever their words."""
    where, params = conditions(search, "s.position")
    return Query(f"{STEP} WHERE {where} ORDER BY s.position DESC LIMIT ?", [*params, search.limit], queries.all_steps)


def conditions(search: Search, position: str) -> tuple[str, list[Any]]:
    """The search's filters on steps `s`, with its ranges put on the column `position`."""
    tests: list[tuple[str, Any]] = [
        ("s.tenant = ?", search.tenant),
        ("s.server = ?", search.server),
        ("s.actor = ?", search.actor),
        ("s.tool = ?", search.tool),
        ("s.status = ?" if search.status == "completed" else queries.WITH_STATUS, search.status),
        ("s.at >= ?", search.since),
        ("s.at <= ?", search.until),
        (f"{position} >= ?", None if search.since is None else int(search.since * 1e6)),
        (f"{position} < ?", search.below),
        (f"{position} > ?", search.above),
    ]
    used = [(test, value) for test, value in tests if value is not None]
    where, params = [test for test, _ in used], [value for _, value in used]
    if search.until is not None:
        bound = int((search.until + 1) * 1e6)
        where.append(f"{position} <= coalesce(({_LATE} AND position > ?), ?)")
        params += [search.until, bound, bound]
    where.append("s.kind <> 'wait'" if search.reads or search.tool else "s.kind NOT IN ('wait', 'read')")
    return " AND ".join(where), params
