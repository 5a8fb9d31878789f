"""Finding the rows that a person names: by the start of an id, or by filters."""

from typing import Any

from sagaflow_mcp.engine import history
from sagaflow_mcp.engine.core import Engine, not_found
from sagaflow_mcp.journal import names, queries
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.records import Run, Step, StepStatus
from sagaflow_mcp.model.search import Search

_PREFIX_CHARACTERS_MIN = 4
_CANDIDATES_SHOWN = 5
_NAMES_SHOWN = 30


async def find(engine: Engine, given: str) -> Step | Run:
    """A run by the start of its id, or a step by that and its number: `r1a2b3c` or `r1a2b3c-2`."""
    prefix, dash, number = given.strip().lower().partition("-")
    if len(prefix) < _PREFIX_CHARACTERS_MIN or not (prefix.isascii() and prefix.isalnum()):
        raise not_found(given)
    run_ids = await engine.journal.read(queries.run_ids_starting(prefix, None, _CANDIDATES_SHOWN + 1))
    if not run_ids:
        raise not_found(given)
    if len(run_ids) > 1:
        more = ", …" * (len(run_ids) > _CANDIDATES_SHOWN)
        raise SagaFlowError(
            "invalid_arguments",
            f"{prefix} is the start of several ids ({', '.join(run_ids[:_CANDIDATES_SHOWN])}{more}). Give more of it.",
        )
    row = await history.find(engine, run_ids[0] + (dash + number if number else ""), None)
    if isinstance(row, Run) and row.kind == "call" and given.strip().lower() != row.id:
        return next(iter(await engine.journal.read(queries.steps_of(row.id))), row)
    return row


async def find_step(engine: Engine, given: str, *statuses: StepStatus) -> Step:
    """A step. A run's id will do if it has one write, or only one with any of these statuses."""
    row = await find(engine, given)
    if isinstance(row, Step):
        return row
    writes = [step for step in await engine.journal.read(queries.steps_of(row.id)) if step.is_write]
    fitting = writes if len(writes) == 1 else [step for step in writes if step.status in statuses]
    if len(fitting) != 1:
        which = f"Name one: {', '.join(step.id for step in fitting)}" if fitting else "Nothing was changed"
        count = f"{len(fitting) or 'no'} steps that are {' or '.join(statuses)}"
        raise SagaFlowError("invalid_arguments", f"run {row.id} has {count}. {which}.")
    return fitting[0]


async def require_known(engine: Engine, kind: names.Filter, given: str | None) -> None:
    """A misspelt filter must not pass for "there is nothing"."""
    only: dict[str, Any] = {kind: given}
    if not given or await engine.journal.search(Search(reads=True, limit=1, **only)):
        return  # listing the names goes through every step
    if given not in (known := await engine.journal.read(names.known(kind))):
        listed = ", ".join(sorted(known, key=lambda name: (given not in name, name))[:_NAMES_SHOWN]) or "none"
        more = ", …" * (len(known) > _NAMES_SHOWN)
        raise SagaFlowError("invalid_arguments", f"this journal has no {kind} {given!r}. It has: {listed}{more}.")
