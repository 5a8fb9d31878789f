"""Pruning and backing up a journal."""

import os
import shutil
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.driver import AnyDriver, SearchIndex
from sagaflow_mcp.journal.queries import Query
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import UsageError
from sagaflow_mcp.model.records import WITHOUT_EFFECT

_IDS_PER_STATEMENT = 500
_WITHOUT_EFFECT = ", ".join(f"'{status}'" for status in WITHOUT_EFFECT)
_RUNS_IN_USE = f"""
    SELECT run_id FROM saga_step WHERE kind <> 'read' AND
        (status NOT IN ('completed', {_WITHOUT_EFFECT}) OR ended_at >= ? OR told_at >= ?)
    UNION SELECT s.run_id FROM saga_key k JOIN saga_step s ON s.id = k.step_id
        WHERE k.lasting = 1 AND s.status = 'completed'"""
_KEYS_THAT_LEAD_BACK = f"""
    SELECT k.hash, k.lasting, s.id FROM saga_key k JOIN saga_step s ON s.id = k.step_id
    WHERE s.status IN ({_WITHOUT_EFFECT}) AND s.detail_json LIKE ?"""
# A read outside a durable saga has a run only in name.
_OLD_STEPS = """
    SELECT s.position, s.id, s.run_id, r.id FROM saga_step s LEFT JOIN saga_run r ON r.id = s.run_id
    WHERE r.ended_at < ? OR (r.id IS NULL AND s.kind = 'read' AND s.at < ?)"""


class Prunable(NamedTuple):
    runs: list[str]
    steps: dict[int, str]  # ids by position


def prunable(tx: Transaction, before: float) -> Prunable:
    """The runs that ended before a time, are settled, and hold no lasting key; and their steps."""
    kept = set(tx.read(Query(_RUNS_IN_USE, (before, before), queries.column)))
    kept.update(_runs_behind_keys(tx))
    undos = f"{queries.RUN} WHERE kind = 'undo' AND (ended_at IS NULL OR ended_at >= ?)"
    for undo in tx.read(Query(undos, (before,), queries.all_runs)):
        kept.update(step_id.rpartition("-")[0] for step_id in undo.detail["steps"])
    ended = tx.read(Query("SELECT id FROM saga_run WHERE ended_at < ? AND flag IS NULL", (before,), queries.column))
    runs = set(ended) - kept
    old = tx.read(Query(_OLD_STEPS, (before, before), list))
    steps = {position: step_id for position, step_id, run_id, run in old if run is None or run_id in runs}
    return Prunable(sorted(runs), steps)


def _runs_behind_keys(tx: Transaction) -> set[str]:
    """A key whose latest step came to nothing still leads back to an earlier one, which may hold it."""
    kept: set[str] = set()
    for key_hash, lasting, step_id in tx.read(Query(_KEYS_THAT_LEAD_BACK, ('%"follows"%',), list)):
        step, passed = tx.read(queries.step(step_id)), []
        while step is not None and step.status in WITHOUT_EFFECT:
            passed.append(step.run_id)
            step = tx.read(queries.step(step.detail.get("follows", {}).get(key_hash, "")))
        if step is not None and (lasting or step.status != "completed"):
            kept.update(passed, [step.run_id])
    return kept


def prune(tx: Transaction, index: SearchIndex, before: float) -> Prunable:
    """One transaction, so that no key or search row outlives its step, and no step its run."""
    gone = prunable(tx, before)
    for position in gone.steps:
        index.forget(tx, position)
    _delete(tx, "saga_step", "position", list(gone.steps))
    _delete(tx, "saga_signal", "run_id", gone.runs)
    _delete(tx, "saga_run", "id", gone.runs)
    tx.change("DELETE FROM saga_key WHERE NOT EXISTS (SELECT 1 FROM saga_step s WHERE s.id = saga_key.step_id)")
    users = {*gone.runs, *gone.steps.values()}
    for blob_hash, user_id in tx.read(Query("SELECT hash, user_id FROM saga_blob_use", (), list)):
        if user_id in users:
            tx.change("DELETE FROM saga_blob_use WHERE hash = ? AND user_id = ?", (blob_hash, user_id))
    tx.change("DELETE FROM saga_blob WHERE NOT EXISTS (SELECT 1 FROM saga_blob_use u WHERE u.hash = saga_blob.hash)")
    return gone


def _delete(tx: Transaction, table: str, column: str, values: Sequence[str | int]) -> None:
    for at in range(0, len(values), _IDS_PER_STATEMENT):
        some = values[at : at + _IDS_PER_STATEMENT]
        tx.change(f"DELETE FROM {table} WHERE {column} IN ({', '.join('?' * len(some))})", some)


def backup(driver: AnyDriver, to: Path, *, with_key: bool = False) -> None:
    """A consistent copy in one new, owner-only file. Its key goes where a journal at that path looks for it."""
    if not isinstance(driver, SqliteDriver) or driver.path is None or driver.key_path is None:
        raise UsageError("Only a journal in a SQLite file can be backed up this way. For PostgreSQL, use pg_dump.")
    key_copy, made = Path(f"{to}.key"), []
    try:
        for path in (to, key_copy) if with_key else (to,):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            made.append(path)
        with closing(sqlite3.connect(driver.path)) as source, closing(sqlite3.connect(to)) as copy:
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
        if with_key:
            shutil.copyfile(driver.key_path, key_copy)
        made.clear()
    except FileExistsError as error:
        raise UsageError(f"{error.filename} exists already, so no backup was made. Name a new file.") from error
    except OSError as error:
        raise UsageError(f"{error.filename or to}: {error.strerror}, so no backup was made.") from error
    except sqlite3.Error as error:
        raise UsageError(f"The journal could not be copied, so no backup was made: {error}.") from error
    finally:
        for path in made:
            path.unlink(missing_ok=True)


def damage(driver: AnyDriver) -> list[str]:
    """What SQLite's own check finds wrong with a journal file."""
    if not isinstance(driver, SqliteDriver) or driver.path is None:
        return []
    try:
        with closing(sqlite3.connect(driver.path)) as connection:
            return [found for (found,) in connection.execute("PRAGMA quick_check(3)") if found != "ok"]
    except sqlite3.Error as error:
        return [str(error)]
