"""The SQLite driver: WAL mode, full syncs, many processes on one file."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

import aiosqlite

from sagaflow_mcp.journal import schema
from sagaflow_mcp.journal.driver import Busy, Owners
from sagaflow_mcp.journal.owners import FileLockOwners, InProcessOwners
from sagaflow_mcp.journal.queries import Rows
from sagaflow_mcp.journal.sqlite_search import FullTextIndex
from sagaflow_mcp.journal.transaction import Execute
from sagaflow_mcp.model.errors import JournalError

_WAL_BYTES_KEPT = 16 * 1024 * 1024
# A commit writes a few small rows, each on a page of its own. Smaller pages still would slow large values.
_PAGE_BYTES = 2048
_WAL_PAGES = 4000
_ADVICE: dict[int, str] = {
    sqlite3.SQLITE_FULL: "cannot be written: the disk is full. Free some space",
    sqlite3.SQLITE_READONLY: "is read-only. Give this user write access to the file and its folder",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check the path, and this user's access to its folder",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore a backup, or move it aside to start a new one",
    sqlite3.SQLITE_NOTADB: "is not a SQLite database. Choose another path",
    sqlite3.SQLITE_IOERR: "cannot be read or written. Check the disk and its free space",
    sqlite3.SQLITE_NOTFOUND: "was moved, replaced or deleted while in use. Put it back, or restart this server",
    sqlite3.SQLITE_BUSY: "is locked by another program. Close that program",
}


# What opening fails with when the journal may be sound, and only cannot be written.
_UNWRITABLE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR)


class _Refusal(sqlite3.OperationalError):
    """A fault that SQLite would not report itself, or not before it had done harm."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.sqlite_errorcode = code


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _when_unlocked[T](action: Callable[[T], object], argument: T, wait: float) -> None:
    """SQLite's own busy handler sleeps up to 100 ms at a time, which starves a process among many."""
    deadline = None
    while True:
        try:
            action(argument)
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY:
                raise
            deadline = deadline or time.monotonic() + wait
            if time.monotonic() >= deadline:
                raise Busy from error
        time.sleep(0.0005)


def _make_ready(path: Path) -> None:
    # Made here, because SQLite would let everyone read it. Its WAL takes the same mode.
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    # SQLite would open it all the same, and leave read-only side files that outlast the cure.
    if not os.access(path, os.W_OK):
        raise _Refusal(sqlite3.SQLITE_READONLY, "no write access")
    if path.is_file() and not path.stat().st_size:
        with suppress(PermissionError):  # another user made it for us, and chose its mode
            path.chmod(0o600)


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
        self._execute: Callable[..., sqlite3.Cursor] = self._closed
        self._reader: asyncio.Future[aiosqlite.Connection] | None = None
        self._syncing: bool | None = None
        self._file: os.stat_result | None = None
        self._only_readable = False

    def open(self, wait: float) -> None:
        """A journal that cannot be written opens for reading, and each write then tries again."""
        if self._writer is not None:
            return
        try:
            self._connect(wait)
        except (sqlite3.Error, OSError, Busy) as error:
            cause = error.__cause__ if isinstance(error, Busy) else error
            self._only_readable = _code(error) in _UNWRITABLE and self._is_readable()
            if not self._only_readable:
                fault = self.fault(cause) if isinstance(cause, sqlite3.Error) else None
                raise fault or JournalError(f"the journal at {self.place} cannot be opened: {cause}.") from error

    def _connect(self, wait: float) -> None:
        if self.path is not None:
            _make_ready(self.path)
        writer = sqlite3.connect(
            self.place, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=512
        )
        try:
            _when_unlocked(self._prepare, writer, wait)
            self._file = self.path.stat() if self.path else None
        except BaseException:
            writer.close()
            raise
        self._writer, self._execute, self._syncing, self._only_readable = writer, writer.cursor().execute, None, False

    def _uri(self, options: str) -> str:
        """With a mode, SQLite does not make an empty file in place of one that has gone."""
        return f"file:{quote(os.fsencode(Path(self.place).absolute()), safe='')}?{options}"  # `as_uri` is slow to load

    def _glance(self) -> closing[sqlite3.Connection]:
        """A connection for one query, which neither creates nor grows any file."""
        log = Path(f"{self.place}-wal")
        how = "readonly_shm" if log.exists() and log.stat().st_size else "immutable"
        return closing(sqlite3.connect(self._uri(f"mode=ro&{how}=1"), uri=True))

    def _is_readable(self) -> bool:
        newest = len(schema.migrations(self._prefix))
        with suppress(sqlite3.Error, OSError), self._glance() as connection:
            return self._version(connection, newest) == newest
        return False

    def _fetch_at_a_glance(self, sql: str, params: Sequence[Any]) -> Rows:
        with self._glance() as connection:
            return connection.execute(self._rename(sql), params).fetchall()

    def _prepare(self, writer: sqlite3.Connection) -> None:
        scripts = schema.migrations(self._prefix)
        # Look before changing anything: the file may be somebody else's.
        version = self._version(writer, len(scripts))
        writer.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # it changes only a database that is still empty
        writer.execute("PRAGMA journal_mode = WAL").fetchall()
        writer.execute(f"PRAGMA wal_autocheckpoint = {_WAL_PAGES}").fetchall()
        writer.execute("PRAGMA synchronous = FULL")
        writer.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        writer.execute("PRAGMA secure_delete = ON").fetchall()  # what is pruned or masked later leaves the file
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
        if not isinstance(version, int):
            raise _Refusal(sqlite3.SQLITE_CORRUPT, "it does not say which format it has")
        if version > newest:
            raise JournalError(
                f"the journal at {self.place} has format {version}, and this sagaflow-mcp knows only up to "
                f"{newest}. Upgrade sagaflow-mcp."
            )
        return version

    async def close(self) -> None:
        reader, self._reader, self._only_readable = self._reader, None, False
        if reader is not None:
            with suppress(sqlite3.Error):
                await (await reader).close()
        if self.path is not None and self._writer is not None:
            writer, self._writer, self._execute = self._writer, None, self._closed
            writer.close()

    def _closed(self, *_: object) -> NoReturn:
        raise JournalError(f"the journal at {self.place} is closed.")

    def begin(self, *, sync: bool, wait: float) -> Execute:
        if self._only_readable:
            self._connect(wait)
        if sync:
            self._require_same_file()
        _when_unlocked(self._lock, sync, wait)
        return self._execute if self._prefix == schema.DEFAULT_PREFIX else self._execute_renamed

    def _lock(self, sync: bool) -> None:
        if sync != self._syncing:
            self._execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
            self._syncing = sync
        self._execute("BEGIN IMMEDIATE")

    def _execute_renamed(self, sql: str, params: Sequence[Any]) -> sqlite3.Cursor:
        return self._execute(self._rename(sql), params)

    def _require_same_file(self) -> None:
        """SQLite would go on writing to a deleted file, and nobody could ever read those records."""
        try:
            same = self._file is None or os.path.samestat(self._file, os.stat(self.place))
        except FileNotFoundError:
            same = False
        if not same:
            raise _Refusal(sqlite3.SQLITE_NOTFOUND, "it is not the file that was opened")

    def commit(self) -> None:
        self._execute("COMMIT")

    def rollback(self) -> None:
        if self._writer is not None:
            with suppress(sqlite3.Error):  # the fault that led here is the one to report
                self._writer.rollback()

    async def fetch(self, sql: str, params: Sequence[Any]) -> Rows:
        if self._only_readable:
            return await asyncio.to_thread(self._fetch_at_a_glance, sql, params)
        writer = self._writer or self._closed()
        if self.path is None:
            return writer.execute(self._rename(sql), params).fetchall()
        if self._reader is None:
            self._reader = asyncio.ensure_future(
                aiosqlite.connect(self._uri("mode=rw"), uri=True, isolation_level=None)
            )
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
