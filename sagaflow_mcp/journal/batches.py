"""One try at committing a batch of writes. It blocks, and runs on the event loop or on the writer thread."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sagaflow_mcp.journal.driver import AnswerLost, AnyDriver, Busy, Misjudged, SharedDriver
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
    result: Any = None
    error: Exception | None = None

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)
            self.future.exception()  # nobody may be waiting, and that is not worth a warning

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
        driver, shared, tx = self._driver, self._shared, None
        try:
            spoilt: list[Write] = []
            while (tx := self._run(batch, spoilt, self._begin(sync, wait, careful))) is None:
                driver.rollback()
                if shared is not None and not careful:
                    raise Misjudged
            started, self.is_with_disk = time.perf_counter(), shared is None
            driver.commit()
        except Exception as error:
            driver.rollback()
            if tx is not None:  # never used again, so that no later row can be taken for one of these
                self._position = tx.position
            if isinstance(error, Misjudged) and not careful:
                return self.attempt(batch, sync, wait, careful=True)
            if isinstance(error, AnswerLost) and tx is not None:
                self.in_doubt = (batch, tx)
            return shared.recover(error) if shared else error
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

    def _begin(self, sync: bool, wait: float, careful: bool) -> Transaction:
        if isinstance(self._driver, SharedDriver):
            return self._driver.transaction(self._now(), self._position, sync=sync, careful=careful)
        return Transaction(self._driver.begin(sync=sync, wait=wait), self._now(), self._position)

    def _run(self, batch: list[Write], spoilt: list[Write], tx: Transaction) -> Transaction | None:
        """None if a transaction failed half way: the others must run again without it."""
        for write in batch:
            if spoilt and write in spoilt:
                continue
            writes, tx.acting_for = tx.writes, write.owner
            try:
                write.result, write.error = write.function(tx), None
            except Exception as error:
                if isinstance(error, Busy | Misjudged) or self._driver.fault(error):
                    self._position = tx.position  # as after a commit that fails
                    raise
                write.error = error
                if tx.writes != writes:
                    spoilt.append(write)
                    return None
        return tx
