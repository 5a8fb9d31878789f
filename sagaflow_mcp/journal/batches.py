"""One try at committing a batch of writes. It blocks, and runs on the event loop or on the writer thread."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from sagaflow_mcp.journal.driver import AnswerLost, AnyDriver, Busy, Driver, Misjudged, SharedDriver
from sagaflow_mcp.journal.transaction import Transaction

# Under this, a commit costs less than handing it to a thread would.
QUICK_COMMIT_SECONDS = 0.001


@dataclass(slots=True, eq=False)
class Write:
    function: Callable[[Transaction], Any]
    future: asyncio.Future[Any]
    sync: bool
    keep: bool
    deadline: float
    on_late: Callable[[], None] | None
    owner: str
    then: Callable[[asyncio.Future[Any]], None] | None = None
    result: Any = None
    error: Exception | None = None

    def answer(self) -> None:
        if (future := self.future).done():
            return
        if self.error is None:
            future.set_result(self.result)
        else:
            future.set_exception(self.error)
            future.exception()  # nobody may be waiting, and that is not worth a warning
        if self.then is not None:
            self.then(future)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.answer()

    def is_given_up(self, now: float) -> bool:
        """Past its deadline, a write that is kept says once that it is late, and any other is given up."""
        if now >= self.deadline and (on_late := self.on_late) is not None:
            self.on_late = None
            on_late()
        return now >= self.deadline and not self.keep


class Committer:
    def __init__(self, driver: AnyDriver, now: Callable[[], float]) -> None:
        self._driver, self._now = driver, now
        self._shared = driver if isinstance(driver, SharedDriver) else None
        self._local = cast(Driver, driver)  # what it is if it is not shared
        self._position = 0
        self._sync_seconds = 0.0
        self.commits = 0
        self.synced_commits = 0
        self.in_doubt: tuple[list[Write], Transaction] | None = None  # the answer to its commit was lost
        self.is_with_disk = False  # the batch has run for the last time, and only a local file's commit is left

    @property
    def syncs_are_quick(self) -> bool:
        return self._sync_seconds < QUICK_COMMIT_SECONDS

    def attempt(self, batch: list[Write], sync: bool, wait: float, careful: bool = False) -> Transaction | Exception:
        """The committed transaction, or what stopped it. Each write then holds its own result or error."""
        outcome = self.stage(batch, sync, wait, careful)
        if not isinstance(outcome, Exception):
            outcome = self.commit(batch, sync, outcome)
        if isinstance(outcome, Misjudged) and not careful:
            return self.attempt(batch, sync, wait, careful=True)
        return outcome

    def stage(self, batch: list[Write], sync: bool, wait: float, careful: bool = False) -> Transaction | Exception:
        """Run the writes, and leave their transaction open for `commit`."""
        shared, sound, tx = self._shared, batch, None
        try:
            while True:
                if shared is not None:
                    tx = shared.transaction(self._now(), self._position, sync=sync, careful=careful)
                else:
                    tx = Transaction(self._local.begin(sync=sync, wait=wait), self._now(), self._position)
                if (spoilt := self._run(sound, tx)) is None:
                    return tx
                self._driver.rollback()
                if shared is not None and not careful:
                    raise Misjudged
                sound = [write for write in sound if write is not spoilt]
        except Exception as error:
            return self._abandon(batch, tx, error)

    def commit(self, batch: list[Write], sync: bool, tx: Transaction) -> Transaction | Exception:
        started, self.is_with_disk = time.perf_counter(), self._shared is None
        try:
            self._driver.commit()
        except Exception as error:
            return self._abandon(batch, tx, error)
        finally:
            self.is_with_disk = False
        self._position = tx.position
        if tx.writes:
            self.commits += 1
            if sync:
                self.synced_commits += 1
                # Capped, so that one checkpoint does not make the disk look slow.
                took = min(time.perf_counter() - started, 3 * QUICK_COMMIT_SECONDS)
                self._sync_seconds += (took - self._sync_seconds) / 8
        return tx

    def _abandon(self, batch: list[Write], tx: Transaction | None, error: Exception) -> Exception:
        self._driver.rollback()
        if tx is not None:  # never used again, so that no later row can be taken for one of these
            self._position = tx.position
            if isinstance(error, AnswerLost):
                self.in_doubt = (batch, tx)
        return self._shared.recover(error) if self._shared else error

    def _run(self, batch: list[Write], tx: Transaction) -> Write | None:
        """The write that failed half way, if one did: the others must run again without it."""
        for write in batch:
            writes, tx.acting_for = tx.writes, write.owner
            try:
                write.result, write.error = write.function(tx), None
            except Exception as error:
                if isinstance(error, Busy | Misjudged) or self._driver.fault(error):
                    raise
                write.error = error
                if tx.writes != writes:
                    return write
        return None
