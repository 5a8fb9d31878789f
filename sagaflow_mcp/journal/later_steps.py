"""Looking past a step, at what was written after it."""

from typing import Any

from sagaflow_mcp.journal.queries import STEP, Query, all_steps, column, value
from sagaflow_mcp.model.records import PENDING, WITHOUT_EFFECT, Step

_CHANGED_NOTHING = ", ".join(f"'{status}'" for status in PENDING + WITHOUT_EFFECT if status != "undone")


def _standing_after(step: Step, select: str, where: str, *params: str | None) -> tuple[str, list[Any]]:
    """The steps with `state` that began after this one and still stand, latest first."""
    sql = f"""{select} WHERE s.state_after IS NOT NULL AND s.server = ? AND s.tenant = ? AND s.position > ?
              AND coalesce(s.began, s.position) > ? AND s.status IN ('completed', 'undo_failed') AND {where}
              ORDER BY s.position DESC"""
    return sql, [step.server, step.tenant, step.position, step.start_order[0], *params]


def _ids_in_its_place(step: Step, where: str, left: str | None, sign: str, value: str | None) -> Query[list[str]]:
    """With no resource, only the tool and one more `sign` show that it is the same place."""
    place, params = "s.resource = ?", [step.resource]
    if step.resource is None:
        place, params = f"s.resource IS NULL AND s.tool = ? AND {sign} = ?", [step.tool, value]
    return Query(*_standing_after(step, "SELECT s.id FROM saga_step s", f"{where} AND {place}", left, *params), column)


def leaving_the_same(step: Step) -> Query[list[str]]:
    return _ids_in_its_place(step, "s.state_after = ?", step.state_after, "s.args", step.args)


def resetting(step: Step) -> Query[list[str]]:
    changed_to = "s.state_before <> s.state_after AND s.state_after = ?"
    return _ids_in_its_place(step, changed_to, step.state_before, "s.state_before", step.state_after)


def with_no_resource(step: Step) -> Query[list[Step]]:
    return Query(*_standing_after(step, STEP, "s.resource IS NULL"), all_steps)


def later_write(step: Step, *, in_flight: bool = False) -> Query[str | None]:
    """A write that began after this step, where it wrote, and that did or may have changed something."""
    status = (
        "s.status <> 'completed' AND s.status = 'started'" if in_flight else f"s.status NOT IN ({_CHANGED_NOTHING})"
    )
    where, place = (" AND s.resource = ?", [step.resource]) if step.resource else ("", [])
    sql = f"""SELECT s.id FROM saga_step s WHERE {status} AND s.position > ? AND s.server = ? AND s.tenant = ?
              AND s.kind IN ('step', 'irreversible'){where} LIMIT 1"""
    return Query(sql, (step.position, step.server, step.tenant, *place), value)
