"""The parts of history search that every driver shares."""

import hashlib
from functools import lru_cache
from typing import Any

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import stored
from sagaflow_mcp.model.records import DEFAULT_TENANT, Step
from sagaflow_mcp.model.search import Search
from sagaflow_mcp.model.words import record_words

_LATE = "SELECT max(position) FROM saga_step WHERE position > (at + 1) * 1000000 AND at <= ?"


@lru_cache(maxsize=4096)
def _tag(field: str, value: str) -> str:
    """A field's exact value as a word of the index. Digits only, so that no stemmer changes it."""
    return f"0{int.from_bytes(hashlib.blake2s(f'{field}:{value}'.encode(), digest_size=6).digest())}"


def words_of(tx: Transaction, step: Step, goal: str | None) -> str:
    """The text under which a step is indexed. States are left out: they may be whole files."""
    values = [_whole(tx, step.args), _whole(tx, step.result), f"{step.tool} {step.name} {goal or ''}"]
    if step.detail_json:
        detail = step.detail
        values.append([detail.get("error"), detail["decision"]["reason"] if "decision" in detail else None])
    return " ".join([*record_words(*values), _tag("tool", step.tool), _tag("tenant", step.tenant)])


def _whole(tx: Transaction, text: str | None) -> Any:
    return stored.excerpt(text and tx.whole_text(text))


def words_wanted(search: Search) -> list[str]:
    """The indexed words that a step must have; none if the table alone can answer."""
    words = [*search.words, *([_tag("tool", search.tool)] if search.tool else [])]
    # A named tenant's steps may be few among very many, and the table has no index by tenant.
    sparse = search.tenant != DEFAULT_TENANT and search.status in (None, "completed")
    return [*words, _tag("tenant", search.tenant)] if search.tenant is not None and (words or sparse) else words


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
