"""Answering "what did you do?" from rows. Everything here is masked, and needs no key."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sagaflow_mcp.engine import reads, takeover
from sagaflow_mcp.engine.core import Engine, not_found
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.queries import Query
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import views, words
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import STEP_STATUSES, Run, Step
from sagaflow_mcp.model.search import Search, moment
from sagaflow_mcp.model.values import storable
lazy from sagaflow_mcp.engine import decisions, proposals

ROWS_PER_QUERY = 500
_SWEPT_PROPOSALS_MAX = 10_000
_INBOX_MAX = 1000
_TIDYING_SECONDS = 5.0


async def bring_up_to_date(engine: Engine) -> None:
    """So that no dead process's step is shown as running, and no expired proposal as pending."""
    await engine.open()
    with suppress(JournalError, TimeoutError):  # a journal that cannot be written can still be read
        async with asyncio.timeout(_TIDYING_SECONDS):
            await _tidy(engine)


async def _tidy(engine: Engine) -> None:
    await reads.save(engine)
    await takeover.reap(engine)
    now = engine.clock.now()
    overdue = await engine.journal.read(queries.proposals_expired_by(now, _SWEPT_PROPOSALS_MAX))

    def expire(tx: Transaction) -> None:
        for step_id in overdue:
            if proposals.is_overdue(step := tx.step(step_id), tx.now):
                proposals.expire(tx, step)

    if overdue:
        await engine.journal.write(expire)


def search_for(
    engine: Engine,
    query: str | None = None,
    *,
    tool: str | None = None,
    status: str | None = None,
    since: str | None = None,
    until: str | None = None,
    cursor: str | None = None,
    limit: int = 20,
    tenant: str | None = None,
    server: str | None = None,
    actor: str | None = None,
    reads: bool = False,
) -> Search:
    """A search from the words that people and models give."""
    wanted, now = words.query_words((query or "")[:10_000]), engine.clock.now()
    if len(wanted) > words.QUERY_WORDS_MAX:
        raise SagaFlowError("too_large", f"a query may have {words.QUERY_WORDS_MAX} words. Use the telling ones.")
    if status and status not in STEP_STATUSES:
        raise SagaFlowError("invalid_arguments", f"status must be one of: {', '.join(STEP_STATUSES)}.")
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise SagaFlowError("invalid_arguments", "cursor must be the next_cursor of an earlier answer.")
    if limit < 1:
        raise SagaFlowError("invalid_arguments", "limit must be 1 or more.")
    return Search(
        words=tuple(wanted),
        tenant=tenant and storable(tenant),
        server=server and storable(server),
        actor=actor and storable(actor),
        tool=storable(tool) if tool else None,
        status=status or None,
        since=moment(since, now) if since else None,
        until=moment(until, now, end_of_day=True) if until else None,
        below=int(cursor) if cursor else None,
        reads=reads,
        limit=limit,
    )


async def page(engine: Engine, search: Search) -> tuple[list[Step], str | None]:
    """The steps that match, newest first, and the cursor of the next page."""
    await bring_up_to_date(engine)
    steps = await engine.journal.search(replace(search, limit=search.limit + 1))
    more = len(steps) > search.limit
    return steps[: search.limit], str(steps[search.limit - 1].position) if more else None


async def pages(engine: Engine, search: Search) -> AsyncIterator[list[Step]]:
    """All the steps that match, newest first, whatever the search's limit."""
    await bring_up_to_date(engine)
    search = replace(search, limit=ROWS_PER_QUERY)
    while steps := await engine.journal.search(search):
        yield steps
        search = replace(search, below=steps[-1].position)


async def find(engine: Engine, row_id: str, tenant: str | None) -> Step | Run:
    await bring_up_to_date(engine)
    row: Step | Run | None = None
    if row_id.isprintable():
        row = await engine.journal.read(queries.step(row_id)) or await engine.journal.read(queries.run(row_id))
    if row is None or tenant not in (None, row.tenant):
        raise not_found(row_id)
    return row


async def show(engine: Engine, row: Step | Run) -> dict[str, Any]:
    """A run's trail, or everything about a step, with no value cut short."""
    if isinstance(row, Step):
        return await _show_step(engine, row, await engine.journal.read(queries.run(row.run_id)))
    steps = await engine.journal.read(queries.steps_of(row.id))
    steps += (await by_id(engine, queries.steps, row.detail.get("steps", []))).values()
    return views.run_view(row, steps, await engine.journal.read(queries.children_of(row.id)))


async def show_each(engine: Engine, steps: Sequence[Step]) -> AsyncIterator[dict[str, Any]]:
    """As `show`, without a query for each step's run."""
    runs = await by_id(engine, queries.runs, [step.run_id for step in steps])
    for step in steps:
        yield await _show_step(engine, step, runs.get(step.run_id))


async def by_id[Row: (Step, Run)](
    engine: Engine, query: Callable[[Sequence[str]], Query[list[Row]]], ids: Sequence[str]
) -> dict[str, Row]:
    """The rows that exist, in the order given."""
    found = {row.id: row for chunk in queries.in_chunks(query, ids) for row in await engine.journal.read(chunk)}
    return {row_id: found[row_id] for row_id in ids if row_id in found}


async def _show_step(engine: Engine, step: Step, run: Run | None) -> dict[str, Any]:
    view, detail = views.step_view(step, run), step.detail
    texts = {
        "arguments": step.args,
        "result": step.result,
        "before": step.state_before,
        "after": step.state_after,
        "arguments_before_edit": detail.get("edited_from"),
        "found_by_undo": detail.get("undo", {}).get("found"),
    }
    view.update({name: await engine.masked_value(text) for name, text in texts.items() if text is not None})
    if step.status == "proposed":
        view["digest"] = decisions.digest(step)
    return view


async def needing_a_person(engine: Engine, tenant: str | None = None) -> tuple[list[Step], list[Run]]:
    """Proposals, unknown outcomes, conflicts and failed undos; and flagged runs. Newest first."""
    await bring_up_to_date(engine)
    steps: list[Step] = []
    for status in ("proposed", "unknown", "undo_failed"):
        steps += await engine.journal.read(queries.steps_with_status(status, tenant, _INBOX_MAX))
    flagged = await engine.journal.read(queries.flagged_runs(tenant, _INBOX_MAX))
    return [step for step in steps if step.is_write], flagged
