"""What a database must provide to hold the journal."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from sagaflow_mcp.journal.queries import Query, Rows
from sagaflow_mcp.journal.transaction import Execute, Transaction
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Owner, Step
from sagaflow_mcp.model.search import Search


class Busy(Exception):
    """Someone else is writing. Nothing was changed, and trying again may work."""


class Misjudged(Exception):
    """A write whose answer was not awaited did not work. The batch must run again, carefully."""


class AnswerLost(Exception):
    """The connection broke during a commit, which may or may not have happened."""


class Owners(Protocol):
    """Tells, without blocking, which processes are gone: dead, or on a shared journal past their lease."""

    def hold(self, owner: Owner) -> None: ...
    def is_gone(self, owner: Owner) -> bool: ...
    def release(self, owner: Owner) -> None: ...


class SearchIndex(Protocol):
    def is_behind(self) -> Query[bool]: ...
    def catch_up(self, tx: Transaction) -> bool:
        """Index one batch of steps, and say whether there are more."""

    def forget(self, tx: Transaction, position: int) -> None: ...
    def find(self, search: Search) -> Query[list[Step]]: ...


class Driver(Protocol):
    """`open`, `begin`, `commit` and `rollback` block, and are called by one thread at a time."""

    @property
    def place(self) -> str:
        """Where the journal is, fit to be shown."""

    @property
    def key_path(self) -> Path | None:
        """Where its key is kept; None if it is to live in memory."""

    @property
    def needs_thread(self) -> bool:
        """Whether its calls may ever block for long."""

    @property
    def owners(self) -> Owners: ...
    @property
    def index(self) -> SearchIndex: ...

    def open(self, wait: float) -> None: ...
    async def close(self) -> None: ...
    def begin(self, *, sync: bool, wait: float) -> Execute: ...
    def commit(self) -> None: ...
    def rollback(self) -> None: ...
    async def fetch(self, sql: str, params: Sequence[Any]) -> Rows: ...

    def fault(self, error: Exception) -> JournalError | None:
        """The storage fault behind an error, or None if only the transaction that raised it is at fault."""


class SharedDriver(ABC):
    """A database server that many machines share. Any call may wait on the network, so none runs on the loop."""

    url: str  # with its password, so never shown
    place: str
    key_path: Path
    owners: Owners
    index: SearchIndex
    needs_thread = True

    @abstractmethod
    def open(self, wait: float) -> None: ...
    @abstractmethod
    async def close(self) -> None: ...
    @abstractmethod
    def transaction(self, now: float, position: int, *, sync: bool, careful: bool) -> Transaction: ...
    @abstractmethod
    def commit(self) -> None: ...
    @abstractmethod
    def rollback(self) -> None: ...
    @abstractmethod
    async def fetch(self, sql: str, params: Sequence[Any]) -> Rows: ...
    @abstractmethod
    def fault(self, error: Exception) -> JournalError | None: ...

    @abstractmethod
    def was_committed(self) -> bool:
        """Look up the commit that raised `AnswerLost`."""

    @abstractmethod
    def recover(self, error: Exception) -> Exception:
        """After a rollback: `Busy` if trying again at once may work, else the error."""

    @abstractmethod
    def now(self) -> float:
        """The server's time. Does not block."""

    @abstractmethod
    def listen(self, on_due: Callable[[], None]) -> None:
        """Call `on_due`, from any thread, when another process makes a run due."""


AnyDriver = Driver | SharedDriver
