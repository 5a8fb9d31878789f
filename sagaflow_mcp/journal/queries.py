"""Statements that read. Each can run inside a transaction or outside one."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from sagaflow_mcp.model.records import Event, Key, Owner, Run, Step, StepStatus, Target, Turn

Rows = Sequence[Sequence[Any]]

STEP = "SELECT " + ", ".join(f"s.{name}" for name in Step._fields) + " FROM saga_step s"
RUN = f"SELECT {', '.join(Run._fields)} FROM saga_run"
# A step's id starts with its run's, so the run's steps are one range of the id index.
OF_RUN = "s.id > ? || '-' AND s.id < ? || '.'"
# Saying this lets the database use the index that leaves completed steps out.
WITH_STATUS = "s.status <> 'completed' AND s.status = ?"
_IDS_PER_QUERY = 500
_UNSETTLED = "s.status IN ('proposed', 'approved', 'started', 'unknown', 'undoing')"


class Query[T]:
    __slots__ = ("build", "params", "sql")

    def __init__(self, sql: str, params: Sequence[Any], build: Callable[[Rows], T]) -> None:
        self.sql, self.params, self.build = sql, params, build


class Likely(Query[bool]):
    """A condition that nearly always holds, so a driver may go on as if it did, and check before it commits."""

    __slots__ = ()


def one[T](make: Callable[[Sequence[Any]], T]) -> Callable[[Rows], T | None]:
    return lambda rows: make(rows[0]) if rows else None


def many[T](make: Callable[[Sequence[Any]], T]) -> Callable[[Rows], list[T]]:
    return lambda rows: [make(row) for row in rows]


def value(rows: Rows) -> Any:
    return rows[0][0] if rows else None


def column(rows: Rows) -> list[Any]:
    return [row[0] for row in rows]


def in_chunks[T](query: Callable[[Sequence[str]], Query[T]], ids: Sequence[str]) -> Iterator[Query[T]]:
    """A query by ids as several, since a statement takes only so many parameters."""
    return (query(ids[at : at + _IDS_PER_QUERY]) for at in range(0, len(ids), _IDS_PER_QUERY))


a_step, all_steps = one(Step._make), many(Step._make)
a_run, all_runs = one(Run._make), many(Run._make)
_a_key = one(Key._make)


def step(step_id: str) -> Query[Step | None]:
    return Query(f"{STEP} WHERE s.id = ?", (step_id,), a_step)


def run(run_id: str) -> Query[Run | None]:
    return Query(f"{RUN} WHERE id = ?", (run_id,), a_run)


def steps(step_ids: Sequence[str]) -> Query[list[Step]]:
    return Query(f"{STEP} WHERE s.id IN ({', '.join('?' * len(step_ids))})", step_ids, all_steps)


def runs(run_ids: Sequence[str]) -> Query[list[Run]]:
    return Query(f"{RUN} WHERE id IN ({', '.join('?' * len(run_ids))})", run_ids, all_runs)


def steps_of(run_id: str) -> Query[list[Step]]:
    return Query(f"{STEP} WHERE {OF_RUN} ORDER BY s.seq", (run_id, run_id), all_steps)


def unsettled_steps_of(run_id: str) -> Query[list[Step]]:
    return Query(f"{STEP} WHERE {OF_RUN} AND {_UNSETTLED} ORDER BY s.seq", (run_id, run_id), all_steps)


def next_in_line(run_id: str) -> Query[list[Step]]:
    """A run's unknown steps, and of its other unsettled ones the first of each status and kind."""
    firsts = f"""SELECT min(s.run_id) || '-' || min(s.seq) FROM saga_step s WHERE {OF_RUN} AND {_UNSETTLED}
                 GROUP BY s.kind, CASE s.status WHEN 'unknown' THEN s.id ELSE s.status END"""
    return Query(f"{STEP} WHERE s.id IN ({firsts}) ORDER BY s.seq", (run_id, run_id), all_steps)


def held_up_by(run_id: str) -> Query[Step | None]:
    """The undoable step that keeps its place in a saga until a person decides."""
    pending = "s.status <> 'completed' AND s.status IN ('proposed', 'approved')"
    return Query(f"{STEP} WHERE {pending} AND s.run_id = ? AND s.kind = 'step' LIMIT 1", (run_id,), a_step)


def steps_with_status(status: StepStatus, tenant: str | None, limit: int) -> Query[list[Step]]:
    where, params = ("", ()) if tenant is None else (" AND s.tenant = ?", (tenant,))
    sql = f"{STEP} WHERE {WITH_STATUS}{where} ORDER BY s.position DESC LIMIT ?"
    return Query(sql, (status, *params, limit), all_steps)


def proposals_of(tenant: str, actor: str) -> Query[int]:
    sql = f"SELECT count(*) FROM saga_step s WHERE {WITH_STATUS} AND s.tenant = ? AND s.actor = ?"
    return Query(sql, ("proposed", tenant, actor), value)


def steps_owned_by(owner: str) -> Query[list[Step]]:
    in_flight = "s.status <> 'completed' AND s.status IN ('started', 'undoing')"
    return Query(f"{STEP} WHERE {in_flight} AND s.owner = ?", (owner,), all_steps)


def runs_owned_by(owner: Owner) -> Query[list[Run]]:
    return Query(f"{RUN} WHERE ended_at IS NULL AND server = ? AND owner = ?", (owner.server, owner.id), all_runs)


def due_runs(server: str, target: str | None, now: float, limit: int) -> Query[list[Run]]:
    where, params = ("", ()) if target is None else (" AND target = ?", (target,))
    sql = f"{RUN} WHERE ended_at IS NULL AND server = ? AND wake_at <= ? AND owner IS NULL{where}"
    return Query(f"{sql} ORDER BY wake_at LIMIT ?", (server, now, *params, limit), all_runs)


def flagged_runs(tenant: str | None, limit: int) -> Query[list[Run]]:
    where, params = ("", ()) if tenant is None else (" AND tenant = ?", (tenant,))
    return Query(f"{RUN} WHERE flag IS NOT NULL{where} ORDER BY id DESC LIMIT ?", (*params, limit), all_runs)


def children_of(run_id: str) -> Query[list[Run]]:
    return Query(f"{RUN} WHERE parent_id = ? ORDER BY id", (run_id,), all_runs)


def run_ids_starting(prefix: str, tenant: str | None, limit: int) -> Query[list[str]]:
    where, params = ("", ()) if tenant is None else (" AND tenant = ?", (tenant,))
    sql = f"SELECT id FROM saga_run WHERE id >= ? AND id < ? || '~'{where} ORDER BY id LIMIT ?"
    return Query(sql, (prefix, prefix, *params, limit), column)


def key(key_hash: str) -> Query[Key | None]:
    return Query("SELECT hash, step_id, digest, lasting FROM saga_key WHERE hash = ?", (key_hash,), _a_key)


def last_write(step: Step) -> Query[str | None]:
    """The latest step to write where this one did."""
    sql = "SELECT step_id FROM saga_last_write WHERE server = ? AND tenant = ? AND resource = ?"
    return Query(sql, (step.server, step.tenant, step.resource or ""), value)


def spent(budget: str, since: float) -> Query[float]:
    sql = """SELECT coalesce(sum(b.amount), 0) FROM saga_spend b LEFT JOIN saga_step s ON s.id = b.step_id
             WHERE b.budget = ? AND b.at > ? AND coalesce(s.status, '') NOT IN ('failed', 'withdrawn')"""
    return Query(sql, (budget, since), value)


def turn(name: str) -> Query[Turn | None]:
    return Query(f"SELECT {', '.join(Turn._fields)} FROM saga_turn WHERE name = ?", (name,), one(Turn._make))


@cache
def setting(name: str) -> Query[str | None]:
    return Query("SELECT value FROM saga_setting WHERE name = ?", (name,), value)


def blob(blob_hash: str) -> Query[bytes | None]:
    return Query("SELECT body FROM saga_blob WHERE hash = ?", (blob_hash,), value)


def outbox(server: str, limit: int, after: str = "") -> Query[list[Event]]:
    sql = f"SELECT {', '.join(Event._fields)} FROM saga_outbox WHERE server = ? AND id > ? ORDER BY id LIMIT ?"
    return Query(sql, (server, after, limit), many(Event._make))


def owners() -> Query[list[Owner]]:
    return Query(f"SELECT {', '.join(Owner._fields)} FROM saga_owner", (), many(Owner._make))


def targets() -> Query[list[Target]]:
    return Query(f"SELECT {', '.join(Target._fields)} FROM saga_target ORDER BY at DESC", (), many(Target._make))


@cache
def last_position() -> Query[int]:
    return Query("SELECT coalesce(max(position), 0) FROM saga_step", (), value)


def goes_forward(run_id: str, owner: str) -> Query[bool]:
    """Whether a run may take another step, and this owner is still the one to take it."""
    sql = "SELECT status = 'running' AND phase = 'open' AND owner = ? FROM saga_run WHERE id = ?"
    return Likely(sql, (owner, run_id), value)


def proposals_expired_by(now: float, limit: int) -> Query[list[str]]:
    """The ids of pending steps whose time is up."""
    sql = "SELECT s.id, s.detail_json FROM saga_step s WHERE s.status <> 'completed' AND s.status IN (?, ?) LIMIT ?"
    return Query(
        sql,
        ("proposed", "approved", limit),
        lambda rows: [row[0] for row in rows if json.loads(row[1])["proposal"]["expires_at"] <= now],
    )
