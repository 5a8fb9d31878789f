"""A flow and a sink that keep everything in memory."""

import asyncio
from collections.abc import Sequence
from typing import Any

from sagaflow_mcp.model.records import Event
lazy from sagaflow_mcp.flow import SagaFlow  # the MCP SDK is slow to load, and the clock does without it


def memory_flow(name: str = "test", **options: Any) -> SagaFlow:
    """A flow whose journal touches no file. `options` are those of SagaFlow."""
    return SagaFlow(name, **{"journal": ":memory:", **options})


class MemorySink:
    """Keeps the batches that it is sent. While `down` is set it refuses them."""

    def __init__(self) -> None:
        self.batches: list[list[Event]] = []
        self.down = False

    def __call__(self, events: Sequence[Event]) -> None:
        if self.down:
            raise ConnectionError("the sink is down")
        self.batches.append(list(events))

    @property
    def events(self) -> list[Event]:
        """Each event once, as a consumer that drops repeated ids would see them."""
        return list({event.id: event for batch in self.batches for event in batch}.values())

    @property
    def types(self) -> list[str]:
        return [event.type for event in self.events]

    async def wait_for(self, event_type: str, timeout: float = 30.0) -> Event:
        """The first event of a type, once it has been delivered."""
        async with asyncio.timeout(timeout):
            while event_type not in self.types:
                await asyncio.sleep(0.01)
        return next(event for event in self.events if event.type == event_type)
