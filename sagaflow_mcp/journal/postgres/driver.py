"""The PostgreSQL driver. Batches take turns under one advisory lock, so transactions are serial, as on SQLite."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
import psycopg
from psycopg.errors import LockNotAvailable

from sagaflow_mcp.journal import schema
from sagaflow_mcp.journal.driver import AnswerLost, Busy, Misjudged, SharedDriver
from sagaflow_mcp.journal.postgres.address import Address
from sagaflow_mcp.journal.postgres.leases import CHANNEL, Leases
from sagaflow_mcp.journal.postgres.migrating import migrate
from sagaflow_mcp.journal.postgres.search import StemIndex
from sagaflow_mcp.journal.postgres.transaction import Hunches, PostgresTransaction, is_own_fault
from sagaflow_mcp.journal.postgres.wire import Wire
from sagaflow_mcp.journal.queries import Rows
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError

_READERS = 4
_PATIENCE_SECONDS_MIN = 10.0
_LOCK_KEY = "'saga_format'::regclass::oid"
LOCK = f"SELECT pg_advisory_xact_lock({_LOCK_KEY}::bigint)"
_LOCK_WITHOUT_SYNC = f"{LOCK}, set_config('synchronous_commit', 'off', true)"
_SYNC = "SELECT set_config(name, 'on', false) FROM pg_settings WHERE name = 'synchronous_commit' AND setting = 'off'"
KEY_CHECK = "SELECT value FROM saga_setting WHERE name = 'key_check'"
_MARK = """INSERT INTO saga_commit VALUES (?, ?, now())
           ON CONFLICT (writer) DO UPDATE SET batch = excluded.batch, at = excluded.at"""
# The server's idle timeout misses a replica that stopped in the middle of sending or receiving.
_EVICT = f"""SELECT pg_terminate_backend(a.pid) FROM pg_locks l JOIN pg_stat_activity a USING (pid)
             WHERE l.locktype = 'advisory' AND l.granted AND l.classid = 0 AND l.objid = {_LOCK_KEY}
               AND a.datname = current_database() AND a.usename = current_user AND a.wait_event_type = 'Client'
               AND a.state_change < clock_timestamp() - make_interval(secs => ?)"""


def _key_folder() -> Path:
    return platformdirs.user_data_path("sagaflow-mcp", appauthor=False)


def copied_key_path(check: str) -> Path:
    """Where a journal that was copied from SQLite has its key, on the machine that copied it."""
    return _key_folder() / f"postgres-{check.encode().hex()[:24]}.key"


class PostgresDriver(SharedDriver):
    def __init__(self, url: str, prefix: str | None = None) -> None:
        self.address = Address(url)
        self._prefix = prefix or schema.DEFAULT_PREFIX
        self.rename = schema.renamer(self._prefix)
        self.url, self.place = url, self.address.shown
        self.key_path = _key_folder() / "postgres.key"
        self.owners: Leases = Leases(self._connect, self.address.lease)
        self.index = StemIndex()
        self._wait = _PATIENCE_SECONDS_MIN
        self._name, self._batch = secrets.token_hex(8), 0
        self._writer: Wire | None = None
        self._tx: PostgresTransaction | None = None
        self._hunches = Hunches()
        self._granted: list[str] = []
        self._readers: ThreadPoolExecutor | None = None
        self._idle_readers: deque[Wire] = deque()

    def now(self) -> float:
        return self.owners.now()

    def listen(self, on_due: Callable[[], None]) -> None:
        self.owners.on_notice = lambda writer: on_due() if writer != self._name else None

    def _connect(self, **settings: str) -> Wire:
        connection = self.address.connect(
            jit="off",
            default_transaction_isolation="read committed",
            lock_timeout=f"{max(1, int(min(self._wait, 1) * 1000))}",
            # A replica that stops while it holds the lock loses it well before the others' leases are at risk.
            idle_in_transaction_session_timeout=f"{int(self.owners.seconds * 500)}",
            **settings,
        )
        return Wire(connection, self.rename, max(self._wait, _PATIENCE_SECONDS_MIN))

    def open(self, wait: float) -> None:
        if self._readers is not None:
            return
        self._wait = wait
        try:
            with self.address.connect(lock_timeout=f"{int(max(wait, 1) * 1000)}") as connection:
                migrate(connection, self._prefix, self.place)
                for (check,) in connection.execute(self.rename(KEY_CHECK)):
                    if (copied := copied_key_path(check)).exists():
                        self.key_path = copied
            self.owners.start()
        except psycopg.Error as error:
            raise self._away(error) from None
        self._readers = ThreadPoolExecutor(_READERS, "sagaflow-read")

    async def close(self) -> None:
        self.owners.stop()
        readers, self._readers = self._readers, None
        if readers is not None:
            readers.shutdown(wait=False)
        self._close_readers()
        if self._writer is not None:
            self._writer.close()

    def _writing(self) -> Wire:
        if self._writer is None or not self._writer.is_open:
            self._writer = None
            # Plans are made once, perhaps while the tables are empty, so they must not settle for a scan.
            writer = self._connect(enable_seqscan="off", enable_bitmapscan="off", plan_cache_mode="force_generic_plan")
            writer.fetch(_SYNC)
            self._writer = writer
        return self._writer

    def transaction(self, now: float, position: int, *, sync: bool, careful: bool) -> Transaction:
        wire = self._writing()
        wire.queue("BEGIN")
        wire.queue(LOCK if sync else _LOCK_WITHOUT_SYNC)
        self._tx = PostgresTransaction(wire, self.owners, self._hunches, now, position, careful=careful)
        return self._tx

    def commit(self) -> None:
        wire, tx = self._writer, self._tx
        assert wire is not None and tx is not None
        self._batch, self._granted = self._batch + 1, tx.granted
        if tx.writes:
            tx.queue(_MARK, (self._name, self._batch))
        if tx.wakes_a_run:
            tx.queue(f"SELECT pg_notify({CHANNEL}, ?)", (self._name,))
        tx.queue("COMMIT")
        try:
            committed = tx.send()[-1].command_status == b"COMMIT"
        except psycopg.Error as error:
            if tx.writes and not wire.is_open:
                raise AnswerLost(self._away(error).message) from error
            raise
        if not committed:
            raise Misjudged
        self._committed()

    def _committed(self) -> None:
        self._tx = None
        for owner_id in self._granted:
            self.owners.granted(owner_id)

    def was_committed(self) -> bool:
        wire = self._writing()
        # Once the lock is free, the lost connection's transaction has ended one way or the other.
        wire.queue(LOCK)
        committed = bool(
            wire.fetch("SELECT 1 FROM saga_commit WHERE writer = ? AND batch = ?", (self._name, self._batch))
        )
        if committed:
            self._committed()
        return committed

    def rollback(self) -> None:
        wire, tx, self._tx = self._writer, self._tx, None
        if wire is None or tx is None or not wire.is_open:
            return
        with suppress(psycopg.Error):
            wire.send()  # an error among the queued statements would make the server skip the rollback
        try:
            wire.fetch("ROLLBACK")
        except psycopg.Error:
            wire.close()

    def recover(self, error: Exception) -> Exception:
        wire = self._writer
        if wire is None or not isinstance(error, psycopg.Error):
            return error
        if isinstance(error, LockNotAvailable):
            with suppress(psycopg.Error):
                wire.fetch(_EVICT, (self.owners.seconds / 2,))
            return Busy()
        if not wire.is_open or (error.sqlstate is None and isinstance(error, psycopg.OperationalError)):
            wire.close()
            return Busy()  # it may only have been an old connection: a new one will tell
        return error

    async def fetch(self, sql: str, params: Sequence[Any]) -> Rows:
        if self._readers is None:
            raise JournalError(f"the journal at {self.place} is closed.")
        return await asyncio.get_running_loop().run_in_executor(self._readers, self._fetch, sql, params)

    def _fetch(self, sql: str, params: Sequence[Any]) -> Rows:
        while True:
            try:
                wire, fresh = self._idle_readers.pop(), False
            except IndexError:
                wire, fresh = self._connect(plan_cache_mode="force_custom_plan"), True
            try:
                return wire.fetch(sql, params)
            except psycopg.Error:
                if fresh or wire.is_open:
                    raise
                self._close_readers()  # the server restarted, so the others are dead too
            finally:
                if wire.is_open:
                    self._idle_readers.append(wire)
                if self._readers is None:
                    self._close_readers()

    def _close_readers(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_readers.pop().close()

    def fault(self, error: Exception) -> JournalError | None:
        return self._away(error) if isinstance(error, psycopg.Error) and not is_own_fault(error) else None

    def _away(self, error: psycopg.Error) -> JournalError:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return JournalError(f"the journal at {self.place} cannot be used: {cause}.")
