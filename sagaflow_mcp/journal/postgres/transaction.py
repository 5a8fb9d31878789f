"""A batch of transactions on PostgreSQL, in as few round trips as it can be, and fenced by its lease."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Unpack, cast

import psycopg
from psycopg.pq.abc import PGresult

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.driver import Misjudged
from sagaflow_mcp.journal.postgres.leases import Leases
from sagaflow_mcp.journal.postgres.wire import Wire
from sagaflow_mcp.journal.queries import Likely, Query, Rows
from sagaflow_mcp.journal.transaction import RunChanges, StepChanges, Transaction
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Owner, Run, Step, StepStatus, Turn

_CROWDED_SECONDS = 30.0
_NONE_LATER = "SELECT NOT EXISTS (SELECT FROM saga_step WHERE position > ?)"
_UNSET = "SELECT NOT EXISTS (SELECT FROM saga_setting WHERE name = ?)"
_LEASED = "SELECT true FROM saga_lease WHERE owner = ?"
_GRANT = """INSERT INTO saga_lease VALUES (?, clock_timestamp(), make_interval(secs => ?)) ON CONFLICT DO NOTHING"""
# SQLSTATE classes that a statement's own text or values bring about, whatever state the server is in.
_OWN_FAULTS = ("21", "22", "23", "25P02", "42", "54", "SF")


def is_own_fault(error: psycopg.Error) -> bool:
    missing = isinstance(error, psycopg.errors.InsufficientPrivilege | psycopg.errors.UndefinedTable)
    return (error.sqlstate or "").startswith(_OWN_FAULTS) and not missing


@lru_cache(maxsize=512)
def _must_match(update: str) -> str:
    return f"WITH changed AS ({update} RETURNING 1) SELECT saga_row_changed() WHERE NOT EXISTS (TABLE changed)"


@lru_cache(maxsize=512)
def _must_hold(*conditions: str) -> str:
    return f"SELECT saga_row_changed() WHERE ({' AND '.join(f'({each})' for each in conditions)}) IS NOT TRUE"


class _Answer(NamedTuple):
    rowcount: int
    rows: Rows

    def fetchall(self) -> Rows:
        return self.rows


@dataclass
class Hunches:
    """What earlier batches found, and the next will most likely find too."""

    unset: set[str] = field(default_factory=set)  # settings
    crowded_until: float = 0.0  # until then, other replicas are likely to have taken the next position


class PostgresTransaction(Transaction):
    """Statements are queued until an answer is needed. Answers that are nearly certain are guessed.

    The server checks each guess, under the lock and in its place among the statements. A wrong one raises
    `Misjudged`, and the batch runs again with `careful`, where nothing is guessed.
    """

    def __init__(
        self, wire: Wire, leases: Leases, hunches: Hunches, now: float, position: int, *, careful: bool
    ) -> None:
        super().__init__(self._ask, now, position)
        self.granted: list[str] = []
        self.wakes_a_run = False
        self._wire, self._leases, self._hunches, self._careful = wire, leases, hunches, careful
        self._leased: set[str] = set()
        self._guesses: list[str] = []
        self._guess_params: list[Any] = []

    def queue(self, sql: str, params: Sequence[Any] = ()) -> None:
        if self._guesses:
            self._wire.queue(_must_hold(*self._guesses), self._guess_params)
            self._guesses, self._guess_params = [], []
        self._wire.queue(sql, params)

    def send(self) -> list[PGresult]:
        try:
            return self._wire.send()
        except psycopg.Error as error:
            if is_own_fault(error):
                if not self._careful:
                    raise Misjudged from error
                self.writes += 1  # even a failed read ends a PostgreSQL transaction
            raise

    def _ask(self, sql: str, params: Sequence[Any]) -> _Answer:
        self.queue(sql, params)
        result = self.send()[-1]
        return _Answer(result.command_tuples or 0, self._wire.rows(result))

    def read[T](self, query: Query[T]) -> T:
        if self._careful or not isinstance(query, Likely):
            return super().read(query)
        self._guesses.append(query.sql)
        self._guess_params += query.params
        return cast(T, True)

    def put(self, sql: str, params: Sequence[Any] = ()) -> None:
        self.writes += 1
        self.queue(sql, params)
        if self._careful:
            self.send()

    def _update_one(self, sql: str, params: Sequence[Any]) -> bool:
        if self._careful:
            return self.change(sql, params) == 1
        self.put(_must_match(sql), params)
        return True

    def _last_position(self) -> int:
        guess = max(self.position, int(self.now * 1e6))
        if self._hunches.crowded_until <= self.now and self.read(Likely(_NONE_LATER, (guess,), queries.value)):
            return guess
        last = super()._last_position()
        if last > guess:
            self._hunches.crowded_until = self.now + _CROWDED_SECONDS
        return last

    def setting(self, name: str) -> str | None:
        unset = self._hunches.unset
        if name in unset and name not in self._settings and self.read(Likely(_UNSET, (name,), queries.value)):
            self._settings[name] = None
        value = super().setting(name)
        (unset.add if value is None else unset.discard)(name)
        return value

    def put_setting(self, name: str, value: str | None) -> None:
        self._hunches.unset.discard(name)
        super().put_setting(name, value)

    def put_owner(self, owner: Owner) -> None:
        super().put_owner(owner)
        self.put(_GRANT, (owner.id, self._leases.seconds))
        if owner.id in self._leases.ever_held:
            self.granted.append(owner.id)

    def remove_owner(self, owner_id: str) -> bool:
        self._leased.discard(owner_id)
        return super().remove_owner(owner_id)

    def _fence(self, owner_id: str | None) -> None:
        """Nothing is taken up under a lease that was lost, nor by work that began under one."""
        if owner_id is None:
            return
        for held in (owner_id, self.acting_for):
            if held not in self._leased and held in self._leases.ever_held:
                if not self.read(Likely(_LEASED, (held,), queries.value)):
                    self._leases.end(held)
                    raise JournalError("this replica lost its lease, so its work has been handed on.")
                self._leased.add(held)

    def add_run(self, run: Run) -> None:
        self._fence(run.owner)
        super().add_run(run)

    def update_run(self, run: Run, **changes: Unpack[RunChanges]) -> Run:
        self._fence(changes.get("owner"))
        # A server's crash ends the lease, and may have lost the outcomes that this success rests on.
        succeeds = changes.get("status") == "completed" or changes.get("phase") == "committed"
        if succeeds and run.kind in ("inline", "durable"):
            self._fence(run.owner)
        updated = super().update_run(run, **changes)
        if updated.owner is None and (wake_at := changes.get("wake_at")) is not None and wake_at <= self.now:
            self.wakes_a_run = True
        return updated

    def add_step(self, step: Step) -> Step:
        self._fence(step.owner)
        return super().add_step(step)

    def move_step(self, step: Step, status: StepStatus, **changes: Unpack[StepChanges]) -> Step:
        self._fence(changes.get("owner"))
        return super().move_step(step, status, **changes)

    def take_turn(self, turn: Turn) -> Turn | None:
        self._fence(turn.owner)
        return super().take_turn(turn)
