"""The one writer: it takes whole transactions, commits all that are waiting together, and waits out faults."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any

from sagaflow_mcp.journal.batches import Committer, Write
from sagaflow_mcp.journal.driver import AnyDriver, Busy, SharedDriver
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.journal.writer_thread import WriterThread
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Run, Step

# The owner under which a task began. If that owner loses its lease, the task can start nothing.
acting_for: ContextVar[str] = ContextVar("sagaflow_acting_for", default="")

_LOCK_WAIT_SECONDS = 0.2
_FAULT_PAUSE_SECONDS = 0.25
_COMPANY_WAIT_SECONDS = 0.001
_WATCH_SECONDS = 0.5
# After this many commits made at once, the next waits its turn, so that the event loop gets one too.
_AT_ONCE_IN_A_ROW = 16
_wants_sync = attrgetter("sync")


class Writer:
    def __init__(self, driver: AnyDriver, *, now: Callable[[], float] = time.time, wait: float = 30.0) -> None:
        self.driver = driver
        self.on_moved: Callable[[list[Step | Run]], None] = lambda rows: None
        self.shared = driver if isinstance(driver, SharedDriver) else None
        self.on_due: Callable[[], None] = lambda: None  # another machine has made a run due
        self._committer, self._wait = Committer(driver, now), wait
        self._waiting: list[Write] = []
        self._boarding: list[Write] | None = None  # a batch that is with the thread, and takes one more write
        self._boarded = threading.Condition()
        self._flushing = False
        self._made_at_once = 0
        self._retry: asyncio.TimerHandle | None = None
        self._thread: WriterThread | None = None
        self._in_thread: asyncio.Future[Any] | None = None
        self._with_thread: list[Write] = []
        self._watchdog: asyncio.TimerHandle | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def commits(self) -> int:
        return self._committer.commits

    @property
    def synced_commits(self) -> int:
        return self._committer.synced_commits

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
        waiting = self._waiting + (self._committer.in_doubt[0] if self._committer.in_doubt else [])
        self._waiting, self._committer.in_doubt = [], None
        for write in waiting:
            write.fail(JournalError(f"the journal at {self.driver.place} was closed."))
        await self.driver.close()
        if self._thread is not None:
            self._thread.stop()
            self._thread = None

    def write[T](
        self,
        function: Callable[[Transaction], T],
        *,
        sync: bool = True,
        keep: bool = False,
        on_late: Callable[[], None] | None = None,
        at_once: bool = False,
        then: Callable[[asyncio.Future[T]], None] | None = None,
    ) -> asyncio.Future[T]:
        """Run a transaction; it goes ahead even if the caller stops waiting.

        Without `sync` it survives the death of the process, but not a power cut before the next synced
        commit. With `keep` a storage fault does not fail it: it is tried until it is written, and
        `on_late` is called if that takes longer than a caller should wait.
        With `at_once` it does not wait a turn of the event loop for others to share its commit.
        `then` gets the future as soon as it is done, a turn before a task would. It must not raise.
        """
        loop = self._loop
        if loop is None:
            raise JournalError(f"the journal at {self.driver.place} is closed.")
        future: asyncio.Future[T] = loop.create_future()
        write = Write(function, future, sync, keep, loop.time() + self._wait, on_late, acting_for.get(), then)
        if self._boarding is not None and self._board(write):
            return future
        self._waiting.append(write)
        if at_once and self._made_at_once < _AT_ONCE_IN_A_ROW:
            self._made_at_once += 1
            self._flushing = True
            self._flush()
        elif not self._flushing:
            self._flushing = True
            loop.call_soon(self._flush_in_turn)
        return future

    def _flush_in_turn(self) -> None:
        self._made_at_once = 0
        self._flush()

    def send_ahead(self, function: Callable[[Transaction], object]) -> bool:
        """Start a kept, unsynced write that nobody need wait for. False if that would gain nothing now.

        To save a round trip to a server, the writer thread gives the next write a millisecond to join it.
        It then goes whatever the event loop is doing.
        """
        loop = self._loop
        if self.shared is None or loop is None or self._flushing or self._waiting or self._committer.in_doubt:
            return False
        batch = self._boarding = [Write(function, loop.create_future(), False, True, 0.0, None, acting_for.get())]

        def commit() -> Transaction | Exception:
            with self._boarded:
                self._boarded.wait_for(lambda: self._boarding is None, _COMPANY_WAIT_SECONDS)
                self._boarding = None
            return self._committer.attempt(batch, batch[-1].sync, _LOCK_WAIT_SECONDS)

        self._flushing = True
        self._off_loop(loop, batch, commit, partial(self._finish, batch))
        return True

    def _board(self, write: Write) -> bool:
        with self._boarded:
            batch, self._boarding = self._boarding, None
            if batch is not None:
                batch.append(write)
                self._boarded.notify()
        return batch is not None

    def _flush(self) -> None:
        loop = self._loop
        if loop is None or self._in_thread is not None:
            return
        if self._committer.in_doubt is not None:
            return self._look_up(loop, *self._committer.in_doubt)
        if not self._waiting:
            return
        batch, self._waiting = self._waiting, []
        sync, committer = any(map(_wants_sync, batch)), self._committer
        staged = None if self.shared is not None else committer.stage(batch, sync, 0.0)
        if staged is None or (isinstance(staged, Busy) and self._thread is not None):
            job = partial(committer.attempt, batch, sync, _LOCK_WAIT_SECONDS)
        elif isinstance(staged, Exception):
            return self._finish(batch, staged)
        elif self._thread is None or not (sync and staged.writes) or committer.syncs_are_quick:
            return self._finish(batch, committer.commit(batch, sync, staged))
        else:  # only the wait for the disk goes: on a thread, each statement would have to win the GIL back
            job = partial(committer.commit, batch, sync, staged)
        self._off_loop(loop, batch, job, partial(self._finish, batch))

    def _off_loop[T](
        self, loop: asyncio.AbstractEventLoop, batch: list[Write], job: Callable[[], T], then: Callable[[T], None]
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
        silence = f"the journal at {self.driver.place} gave no answer for {self._wait:g} s"
        for write in self._with_thread:
            # Only one that has run for the last time: its caller then knows what to take back if it lands.
            if write.is_given_up(loop.time()) and self._committer.is_with_disk:
                write.fail(JournalError(f"{silence}, in the middle of a commit that may yet land."))
        waiting, self._waiting = self._waiting, []
        for write in waiting:
            if write.is_given_up(loop.time()):
                write.fail(JournalError(f"{silence}."))
            else:
                self._waiting.append(write)

    def _finish(self, batch: list[Write], outcome: Transaction | Exception) -> None:
        if self._committer.in_doubt is not None:
            return self._flush()
        self._flushing = False
        if isinstance(outcome, Exception):
            return self._put_back(batch, outcome)
        if outcome.moved:
            self.on_moved(outcome.moved)
        for write in batch:
            write.answer()
        batch.clear()  # the writer thread may keep its last batch, and with it whatever those transactions saw
        if self._waiting and self._loop is not None:
            self._flushing = True
            self._loop.call_soon(self._flush_in_turn)

    def _look_up(self, loop: asyncio.AbstractEventLoop, batch: list[Write], tx: Transaction) -> None:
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
            self._committer.in_doubt = None
            if answer:
                self._committer.commits += 1
                return self._finish(batch, tx)
            self._finish(batch, Busy())

        self._off_loop(loop, batch, ask, answered)

    def _put_back(self, batch: list[Write], error: Exception) -> None:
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
