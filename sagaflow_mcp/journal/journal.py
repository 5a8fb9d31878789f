"""The one writer: it takes whole transactions and commits all that are waiting together."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from sagaflow_mcp.journal.driver import AnswerLost, AnyDriver, Busy, Misjudged, SharedDriver
from sagaflow_mcp.journal.listing import words_wanted
from sagaflow_mcp.journal.queries import Query
from sagaflow_mcp.journal.scanning import scan
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.journal.writer_thread import WriterThread
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Run, Step
from sagaflow_mcp.model.search import Search

T = TypeVar("T")
logger = logging.getLogger("sagaflow_mcp")
# The owner under which a task began. If that owner loses its lease, the task can start nothing.
acting_for: ContextVar[str] = ContextVar("sagaflow_acting_for", default="")

# Under this, a commit costs less than handing it to a thread would, so it runs on the event loop.
QUICK_COMMIT_SECONDS = 0.001
_LOCK_WAIT_SECONDS = 0.2
_FAULT_PAUSE_SECONDS = 0.25
_COMPANY_WAIT_SECONDS = 0.001
_INDEX_WAIT_SECONDS = 5.0
_WATCH_SECONDS = 0.5
# After this many commits made at once, the next waits its turn, so that the event loop gets one too.
_AT_ONCE_IN_A_ROW = 16


@dataclass(slots=True, eq=False)
class _Write:
    function: Callable[[Transaction], Any]
    future: asyncio.Future[Any]
    sync: bool
    keep: bool
    deadline: float  # past this, a write that is not kept fails
    on_late: Callable[[], None] | None  # and one that is kept calls this
    owner: str
    result: Any = None
    error: Exception | None = None

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)
            self.future.exception()  # nobody may be waiting, and that is not worth a warning

    def tell_if_late(self, now: float) -> None:
        if now >= self.deadline and (on_late := self.on_late) is not None:
            self.on_late = None
            on_late()

    def is_given_up(self, now: float) -> bool:
        self.tell_if_late(now)
        return now >= self.deadline and not self.keep


class Journal:
    def __init__(self, driver: AnyDriver, *, now: Callable[[], float] = time.time, wait: float = 30.0) -> None:
        self.driver = driver
        self.on_moved: Callable[[list[Step | Run]], None] = lambda rows: None
        self.shared = driver if isinstance(driver, SharedDriver) else None
        self.on_due: Callable[[], None] = lambda: None  # another machine has made a run due
        self.commits = 0
        self.synced_commits = 0
        self._now, self._wait = now, wait
        self._waiting: list[_Write] = []
        self._in_doubt: tuple[list[_Write], Transaction] | None = None
        self._boarding: list[_Write] | None = None  # a batch that is with the thread, and takes one more write
        self._boarded = threading.Condition()
        self._flushing = False
        self._made_at_once = 0
        self._retry: asyncio.TimerHandle | None = None
        self._position = 0
        self._sync_seconds = 0.0
        self._thread: WriterThread | None = None
        self._in_thread: asyncio.Future[Any] | None = None
        self._with_thread: list[_Write] = []
        self._watchdog: asyncio.TimerHandle | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        if self.driver.needs_thread:
            await asyncio.to_thread(self.driver.open, self._wait)
            self._thread = self._thread or WriterThread()
        else:
            self.driver.open(self._wait)
        self._loop, self._waiting, self._flushing, self._in_thread = loop, [], False, None
        if self.shared is not None:
            self.shared.listen(self._tell_due)

    def _tell_due(self) -> None:
        if (loop := self._loop) is not None:
            with suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(self.on_due)

    async def close(self) -> None:
        self._loop = None
        if self._watchdog is not None:
            self._watchdog.cancel()
            self._watchdog = None
        if self._in_thread is not None:
            await asyncio.wait([self._in_thread])
        waiting = self._waiting + (self._in_doubt[0] if self._in_doubt else [])
        self._waiting, self._in_doubt = [], None
        for write in waiting:
            write.fail(JournalError(f"the journal at {self.driver.place} was closed."))
        await self.driver.close()
        if self._thread is not None:
            self._thread.stop()
            self._thread = None

    def write(
        self,
        function: Callable[[Transaction], T],
        *,
        sync: bool = True,
        keep: bool = False,
        on_late: Callable[[], None] | None = None,
        at_once: bool = False,
    ) -> asyncio.Future[T]:
        """Run a transaction; it goes ahead even if the caller stops waiting.

        Without `sync` it survives the death of the process, but not a power cut before the next synced
        commit. With `keep` a storage fault does not fail it: it is tried until it is written, and
        `on_late` is called if that takes longer than a caller should wait.
        With `at_once` it does not wait a turn of the event loop for others to share its commit.
        """
        loop = self._loop
        if loop is None:
            raise JournalError(f"the journal at {self.driver.place} is closed.")
        future: asyncio.Future[T] = loop.create_future()
        write = _Write(function, future, sync, keep, loop.time() + self._wait, on_late, acting_for.get())
        if self._boarding is not None and self._board(write):
            return future
        self._waiting.append(write)
        if at_once and self._made_at_once < _AT_ONCE_IN_A_ROW:
            self._made_at_once += 1
            self._flushing = True
            self._flush()
        elif not self._flushing:
            self._made_at_once, self._flushing = 0, True
            loop.call_soon(self._flush)
        return future

    def send_ahead(self, function: Callable[[Transaction], object]) -> bool:
        """Start a kept, unsynced write that nobody need wait for. False if that would gain nothing now.

        To save a round trip to a server, the writer thread gives the next write a millisecond to join it.
        It then goes whatever the event loop is doing.
        """
        loop = self._loop
        if self.shared is None or loop is None or self._flushing or self._waiting or self._in_doubt:
            return False
        batch = self._boarding = [_Write(function, loop.create_future(), False, True, 0.0, None, acting_for.get())]

        def commit() -> Transaction | Exception:
            with self._boarded:
                self._boarded.wait_for(lambda: self._boarding is None, _COMPANY_WAIT_SECONDS)
                self._boarding = None
            return self._try_commit(batch, batch[-1].sync, _LOCK_WAIT_SECONDS)

        self._flushing = True
        self._off_loop(loop, batch, commit, partial(self._finish, batch))
        return True

    def _board(self, write: _Write) -> bool:
        with self._boarded:
            batch, self._boarding = self._boarding, None
            if batch is not None:
                batch.append(write)
                self._boarded.notify()
        return batch is not None

    async def read(self, query: Query[T]) -> T:
        try:
            return query.build(await self.driver.fetch(query.sql, query.params))
        except Exception as error:
            if fault := self.driver.fault(error):
                raise fault from error
            raise

    async def index(self, seconds: float | None = None) -> None:
        """Bring the search index up to date, a batch at a time so that other writes get through."""
        if await self.read(self.driver.index.is_behind()):
            while await asyncio.wait_for(self.write(self.driver.index.catch_up, sync=False), seconds):
                pass

    async def search(self, search: Search) -> list[Step]:
        if words_wanted(search):
            try:
                await self.index(_INDEX_WAIT_SECONDS)
            except (JournalError, TimeoutError):  # a journal that cannot be written can still be searched
                return await scan(self.read, search)
        return await self.read(self.driver.index.find(search))

    def _flush(self) -> None:
        loop = self._loop
        if loop is None or self._in_thread is not None:
            return
        if self._in_doubt is not None:
            return self._look_up(loop, *self._in_doubt)
        if not self._waiting:
            return
        batch, self._waiting = self._waiting, []
        sync = any(write.sync for write in batch)
        if self.shared is None and (self._thread is None or not sync or self._sync_seconds < QUICK_COMMIT_SECONDS):
            outcome = self._try_commit(batch, sync, 0.0)
            if self._thread is None or not isinstance(outcome, Busy):
                return self._finish(batch, outcome)
        self._off_loop(
            loop, batch, partial(self._try_commit, batch, sync, _LOCK_WAIT_SECONDS), partial(self._finish, batch)
        )

    def _off_loop(
        self, loop: asyncio.AbstractEventLoop, batch: list[_Write], job: Callable[[], T], then: Callable[[T], None]
    ) -> None:
        assert self._thread is not None
        in_thread = self._in_thread = loop.create_future()
        self._with_thread = batch
        self._watchdog = self._watchdog or loop.call_later(_WATCH_SECONDS, self._watch, loop)

        def done(result: T) -> None:
            self._in_thread, self._with_thread = None, []
            in_thread.set_result(None)
            then(result)

        self._thread.start(loop, job, done)

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """A disk or a server that hangs reports no fault, and those who wait for it must still be answered."""
        self._watchdog = None
        if self._in_thread is None:
            return
        self._watchdog = loop.call_later(_WATCH_SECONDS, self._watch, loop)
        for write in self._with_thread:  # these cannot be failed, since their commit may yet land
            write.tell_if_late(loop.time())
        waiting, self._waiting = self._waiting, []
        for write in waiting:
            if write.is_given_up(loop.time()):
                write.fail(JournalError(f"the journal at {self.driver.place} gave no answer for {self._wait:g} s."))
            else:
                self._waiting.append(write)

    def _try_commit(
        self, batch: list[_Write], sync: bool, wait: float, careful: bool = False
    ) -> Transaction | Exception:
        tx = None
        try:
            spoilt: list[_Write] = []
            while (tx := self._run_batch(batch, spoilt, self._begin(sync, wait, careful))) is None:
                self.driver.rollback()
                if self.shared is not None and not careful:
                    raise Misjudged
            started = time.perf_counter()
            self.driver.commit()
        except Exception as error:
            self.driver.rollback()
            if tx is not None:  # never used again, so that no later row can be taken for one of these
                self._position = tx.position
            if isinstance(error, Misjudged) and not careful:
                return self._try_commit(batch, sync, wait, careful=True)
            if isinstance(error, AnswerLost) and tx is not None:
                self._in_doubt = (batch, tx)
            return self.shared.recover(error) if self.shared else error
        self._position = tx.position
        if tx.writes:
            self.commits += 1
            if sync:
                self.synced_commits += 1
                # Capped, so that one checkpoint does not make the disk look slow.
                took = min(time.perf_counter() - started, 3 * QUICK_COMMIT_SECONDS)
                self._sync_seconds += (took - self._sync_seconds) / 8
        return tx

    def _begin(self, sync: bool, wait: float, careful: bool) -> Transaction:
        if self.shared is not None:
            return self.shared.transaction(self._now(), self._position, sync=sync, careful=careful)
        return Transaction(self.driver.begin(sync=sync, wait=wait), self._now(), self._position)  # type: ignore[union-attr]

    def _run_batch(self, batch: list[_Write], spoilt: list[_Write], tx: Transaction) -> Transaction | None:
        """None if a transaction failed half way: the others must run again without it."""
        for write in batch:
            if spoilt and write in spoilt:
                continue
            writes, tx.acting_for = tx.writes, write.owner
            try:
                write.result, write.error = write.function(tx), None
            except Exception as error:
                if isinstance(error, Busy | Misjudged) or self.driver.fault(error):
                    self._position = tx.position  # as after a commit that fails
                    raise
                write.error = error
                if tx.writes != writes:
                    spoilt.append(write)
                    return None
        return tx

    def _finish(self, batch: list[_Write], outcome: Transaction | Exception) -> None:
        if self._in_doubt is not None:
            return self._flush()
        self._flushing = False
        if isinstance(outcome, Exception):
            return self._put_back(batch, outcome)
        if outcome.moved:
            self.on_moved(outcome.moved)
        for write in batch:
            if write.error is not None:
                write.fail(write.error)
            elif not write.future.done():
                write.future.set_result(write.result)
        batch.clear()  # the writer thread may keep its last batch, and with it whatever those transactions saw
        if self._waiting and self._loop is not None:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _look_up(self, loop: asyncio.AbstractEventLoop, batch: list[_Write], tx: Transaction) -> None:
        """A commit whose answer was lost is never repeated, and nothing is written until its fate is known."""
        shared = self.shared
        assert shared is not None

        def ask() -> bool | Exception:
            try:
                return shared.was_committed()
            except Exception as error:
                return shared.recover(error)

        def answered(answer: bool | Exception) -> None:
            if isinstance(answer, Exception):
                self._flushing, waiting, self._waiting = False, self._waiting, []
                self._put_back(waiting, answer)
                for write in batch:
                    if write.is_given_up(loop.time()):
                        write.fail(JournalError(f"the journal at {shared.place} went away during a commit."))
                if not self._waiting:
                    self._flush_later(loop, _FAULT_PAUSE_SECONDS)
                return
            self._in_doubt = None
            if answer:
                self.commits += 1
                return self._finish(batch, tx)
            self._finish(batch, Busy())

        self._off_loop(loop, batch, ask, answered)

    def _put_back(self, batch: list[_Write], error: Exception) -> None:
        place, busy = self.driver.place, isinstance(error, Busy)
        if busy:
            fault = JournalError(f"the journal at {place} was locked by another program for {self._wait:g} s.")
        else:
            fault = self.driver.fault(error) or JournalError(f"the journal at {place} failed: {error}.")
        loop, kept = self._loop, []
        for write in batch:
            if loop is not None and (busy or write.keep) and not write.is_given_up(loop.time()):
                kept.append(write)
            else:
                write.fail(JournalError(fault.message))
        # Ahead of newer writes, so that no intent is recorded while an earlier outcome is not.
        fresh, self._waiting = self._waiting, kept + self._waiting
        if loop is not None and self._waiting:
            self._flush_later(loop, 0.001 if busy or fresh else _FAULT_PAUSE_SECONDS)

    def _flush_later(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        if self._retry is not None:
            self._retry.cancel()
        self._retry = loop.call_later(seconds, self._flush)
