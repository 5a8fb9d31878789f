"""Deleting old, settled runs. Each batch is decided and deleted in a short transaction of its own."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.driver import SearchIndex
from sagaflow_mcp.journal.journal import Journal
from sagaflow_mcp.journal.queries import Query, Rows
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import WITHOUT_EFFECT, Run

_BATCH_ROWS = 500
_PAUSE_SECONDS = 0.002  # long enough for a process that is polling for SQLite's lock to take it
_WITHOUT_EFFECT = ", ".join(f"'{status}'" for status in WITHOUT_EFFECT)
_OF_RUN = "s.id > r.id || '-' AND s.id < r.id || '.'"
_OLD = "r.ended_at < ? AND r.touched_at < ? AND r.flag IS NULL"
_RUN_SIZES = f"""
    SELECT r.id, (SELECT count(*) FROM saga_step s WHERE {_OF_RUN}) FROM saga_run r
    WHERE r.id > ? AND {_OLD} ORDER BY r.id LIMIT {_BATCH_ROWS}"""
_RUNS_AND_STEPS = f"""
    SELECT r.id, s.position, s.id, s.detail_json, s.kind <> 'read' AND
        (s.status NOT IN ('completed', {_WITHOUT_EFFECT}) OR s.ended_at >= ? OR s.told_at >= ?)
    FROM saga_run r LEFT JOIN saga_step s ON {_OF_RUN} WHERE r.id >= ? AND r.id <= ? AND {_OLD}"""
# `kind <> 'call'` lets SQLite use the index of open runs.
_OPEN_UNDOS = Query(f"{queries.RUN} WHERE ended_at IS NULL AND kind <> 'call' AND kind = 'undo'", (), queries.all_runs)
_FOLLOWS = """detail_json LIKE '%"follows"%'"""
# One statement, so that no key is missed as it moves from one step to the next.
_KEYS_THAT_MAY_HOLD = f"""
    SELECT k.hash, k.lasting, s.id, s.run_id, s.status, {_FOLLOWS} FROM saga_key k JOIN saga_step s ON s.id = k.step_id
    WHERE k.lasting = 1 OR k.step_id IN
        (SELECT id FROM saga_step WHERE status <> 'completed' AND status IN ({_WITHOUT_EFFECT}) AND {_FOLLOWS})"""
# A read outside a durable saga has no place in a run.
_OLD_READS = f"""
    SELECT position FROM saga_step WHERE position > ? AND kind = 'read' AND seq = 0 AND at < ?
    ORDER BY position LIMIT {_BATCH_ROWS}"""
_WITHOUT_STEP = "(SELECT 1 FROM saga_step s WHERE s.id = saga_key.step_id) IS NULL"
_SPENT_KEYS = f"""
    SELECT hash FROM saga_key WHERE hash > ? AND step_id < ? || '.' AND {_WITHOUT_STEP}
    ORDER BY hash LIMIT {_BATCH_ROWS}"""


class Pruned(NamedTuple):
    runs: int
    steps: int


_Steps = dict[int, str]  # ids by position


async def prunable(journal: Journal, before: float) -> Pruned:
    """How much `prune` would delete. It only reads."""
    held, undos = await _runs_holding_keys(journal), await journal.read(_OPEN_UNDOS)
    runs = steps = 0
    async for first, last in _ranges_of_runs(journal, before):
        going = _settled(await journal.read(_rows_of_runs(first, last, before)), before, held, undos)
        runs, steps = runs + len(going), steps + sum(map(len, going.values()))
    async for positions in _old_reads(journal, before):
        steps += len(positions)
    return Pruned(runs, steps)


async def prune(journal: Journal, before: float) -> Pruned:
    """Delete the runs that ended before a time, are settled and hold no lasting key; and reads that are as old."""
    index, held = journal.driver.index, await _runs_holding_keys(journal)
    blobs: dict[str, list[str]] = {}
    for blob_hash, user_id in await journal.read(Query("SELECT hash, user_id FROM saga_blob_use", (), list)):
        blobs.setdefault(user_id, []).append(blob_hash)

    def delete_runs(first: str, last: str, tx: Transaction) -> Pruned:
        going = _settled(tx.read(_rows_of_runs(first, last, before)), before, held, tx.read(_OPEN_UNDOS))
        steps = {position: step_id for some in going.values() for position, step_id in some.items()}
        _delete_steps(index, list(steps), tx)
        _delete(tx, "saga_signal", "run_id", list(going))
        _delete(tx, "saga_run", "id", list(going))
        for user_id in (*going, *steps.values()):
            for blob_hash in blobs.get(user_id, ()):
                tx.drop_blob(blob_hash, user_id)
        return Pruned(len(going), len(steps))

    runs, steps, last = 0, 0, ""
    async for first, last in _ranges_of_runs(journal, before):
        gone = await _write(journal, partial(delete_runs, first, last))
        runs, steps = runs + gone.runs, steps + gone.steps
    async for positions in _old_reads(journal, before):
        await _write(journal, partial(_delete_steps, index, positions))
        steps += len(positions)
    await _delete_spent_keys(journal, last)
    return Pruned(runs, steps)


async def _write[T](journal: Journal, function: Callable[[Transaction], T]) -> T:
    result = await journal.write(function)
    await asyncio.sleep(_PAUSE_SECONDS)
    return result


async def _runs_holding_keys(journal: Journal) -> set[str]:
    held: set[str] = set()
    for key_hash, lasting, step_id, run_id, status, follows in await journal.read(Query(_KEYS_THAT_MAY_HOLD, (), list)):
        if follows:
            held.update(await _runs_behind_key(journal, key_hash, lasting, step_id))
        elif status not in WITHOUT_EFFECT:
            held.add(run_id)
    return held


async def _runs_behind_key(journal: Journal, key_hash: str, lasting: bool, step_id: str) -> list[str]:
    """If a key's latest step comes to nothing, now or later, the key leads back to an earlier one."""
    passed: list[str] = []
    needed = 0
    while step := await journal.read(queries.step(step_id)):
        passed.append(step.run_id)
        if step.status == "completed" and not lasting:
            break
        if step.status not in WITHOUT_EFFECT:
            needed = len(passed)
        step_id = step.detail.get("follows", {}).get(key_hash, "")
    return passed[:needed]


async def _ranges_of_runs(journal: Journal, before: float) -> AsyncIterator[tuple[str, str]]:
    """The first and last ids of old runs that have about a batch of steps between them."""
    last = ""
    while sizes := await journal.read(Query(_RUN_SIZES, (last, before, before), list)):
        first, steps = "", 0
        for last, size in sizes:
            first, steps = first or last, steps + size
            if steps >= _BATCH_ROWS or last == sizes[-1][0]:
                yield first, last
                first, steps = "", 0


def _rows_of_runs(first: str, last: str, before: float) -> Query[Rows]:
    return Query(_RUNS_AND_STEPS, (before, before, first, last, before, before), list)


def _settled(rows: Rows, before: float, held: set[str], undos: list[Run]) -> dict[str, _Steps]:
    """The runs among these that may go, with their steps."""
    kept = {step_id.rpartition("-")[0] for undo in undos for step_id in undo.detail["steps"]}
    runs: dict[str, _Steps] = {}
    for run_id, position, step_id, detail_json, in_use in rows:
        steps = runs.setdefault(run_id, {})
        if step_id is not None:
            steps[position] = step_id
        if in_use or (detail_json and json.loads(detail_json).get("undo", {}).get("at", 0) >= before):
            kept.add(run_id)
    return {run_id: steps for run_id, steps in runs.items() if run_id not in kept and run_id not in held}


async def _old_reads(journal: Journal, before: float) -> AsyncIterator[list[int]]:
    positions = [0]
    while positions := await journal.read(Query(_OLD_READS, (positions[-1], before), queries.column)):
        yield positions


async def _delete_spent_keys(journal: Journal, last_run_id: str) -> None:
    """Keys have no index by step, so they go last, in their own order. One without its step counts for nothing."""
    hashes = [""]
    while hashes := await journal.read(Query(_SPENT_KEYS, (hashes[-1], last_run_id), queries.column)):
        sql = f"DELETE FROM saga_key WHERE {_WITHOUT_STEP} AND hash IN ({', '.join('?' * len(hashes))})"
        await _write(journal, partial(Transaction.put, sql=sql, params=hashes))


def _delete_steps(index: SearchIndex, positions: list[int], tx: Transaction) -> None:
    for position in positions:
        index.forget(tx, position)
    _delete(tx, "saga_step", "position", positions)


def _delete(tx: Transaction, table: str, column: str, values: list[str] | list[int]) -> None:
    for at in range(0, len(values), _BATCH_ROWS):
        some = values[at : at + _BATCH_ROWS]
        tx.put(f"DELETE FROM {table} WHERE {column} IN ({', '.join('?' * len(some))})", some)
