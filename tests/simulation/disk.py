"""One in-memory SQLite journal that all processes share, with the faults of a real disk."""

import asyncio
from functools import cache

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.driver import Busy
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.model.errors import JournalError


class DiskFault(Exception):
    pass


class Disk:
    """A history is one SQLite transaction, rolled back at its end. Savepoints stand for commits and syncs."""

    def __init__(self):
        self._driver = SqliteDriver(None)
        self._driver.open(0)
        self.unsynced = set()  # (id, status) of the changes that a power cut would lose
        self._changes = 0

    def wipe(self):
        self._driver.rollback()
        self.execute = self._driver.begin(sync=False, wait=0)
        self.execute("SAVEPOINT synced", ())
        self.unsynced.clear()

    def begin(self):
        self.execute("SAVEPOINT writing", ())
        self._changes = self._total_changes()

    def _total_changes(self):
        return self.execute("SELECT total_changes()", ()).fetchall()[0][0]

    def commit(self, sync):
        """Says whether it synced. As in SQLite, a transaction that changed nothing syncs nothing."""
        if sync and self._total_changes() != self._changes:
            self.execute("RELEASE synced", ())
            self.execute("SAVEPOINT synced", ())
            self.unsynced.clear()
            return True
        self.execute("RELEASE writing", ())
        return False

    def rollback(self):
        self.execute("ROLLBACK TO writing", ())
        self.execute("RELEASE writing", ())

    def cut_power(self):
        self.execute("ROLLBACK TO synced", ())
        self.unsynced.clear()

    def read(self, query):
        return query.build(self.execute(query.sql, query.params).fetchall())

    def value(self, sql, *params):
        return self.read(queries.Query(sql, params, queries.value))

    def steps(self, where="true"):
        return self.read(queries.Query(f"{queries.STEP} WHERE {where} ORDER BY position", (), queries.all_steps))

    def runs(self, where="true"):
        return self.read(queries.Query(f"{queries.RUN} WHERE {where} ORDER BY id", (), queries.all_runs))


@cache
def the_disk():
    return Disk()


class NoIndex:
    def is_behind(self):
        return queries.Query("SELECT 0", (), queries.value)


class FaultyDriver:
    """One process's connection."""

    place = "the simulated disk"
    key_path = None
    needs_thread = False
    index = NoIndex()

    def __init__(self, process):
        self.process, self.world, self.disk = process, process.world, process.world.disk
        self.owners = process.world.owners
        self.synced = False  # whether its latest commit was
        self._sync = self._writing = False

    def open(self, wait):
        pass

    async def close(self):
        pass

    def begin(self, *, sync, wait):
        self.world.strike(self.process)
        if self.process.dead:
            raise DiskFault
        if self.world.happens("locked journal"):
            raise Busy
        self.disk.begin()
        self._sync, self._writing = sync, True
        return self.disk.execute

    def commit(self):
        if self.world.happens("failed write"):
            raise DiskFault
        self.world.note("write", self.process.number)
        self.synced, self._writing = self.disk.commit(self._sync), False
        if self.world.happens("commit without an answer"):
            raise DiskFault
        self.world.strike(self.process)

    def rollback(self):
        if self._writing:
            self._writing = False
            self.disk.rollback()

    async def fetch(self, sql, params):
        if self.process.dead or self.world.happens("failed read"):
            raise DiskFault
        rows = self.disk.execute(sql, params).fetchall()
        if self.world.chance.random() < 0.3:
            await asyncio.sleep(0)  # the rows may be stale by the time that they are used
        return rows

    def fault(self, error):
        return JournalError("the simulated disk failed.") if isinstance(error, DiskFault) else None
