"""Delivering events at least once: a batch leaves the outbox only after the sink has taken it."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.current import as_async
from sagaflow_mcp.engine.observing import logger
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.records import Event

Sink = Callable[[Sequence[Event]], Any]
BATCH_EVENTS = 100


class SinkFailed(Exception):
    """Its text is known to hold no secret, so unlike other errors of a sink it is logged."""


async def deliver(engine: Engine, sink: Sink) -> tuple[int, bool]:
    """Send what is queued, oldest first, one tenant to a batch. Says how many went, and whether all did."""
    sent, after = 0, ""
    failed: set[str] = set()
    send = sink if inspect.iscoroutinefunction(type(sink).__call__) else as_async(sink)
    while events := await engine.journal.read(queries.outbox(engine.server, 10 * BATCH_EVENTS, after)):
        after = events[-1].id
        by_tenant: dict[str, list[Event]] = {}
        for event in events:
            by_tenant.setdefault(event.tenant, []).append(event)
        for tenant, queued in by_tenant.items():
            for start in range(0, len(queued), BATCH_EVENTS):
                if tenant in failed:
                    break
                batch = queued[start : start + BATCH_EVENTS]
                try:
                    await send(batch)
                except Exception as error:
                    why = error if isinstance(error, SinkFailed) else type(error).__name__
                    logger.warning("The event sink failed, so its events stay queued: %s", why)
                    failed.add(tenant)
                else:
                    await engine.journal.write(partial(Transaction.remove_events, events=batch), sync=False)
                    sent += len(batch)
    return sent, not failed
