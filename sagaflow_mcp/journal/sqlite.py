"""The SQLite driver: WAL mode, full syncs, many processes on one file."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite

from sagaflow_mcp.journal import schema
from sagaflow_mcp.journal.driver import Busy, Owners
from sagaflow_mcp.journal.owners import FileLockOwners, InProcessOwners
from sagaflow_mcp.journal.queries import Rows
from sagaflow_mcp.journal.sqlite_search import FullTextIndex
from sagaflow_mcp.journal.transaction import Execute
from sagaflow_mcp.model.errors import JournalError

T = TypeVar("T")

_WAL_BYTES_KEPT = 16 * 1024 * 1024
_ADVICE: dict[int, str] = {
    sqlite3.SQLITE_FULL: "cannot be written: the disk is full. Free some space",
    sqlite3.SQLITE_READONLY: "is read-only. Give this user write access to the file and its folder",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check the path, and this user's access to its folder",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore a backup, or move it aside to start a new one",
    sqlite3.SQLITE_NOTADB: "is not a SQLite database. Choose another path",
    sqlite3.SQLITE_IOERR: "cannot be read or written. Check the disk and its free space",
    sqlite3.SQLITE_BUSY: "is locked by another program. Close that program",
}


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _when_unlocked(action: Callable[[], T], wait: float) -> T:
    """SQLite's own busy handler sleeps up to 100 ms at a time, which starves a process among many."""
    deadline = time.monotonic() + wait
    while True:
        try:
            return action()
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY:
                raise
            if time.monotonic() >= deadline:
                raise Busy from error
        time.sleep(0.0005)


class SqliteDriver:
    """`path` None keeps the journal in memory. Naming a `prefix` allows it to share a database."""

    def __init__(self, path: Path | None, prefix: str | None = None) -> None:
        self.path = path
        self.place = str(path or ":memory:")
        self.key_path = Path(f"{path}.key") if path else None
        self.needs_thread = path is not None
        self.owners: Owners = FileLockOwners(Path(f"{path}.owners")) if path else InProcessOwners()
        self.index = FullTextIndex()
        self._shares_database = prefix is not None
        self._prefix = prefix or schema.DEFAULT_PREFIX
        self._rename = schema.renamer(self._prefix)
        self._writer: sqlite3.Connection | None = None
        self._reader: asyncio.Future[aiosqlite.Connection] | None = None
        self._syncing: bool | None = None

    def open(self, wait: float) -> None:
        if self._writer is not None:
            return
        writer = None
        try:
            if self.path is not None and not self.path.exists():
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                # Made here, because SQLite would let everyone read it. Its WAL takes the same mode.
                with suppress(FileExistsError):
                    os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
            writer = sqlite3.connect(
                self.place, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=512
            )
            _when_unlocked(lambda: self._prepare(writer), wait)
        except (sqlite3.Error, OSError, Busy, JournalError) as error:
            if writer is not None:
                writer.close()
            cause = error.__cause__ if isinstance(error, Busy) else error
            if isinstance(cause, JournalError):
                raise
            fault = self.fault(cause) if isinstance(cause, sqlite3.Error) else None
            raise fault or JournalError(f"the journal at {self.place} cannot be opened: {cause}.") from error
        self._writer, self._syncing = writer, None

    def _prepare(self, writer: sqlite3.Connection) -> None:
        scripts = schema.migrations(self._prefix)
        # Look before changing anything: the file may be somebody else's.
        version = self._version(writer, len(scripts))
        writer.execute("PRAGMA journal_mode = WAL").fetchall()
        writer.execute("PRAGMA synchronous = FULL")
        writer.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        writer.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES_KEPT}").fetchall()
        if version == len(scripts):
            return
        writer.execute("BEGIN IMMEDIATE")
        with writer:
            for script in scripts[self._version(writer, len(scripts)) :]:
                # executescript() would commit first, and leave a half-made schema after a crash.
                statement = ""
                for line in script.splitlines(keepends=True):
                    statement += line
                    if sqlite3.complete_statement(statement):
                        writer.execute(statement)
                        statement = ""

    def _version(self, writer: sqlite3.Connection, newest: int) -> int:
        tables = {name for (name,) in writer.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if self._rename("saga_format") not in tables:
            if tables and not self._shares_database:
                raise JournalError(
                    f"{self.place} is a database of another program, or a journal with another table prefix. "
                    "Choose another path, or name a table prefix to share the database on purpose."
                )
            return 0
        [(version,)] = writer.execute(self._rename("SELECT max(version) FROM saga_format")).fetchall()
        if version > newest:
            raise JournalError(
                f"the journal at {self.place} has format {version}, and this sagaflow-mcp knows only up to "
                f"{newest}. Upgrade sagaflow-mcp."
            )
        return int(version)

    async def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            with suppress(sqlite3.Error):
                await (await reader).close()
        if self.path is not None and self._writer is not None:
            writer, self._writer = self._writer, None
            writer.close()

    def _connection(self) -> sqlite3.Connection:
        if self._writer is None:
            raise JournalError(f"the journal at {self.place} is closed.")
        return self._writer

    def begin(self, *, sync: bool, wait: float) -> Execute:
        execute = self._connection().cursor().execute
        if sync != self._syncing:
            execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
            self._syncing = sync
        _when_unlocked(lambda: execute("BEGIN IMMEDIATE"), wait)
        if self._prefix == schema.DEFAULT_PREFIX:
            return execute
        return lambda sql, params: execute(self._rename(sql), params)

    def commit(self) -> None:
        self._connection().execute("COMMIT")

    def rollback(self) -> None:
        if self._writer is not None:
            with suppress(sqlite3.Error):  # the fault that led here is the one to report
                self._writer.rollback()

    async def fetch(self, sql: str, params: Sequence[Any]) -> Rows:
        writer = self._connection()
        if self.path is None:
            return writer.execute(self._rename(sql), params).fetchall()
        if self._reader is None:
            self._reader = asyncio.ensure_future(aiosqlite.connect(self.path, isolation_level=None))
        try:
            reader = self._reader.result() if self._reader.done() else await asyncio.shield(self._reader)
        except sqlite3.Error:
            self._reader = None
            raise
        # Every row is fetched at once, so an idle process holds no snapshot that would pin the WAL.
        return list(await reader.execute_fetchall(self._rename(sql), params))

    def fault(self, error: Exception) -> JournalError | None:
        advice = _ADVICE.get(_code(error))
        return JournalError(f"the journal at {self.place} {advice} ({error}).") if advice else None
