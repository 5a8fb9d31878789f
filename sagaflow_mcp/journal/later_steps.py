"""Looking past a step, at what was written after it."""

from sagaflow_mcp.journal.queries import Query, value
from sagaflow_mcp.model.records import PENDING, WITHOUT_EFFECT, Step

_CHANGED_NOTHING = ", ".join(f"'{status}'" for status in PENDING + WITHOUT_EFFECT if status != "undone")


def later_step_that_reset(step: Step) -> Query[str | None]:
    """A later step, still standing, that left the same place as it was before this one."""
    where, place = "resource = ?", [step.resource]
    if step.resource is None:  # then only the states show that it is the same place
        where, place = "tool = ? AND state_before = ?", [step.tool, step.state_after]
    sql = f"""SELECT id FROM saga_step WHERE position > ? AND server = ? AND tenant = ? AND state_after = ?
              AND {where} AND status IN ('completed', 'undo_failed') LIMIT 1"""
    return Query(sql, (step.position, step.server, step.tenant, step.state_before, *place), value)


def later_write(step: Step, *, in_flight: bool = False) -> Query[str | None]:
    """A write that began after this step, where it wrote, and that did or may have changed something."""
    status = (
        "s.status <> 'completed' AND s.status = 'started'" if in_flight else f"s.status NOT IN ({_CHANGED_NOTHING})"
    )
    where, place = (" AND s.resource = ?", [step.resource]) if step.resource else ("", [])
    sql = f"""SELECT s.id FROM saga_step s WHERE {status} AND s.position > ? AND s.server = ? AND s.tenant = ?
              AND s.kind IN ('step', 'irreversible'){where} LIMIT 1"""
    return Query(sql, (step.position, step.server, step.tenant, *place), value)
