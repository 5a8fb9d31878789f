"""The one writer: it takes whole transactions and commits all that are waiting together."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sagaflow_mcp.journal.driver import Busy, Driver
from sagaflow_mcp.journal.queries import Query
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Run, Step
from sagaflow_mcp.model.search import Search

T = TypeVar("T")
logger = logging.getLogger("sagaflow_mcp")

# Under this, a commit costs less than handing it to a thread would, so it runs on the event loop.
QUICK_COMMIT_SECONDS = 0.001
_LOCK_WAIT_SECONDS = 0.2
_FAULT_PAUSE_SECONDS = 0.25


class _Write:
    __slots__ = ("deadline", "error", "function", "future", "result", "sync")

    def __init__(
        self, function: Callable[[Transaction], Any], future: asyncio.Future[Any], sync: bool, deadline: float
    ) -> None:
        self.function, self.future, self.sync, self.deadline = function, future, sync, deadline
        self.result: Any = None
        self.error: Exception | None = None


class Journal:
    def __init__(self, driver: Driver, *, now: Callable[[], float] = time.time, wait: float = 30.0) -> None:
        self.driver = driver
        self.on_moved: Callable[[list[Step | Run]], None] = lambda rows: None
        self.commits = 0
        self.synced_commits = 0
        self._now, self._wait = now, wait
        self._waiting: list[_Write] = []
        self._flushing = False
        self._position = 0
        self._sync_seconds = 0.0
        self._thread: ThreadPoolExecutor | None = None
        self._in_thread: asyncio.Future[Any] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        if self.driver.needs_thread:
            self._thread = self._thread or ThreadPoolExecutor(1, "sagaflow-journal")
            await loop.run_in_executor(self._thread, self.driver.open, self._wait)
        else:
            self.driver.open(self._wait)
        self._loop, self._waiting, self._flushing, self._in_thread = loop, [], False, None

    async def close(self) -> None:
        self._loop = None
        if self._in_thread is not None:
            await asyncio.wait([self._in_thread])
        waiting, self._waiting = self._waiting, []
        for write in waiting:
            _fail(write, JournalError(f"the journal at {self.driver.place} was closed."))
        await self.driver.close()
        if self._thread is not None:
            self._thread.shutdown(wait=False)
            self._thread = None

    def write(
        self, function: Callable[[Transaction], T], *, sync: bool = True, keep: bool = False
    ) -> asyncio.Future[T]:
        """Run a transaction; it goes ahead even if the caller stops waiting.

        Without `sync` it survives the death of the process, but not a power cut before the next synced
        commit. With `keep` a storage fault does not fail it: it is tried until it is written.
        """
        loop = self._loop
        if loop is None:
            raise JournalError(f"the journal at {self.driver.place} is closed.")
        future: asyncio.Future[T] = loop.create_future()
        self._waiting.append(_Write(function, future, sync, math.inf if keep else loop.time() + self._wait))
        if not self._flushing:
            self._flushing = True
            loop.call_soon(self._flush)
        return future

    async def read(self, query: Query[T]) -> T:
        try:
            return query.build(await self.driver.fetch(query.sql, query.params))
        except Exception as error:
            if fault := self.driver.fault(error):
                raise fault from error
            raise

    async def index(self) -> None:
        """Bring the search index up to date, a batch at a time so that other writes get through."""
        if await self.read(self.driver.index.is_behind()):
            while await self.write(self.driver.index.catch_up, sync=False):
                pass

    async def search(self, search: Search) -> list[Step]:
        if search.words or search.tool:
            await self.index()
        return await self.read(self.driver.index.find(search))

    def _flush(self) -> None:
        loop = self._loop
        if loop is None or self._in_thread is not None or not self._waiting:
            return
        batch, self._waiting = self._waiting, []
        sync = any(write.sync for write in batch)
        if self._thread is None or not sync or self._sync_seconds < QUICK_COMMIT_SECONDS:
            outcome = self._try_commit(batch, sync, 0.0)
            if self._thread is None or not isinstance(outcome, Busy):
                return self._finish(batch, outcome)

        def finish(done: asyncio.Future[Transaction | Exception]) -> None:
            self._in_thread = None
            self._finish(batch, done.result())

        self._in_thread = loop.run_in_executor(self._thread, self._try_commit, batch, sync, _LOCK_WAIT_SECONDS)
        self._in_thread.add_done_callback(finish)

    def _try_commit(self, batch: list[_Write], sync: bool, wait: float) -> Transaction | Exception:
        try:
            spoilt: list[_Write] = []
            while (tx := self._run_batch(batch, spoilt, sync, wait)) is None:
                self.driver.rollback()
            started = time.perf_counter()
            self.driver.commit()
        except Exception as error:
            self.driver.rollback()
            return error
        self._position = tx.position
        if tx.writes:
            self.commits += 1
            if sync:
                self.synced_commits += 1
                # Capped, so that one checkpoint does not make the disk look slow.
                took = min(time.perf_counter() - started, 3 * QUICK_COMMIT_SECONDS)
                self._sync_seconds += (took - self._sync_seconds) / 8
        return tx

    def _run_batch(self, batch: list[_Write], spoilt: list[_Write], sync: bool, wait: float) -> Transaction | None:
        """None if a transaction failed half way: the others must run again without it."""
        execute = self.driver.begin(sync=sync, wait=wait)
        tx = Transaction(execute, self._now(), self._position)
        for write in batch:
            if spoilt and write in spoilt:
                continue
            writes = tx.writes
            try:
                write.result, write.error = write.function(tx), None
            except Exception as error:
                if isinstance(error, Busy) or self.driver.fault(error):
                    raise
                write.error = error
                if tx.writes != writes:
                    spoilt.append(write)
                    return None
        return tx

    def _finish(self, batch: list[_Write], outcome: Transaction | Exception) -> None:
        self._flushing = False
        if isinstance(outcome, Exception):
            return self._put_back(batch, outcome)
        if outcome.moved:
            self.on_moved(outcome.moved)
        for write in batch:
            if write.error is not None:
                _fail(write, write.error)
            elif not write.future.done():
                write.future.set_result(write.result)
        if self._waiting and self._loop is not None:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _put_back(self, batch: list[_Write], error: Exception) -> None:
        place, busy = self.driver.place, isinstance(error, Busy)
        if busy:
            fault = JournalError(f"the journal at {place} was locked by another program for {self._wait:g} s.")
        else:
            fault = self.driver.fault(error) or JournalError(f"the journal at {place} failed: {error}.")
        loop, kept = self._loop, []
        for write in batch:
            if loop is not None and (write.deadline > loop.time() if busy else write.deadline == math.inf):
                kept.append(write)
            else:
                _fail(write, JournalError(fault.message))
        # Ahead of newer writes, so that no intent is recorded while an earlier outcome is not.
        fresh, self._waiting = self._waiting, kept + self._waiting
        if loop is not None and self._waiting:
            loop.call_later(0.001 if busy or fresh else _FAULT_PAUSE_SECONDS, self._flush)


def _fail(write: _Write, error: Exception) -> None:
    if not write.future.done():
        write.future.set_exception(error)
        write.future.exception()  # nobody may be waiting, and that is not worth a warning
