"""A batch of transactions on PostgreSQL, in as few round trips as it can be, and fenced by its lease."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Unpack

import psycopg
from psycopg.pq.abc import PGresult

from sagaflow_mcp.journal.driver import Misjudged
from sagaflow_mcp.journal.postgres.leases import Leases
from sagaflow_mcp.journal.postgres.wire import Wire
from sagaflow_mcp.journal.queries import Rows
from sagaflow_mcp.journal.transaction import RunChanges, StepChanges, Transaction
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Owner, Run, Step, StepStatus, Turn

# What nearly every batch asks for. It goes along with the batch's first read.
_COMMON = """SELECT 'position', '', coalesce(max(position), 0)::text FROM saga_step
             UNION ALL SELECT 'setting', name, value FROM saga_setting
             UNION ALL SELECT 'lease', owner, '' FROM saga_lease"""
_GRANT = """INSERT INTO saga_lease VALUES (?, clock_timestamp(), make_interval(secs => ?)) ON CONFLICT DO NOTHING"""
# SQLSTATE classes that a statement's own text or values bring about, whatever state the server is in.
_OWN_FAULTS = ("21", "22", "23", "25P02", "42", "54", "SF")


def is_own_fault(error: psycopg.Error) -> bool:
    missing = isinstance(error, psycopg.errors.InsufficientPrivilege | psycopg.errors.UndefinedTable)
    return (error.sqlstate or "").startswith(_OWN_FAULTS) and not missing


@lru_cache(maxsize=512)
def _must_match(update: str) -> str:
    return f"WITH changed AS ({update} RETURNING 1) SELECT saga_row_changed() WHERE NOT EXISTS (TABLE changed)"


class _Answer(NamedTuple):
    rowcount: int
    rows: Rows

    def fetchall(self) -> Rows:
        return self.rows


class PostgresTransaction(Transaction):
    """Writes are queued until something is read, on the guess that each one works.

    A wrong guess raises `Misjudged`, and the batch runs again with `careful`, where every statement is awaited.
    """

    def __init__(self, wire: Wire, leases: Leases, now: float, position: int, *, careful: bool) -> None:
        super().__init__(self._ask, now, position)
        self.granted: list[str] = []
        self.wakes_a_run = False
        self._wire, self._leases, self._careful = wire, leases, careful
        self._leased: set[str] | None = None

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
        self._wire.queue(sql, params)
        if self._leased is None:
            self._wire.queue(_COMMON)
            *_, result, common = self.send()
            self._learn(self._wire.rows(common))
        else:
            result = self.send()[-1]
        return _Answer(result.command_tuples or 0, self._wire.rows(result))

    def _learn(self, common: Rows) -> None:
        self._leased, self._position_checked = set(), True
        for kind, name, value in common:
            if kind == "position":
                self.position = max(self.position, int(value), int(self.now * 1e6))
            elif kind == "setting":
                self._settings[name] = value
            else:
                self._leased.add(name)

    def _know_common(self) -> set[str]:
        if self._leased is None:
            self._wire.queue(_COMMON)
            self._learn(self._wire.rows(self.send()[-1]))
        return self._leased or set()

    def put(self, sql: str, params: Sequence[Any] = ()) -> None:
        self.writes += 1
        self._wire.queue(sql, params)
        if self._careful:
            self.send()

    def _update_one(self, sql: str, params: Sequence[Any]) -> bool:
        if self._careful:
            return self.change(sql, params) == 1
        self.put(_must_match(sql), params)
        return True

    def next_position(self) -> int:
        self._know_common()
        return super().next_position()

    def setting(self, name: str) -> str | None:
        self._know_common()
        return self._settings.get(name)

    def put_owner(self, owner: Owner) -> None:
        super().put_owner(owner)
        self.put(_GRANT, (owner.id, self._leases.seconds))
        self._leased = None
        if owner.id in self._leases.ever_held:
            self.granted.append(owner.id)

    def remove_owner(self, owner_id: str) -> bool:
        removed = super().remove_owner(owner_id)
        self._know_common().discard(owner_id)
        return removed

    def _fence(self, owner_id: str | None) -> None:
        """Nothing is taken up under a lease that was lost, nor by work that began under one."""
        if owner_id is None:
            return
        for held in (owner_id, self.acting_for):
            if held in self._leases.ever_held and held not in self._know_common():
                self._leases.end(held)
                raise JournalError("this replica was cut off for longer than its lease. Send the call again.")

    def add_run(self, run: Run) -> None:
        self._fence(run.owner)
        super().add_run(run)

    def update_run(self, run: Run, **changes: Unpack[RunChanges]) -> Run:
        self._fence(changes.get("owner"))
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
