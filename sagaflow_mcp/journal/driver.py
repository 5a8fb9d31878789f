"""What a database must provide to hold the journal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from sagaflow_mcp.journal.queries import Query, Rows
from sagaflow_mcp.journal.transaction import Execute, Transaction
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Owner, Step
from sagaflow_mcp.model.search import Search


class Busy(Exception):
    """Someone else is writing. Nothing was changed, and trying again may work."""


class Owners(Protocol):
    """Tells which processes are alive. Slow, stopped or asleep is alive."""

    def hold(self, owner: Owner) -> None: ...
    def is_gone(self, owner: Owner) -> bool: ...
    def release(self, owner: Owner) -> None: ...


class SearchIndex(Protocol):
    def is_behind(self) -> Query[bool]: ...
    def catch_up(self, tx: Transaction) -> bool:
        """Index one batch of steps, and say whether there are more."""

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
