"""Copying a SQLite journal into an empty PostgreSQL one, whole or not at all."""

import os
import re
import sqlite3
from contextlib import closing
from typing import Any

import psycopg

from sagaflow_mcp.journal import schema
from sagaflow_mcp.journal.indexing import INDEXED_UP_TO
from sagaflow_mcp.journal.postgres.driver import KEY_CHECK, LOCK, PostgresDriver, copied_key_path
from sagaflow_mcp.journal.postgres.wire import escape
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.model.errors import JournalError, UsageError

# The search index is built again from the steps.
_LEFT_BEHIND = ("saga_format", "saga_owner", "saga_turn", "saga_words_early")
_IN_USE = """SELECT 1 FROM saga_run UNION ALL SELECT 1 FROM saga_step
             UNION ALL SELECT 1 FROM saga_lease WHERE renewed_at + length > now() LIMIT 1"""


def copy(source: SqliteDriver, target: PostgresDriver, *, mark: tuple[str, str]) -> dict[str, int]:
    """The rows copied, by table. Both journals are open. The setting `mark` is put on the source alone."""
    rename = target.rename
    tables = [
        name for name in re.findall(r"CREATE TABLE (\w+)", "".join(schema.migrations())) if name not in _LEFT_BEHIND
    ]
    try:
        with closing(sqlite3.connect(source.place, isolation_level=None)) as old:
            old.execute("BEGIN IMMEDIATE")  # no server can start on it meanwhile
            if old.execute(rename("SELECT 1 FROM saga_owner")).fetchall():
                raise UsageError(f"A server is running on {source.place}. Stop it first. Nothing was copied.")
            with target.address.connect() as new, new.transaction():
                new.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on")
                new.execute(rename(LOCK))
                if new.execute(rename(_IN_USE)).fetchall():
                    raise UsageError(f"The journal at {target.place} is not empty, or is in use. Nothing was copied.")
                counts = {table: _copy_table(old, new, rename(table)) for table in tables}
                new.execute(rename("DELETE FROM saga_setting WHERE name = %s"), (INDEXED_UP_TO,))
                for (check,) in old.execute(rename(KEY_CHECK)):
                    _copy_key(source, check)
                old.execute(rename("INSERT OR REPLACE INTO saga_setting VALUES (?, ?)"), mark)
            old.execute("COMMIT")
    except (sqlite3.Error, psycopg.Error, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise JournalError(f"{source.place} could not be copied to {target.place}: {cause}.") from None
    return counts


def _copy_table(old: sqlite3.Connection, new: psycopg.Connection[Any], table: str) -> int:
    rows, count = old.execute(f"SELECT * FROM {table}"), 0
    new.execute(f"DELETE FROM {table}")
    with new.cursor().copy(f"COPY {table} ({', '.join(column[0] for column in rows.description)}) FROM STDIN") as sink:
        for row in rows:
            sink.write_row([escape(value) if isinstance(value, str) else value for value in row])
            count += 1
    new.execute(f"ANALYZE {table}")
    return count


def _copy_key(source: SqliteDriver, check: str) -> None:
    """So that this user, on this machine, can go on without setting SAGAFLOW_KEY."""
    path = copied_key_path(check)
    if source.key_path is not None and source.key_path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(source.key_path.read_bytes())
