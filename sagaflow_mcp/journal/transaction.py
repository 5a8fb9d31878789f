"""Statements that write. A transaction is a plain function of a `Transaction`, for any driver."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, Protocol, TypedDict, Unpack

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.queries import Query
from sagaflow_mcp.model import records
from sagaflow_mcp.model.records import (
    Event,
    Key,
    Owner,
    Phase,
    Run,
    RunStatus,
    Step,
    StepStatus,
    Target,
    Turn,
)
from sagaflow_mcp.model.stored import Large, blob_of


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchall(self) -> Sequence[Sequence[Any]]: ...


Execute = Callable[[str, Sequence[Any]], Cursor]
Statement = tuple[str, Sequence[Any]]


class Stale(Exception):
    """The row changed after it was read."""


class StepChanges(TypedDict, total=False):
    args: str
    undoable: int
    resource: str | None
    owner: str | None
    began: int | None
    ended_at: float | None
    told_at: float | None
    result: str | None
    state_before: str | None
    state_after: str | None
    detail_json: str | None
    target: str


class RunChanges(TypedDict, total=False):
    status: RunStatus
    phase: Phase
    steps: int
    touched_at: float
    owner: str | None
    wake_at: float | None
    ended_at: float | None
    flag: str | None
    detail_json: str | None
    target: str


def insert_into(table: str, columns: Sequence[str], conflict: str = "") -> str:
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))}) {conflict}"


def _replace_into(table: str, columns: Sequence[str], key_columns: int = 1) -> str:
    updates = ", ".join(f"{name} = excluded.{name}" for name in columns[key_columns:])
    return insert_into(table, columns, f"ON CONFLICT ({', '.join(columns[:key_columns])}) DO UPDATE SET {updates}")


_GUARDED_UPDATE = {
    Step: "UPDATE saga_step SET {} WHERE position = ? AND status = ? AND coalesce(owner, '') = ?",
    Run: "UPDATE saga_run SET {} WHERE id = ? AND status = ? AND phase = ?",
}


@cache
def _update(kind: type[Step | Run], *columns: str) -> tuple[str, Callable[[tuple[Any, ...]], tuple[Any, ...]]]:
    """The statement, and what picks the updated row out of the old row followed by the new values."""
    places = {name: at for at, name in enumerate(kind._fields + columns)}
    return _GUARDED_UPDATE[kind].format(", ".join(f"{name} = ?" for name in columns)), itemgetter(*places.values())


def _inserter(table: str, columns: Sequence[str], first_unset: str) -> Callable[[tuple[Any, ...]], Statement]:
    """A new row is mostly null from `first_unset` on, and sqlite3 is slower to bind a null than any value."""
    cut = columns.index(first_unset)
    whole, leading, nulls = insert_into(table, columns), insert_into(table, columns[:cut]), (None,) * len(columns[cut:])
    return lambda row: (leading, row[:cut]) if row[cut:] == nulls else (whole, row)


_add_step = _inserter("saga_step", Step._fields, "began")
_add_run = _inserter("saga_run", Run._fields, "wake_at")
_ADD_EVENT = insert_into("saga_outbox", Event._fields, "ON CONFLICT DO NOTHING")
_TAKE_TURN = insert_into("saga_turn", Turn._fields, "ON CONFLICT DO NOTHING")
_PUT_KEY = _replace_into("saga_key", Key._fields)
_PUT_LAST_WRITE = _replace_into("saga_last_write", ("server", "tenant", "resource", "step_id"), 3)


class Transaction:
    """Never call user code or await while holding one. It may be rolled back and run again."""

    acting_for = ""  # on a shared journal, the owner under which the writing task began

    def __init__(self, execute: Execute, now: float, position: int) -> None:
        self._execute = execute
        self.now = now
        self.position = position
        self.writes = 0
        self.moved: list[Step | Run] = []  # every row whose status changed, for observers
        self._position_checked = False
        self._latest_write: tuple[str, ...] = ()
        self._settings: dict[str, str | None] = {}

    def read[T](self, query: Query[T]) -> T:
        return query.build(self._execute(query.sql, query.params).fetchall())

    def change(self, sql: str, params: Sequence[Any] = ()) -> int:
        """Write, and say how many rows that touched."""
        self.writes += 1
        return self._execute(sql, params).rowcount

    def put(self, sql: str, params: Sequence[Any] = ()) -> None:
        """Write with no need of an answer, which saves a round trip to a server."""
        self.writes += 1
        self._execute(sql, params)

    def _update_one(self, sql: str, params: Sequence[Any]) -> bool:
        self.writes += 1
        return self._execute(sql, params).rowcount == 1

    def step(self, step_id: str) -> Step:
        step = self.read(queries.step(step_id))
        if step is None:
            raise Stale(step_id)
        return step

    def run(self, run_id: str) -> Run:
        run = self.read(queries.run(run_id))
        if run is None:
            raise Stale(run_id)
        return run

    def whole_text(self, text: str) -> str:
        """A column's text, with a reference to a blob replaced by what the blob holds."""
        blob_hash = blob_of(text)
        body = self.read(queries.blob(blob_hash)) if blob_hash else None
        return text if body is None else bytes(body).decode()

    def next_position(self) -> int:
        if not self._position_checked:
            self._position_checked = True
            self.position = max(self.position, self._last_position(), int(self.now * 1e6))
        self.position += 1
        return self.position

    def _last_position(self) -> int:
        return self.read(queries.last_position())

    def add_run(self, run: Run) -> None:
        self.put(*_add_run(run))
        self.moved.append(run)

    def update_run(self, run: Run, **changes: Unpack[RunChanges]) -> Run:
        sql, pick = _update(Run, *changes)
        params = (*changes.values(), run.id, run.status, run.phase)
        if not self._update_one(sql, params):
            raise Stale(run.id)
        updated = Run._make(pick(run + params))
        if "status" in changes or "phase" in changes:
            self.moved.append(updated)
        return updated

    def delete_run(self, run_id: str) -> None:
        self.put("DELETE FROM saga_run WHERE id = ?", (run_id,))

    def add_step(self, step: Step) -> Step:
        """Append a step. Its position is 0, or one that this transaction has just given out."""
        if not step.position:
            step = Step._make((self.next_position(), *step[1:]))
        self.put(*_add_step(step))
        self.keep_blobs(step.id, step.args, step.state_before)
        self.moved.append(step)
        return step

    def move_step(self, step: Step, status: StepStatus, **changes: Unpack[StepChanges]) -> Step:
        """Change a step that is still as it was read. Its status may stay, or go where `NEXT` allows."""
        # A saga's own call only mirrors its steps, so it may go anywhere.
        if status != step.status and status not in records.NEXT[step.status] and step.kind != "saga":
            raise ValueError(f"step {step.id} cannot go from {step.status} to {status}")
        sql, pick = _update(Step, "status", *changes)
        params = (status, *changes.values(), step.position, step.status, step.owner or "")
        if not self._update_one(sql, params):
            raise Stale(step.id)
        if Large in map(type, params):
            self.keep_blobs(step.id, *params)
        moved = Step._make(pick(step + params))
        if status != step.status:
            self.moved.append(moved)
        return moved

    def keep_blobs(self, user_id: str, *texts: object) -> None:
        for text in texts:
            if type(text) is Large:
                self.add_blob(text.hash, text.body, user_id)

    def add_blob(self, blob_hash: str, body: bytes, user_id: str) -> None:
        self.put("INSERT INTO saga_blob VALUES (?, ?) ON CONFLICT DO NOTHING", (blob_hash, body))
        self.use_blob(blob_hash, user_id)

    def use_blob(self, blob_hash: str, user_id: str) -> None:
        self.put("INSERT INTO saga_blob_use VALUES (?, ?) ON CONFLICT DO NOTHING", (blob_hash, user_id))

    def drop_blob(self, blob_hash: str, user_id: str) -> None:
        self.put("DELETE FROM saga_blob_use WHERE hash = ? AND user_id = ?", (blob_hash, user_id))
        unused = "NOT EXISTS (SELECT 1 FROM saga_blob_use WHERE hash = ?)"
        self.put(f"DELETE FROM saga_blob WHERE hash = ? AND {unused}", (blob_hash, blob_hash))

    def put_key(self, key: Key) -> None:
        self.put(_PUT_KEY, key)

    def note_write(self, step: Step, *, by_id: bool = True) -> None:
        """Without `by_id`, no step counts as the latest to have written. The row then seldom has to change."""
        writer = step.id if by_id else ""
        latest = (step.server, step.tenant, "", writer)
        if latest != self._latest_write:
            self._latest_write = latest
            self.put(_PUT_LAST_WRITE, latest)
        if step.resource:
            self.put(_PUT_LAST_WRITE, (step.server, step.tenant, step.resource, writer))

    def spend(self, budget: str, since: float, step_id: str, amount: float) -> None:
        self.put("DELETE FROM saga_spend WHERE budget = ? AND at <= ?", (budget, since))
        self.put("INSERT INTO saga_spend VALUES (?, ?, ?, ?)", (budget, self.now, step_id, amount))

    def take_turn(self, turn: Turn) -> Turn | None:
        """Take the turn, or say who has it."""
        return None if self.change(_TAKE_TURN, turn) else self.read(queries.turn(turn.name))

    def end_turn(self, turn: Turn) -> None:
        self.put("DELETE FROM saga_turn WHERE name = ? AND ticket = ?", (turn.name, turn.ticket))

    def add_event(self, event: Event) -> None:
        self.put(_ADD_EVENT, event)

    def remove_events(self, events: Sequence[Event]) -> None:
        for event in events:
            self.put("DELETE FROM saga_outbox WHERE server = ? AND id = ?", (event.server, event.id))

    def add_signal(self, run_id: str, name: str, payload: str) -> None:
        sql = "SELECT coalesce(max(position), 0) + 1 FROM saga_signal WHERE run_id = ? AND name = ?"
        position = self.read(Query(sql, (run_id, name), queries.value))
        self.put("INSERT INTO saga_signal VALUES (?, ?, ?, ?, ?)", (run_id, name, position, self.now, payload))
        self.keep_blobs(run_id, payload)

    def take_signal(self, run_id: str, name: str, until: float | None) -> str | None:
        """Remove and return the oldest payload sent under a name, if it came by `until`."""
        where = "run_id = ? AND name = ?"
        sql = f"SELECT position, at, payload FROM saga_signal WHERE {where} ORDER BY position LIMIT 1"
        for position, at, payload in self._execute(sql, (run_id, name)).fetchall():
            if until is None or at <= until:
                self.put(f"DELETE FROM saga_signal WHERE {where} AND position = ?", (run_id, name, position))
                return str(payload)
        return None

    def setting(self, name: str) -> str | None:
        if name not in self._settings:
            self._settings[name] = self.read(queries.setting(name))
        return self._settings[name]

    def put_setting(self, name: str, value: str | None) -> None:
        self._settings[name] = value
        if value is None:
            self.put("DELETE FROM saga_setting WHERE name = ?", (name,))
        else:
            self.put(_replace_into("saga_setting", ("name", "value")), (name, value))

    def put_owner(self, owner: Owner) -> None:
        self.put(_replace_into("saga_owner", Owner._fields), owner)

    def remove_owner(self, owner_id: str) -> bool:
        self.put("DELETE FROM saga_turn WHERE owner = ?", (owner_id,))
        return self.change("DELETE FROM saga_owner WHERE id = ?", (owner_id,)) == 1

    def put_target(self, target: Target) -> None:
        """A process that does not know how it was launched keeps what an earlier one knew."""
        sql = _replace_into("saga_target", Target._fields)
        self.put(sql.replace("excluded.launch", "coalesce(excluded.launch, saga_target.launch)"), target)
