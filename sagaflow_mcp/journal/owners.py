"""Knowing whether the process that holds some work is really gone."""

from contextlib import suppress
from pathlib import Path

lazy import psutil
lazy from filelock import BaseFileLock, FileLock  # slow to import, and commands that only read never need it

from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Owner


class InProcessOwners:
    def __init__(self) -> None:
        self._alive: set[str] = set()

    def hold(self, owner: Owner) -> None:
        self._alive.add(owner.id)

    def is_gone(self, owner: Owner) -> bool:
        return owner.id not in self._alive

    def release(self, owner: Owner) -> None:
        self._alive.discard(owner.id)


class FileLockOwners:
    """Each process locks a file for life. The system lets go when it dies, and at no other time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, BaseFileLock] = {}

    def _lock(self, owner: Owner) -> BaseFileLock:
        return FileLock(self._folder / owner.id, mode=0o600, thread_local=False, blocking=False)

    def hold(self, owner: Owner) -> None:
        lock = self._lock(owner)
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            lock.acquire()
        except OSError as error:
            raise JournalError(f"no lock can be taken in {self._folder}: {error}.") from error
        self._held[owner.id] = lock

    def is_gone(self, owner: Owner) -> bool:
        if owner.id in self._held:
            return False
        if not (self._folder / owner.id).exists():
            return not _may_be_running(owner)
        try:
            with self._lock(owner):
                return True
        except OSError:
            return False

    def release(self, owner: Owner) -> None:
        if lock := self._held.pop(owner.id, None):
            lock.release()
        with suppress(OSError):
            (self._folder / owner.id).unlink()


def _may_be_running(owner: Owner) -> bool:
    """For a lock file that was cleaned away, or left behind when the journal was copied."""
    try:
        process = psutil.Process(owner.pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= owner.at + 2
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return True
