"""Looking past a step, at what was written after it."""

from sagaflow_mcp.journal.queries import STEP, Query, all_steps, value
from sagaflow_mcp.model.records import PENDING, WITHOUT_EFFECT, Step

_LOOKED_AT_MAX = 1000
_CHANGED_NOTHING = ", ".join(f"'{status}'" for status in PENDING + WITHOUT_EFFECT if status != "undone")


def _standing_after(step: Step, where: str, *params: str | None) -> Query[list[Step]]:
    """The latest steps with `state` that began after this one and still stand."""
    sql = f"""{STEP} WHERE s.state_after IS NOT NULL AND s.server = ? AND s.tenant = ? AND s.position > ?
              AND coalesce(s.began, s.position) > ? AND s.status IN ('completed', 'undo_failed') AND {where}
              ORDER BY s.position DESC LIMIT {_LOOKED_AT_MAX}"""
    return Query(sql, (step.server, step.tenant, step.position, step.start_order[0], *params), all_steps)


def leaving(step: Step, state: str | None) -> Query[list[Step]]:
    """Those on its resource, or like it on none, that left this state."""
    if step.resource is None:
        return _standing_after(step, "s.resource IS NULL AND s.state_after = ?", state)
    return _standing_after(step, "s.resource = ? AND s.state_after = ?", step.resource, state)


def with_no_resource(step: Step) -> Query[list[Step]]:
    return _standing_after(step, "s.resource IS NULL")


def later_write(step: Step, *, in_flight: bool = False) -> Query[str | None]:
    """A write that began after this step, where it wrote, and that did or may have changed something."""
    status = (
        "s.status <> 'completed' AND s.status = 'started'" if in_flight else f"s.status NOT IN ({_CHANGED_NOTHING})"
    )
    where, place = (" AND s.resource = ?", [step.resource]) if step.resource else ("", [])
    sql = f"""SELECT s.id FROM saga_step s WHERE {status} AND s.position > ? AND s.server = ? AND s.tenant = ?
              AND s.kind IN ('step', 'irreversible'){where} LIMIT 1"""
    return Query(sql, (step.position, step.server, step.tenant, *place), value)
