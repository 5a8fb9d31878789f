"""A clock that a test moves."""

import asyncio
import time
from datetime import timedelta

from sagaflow_mcp.engine.clock import Clock


class ManualClock(Clock):
    """Stands still until it is advanced. Backoff moves it on instead of waiting."""

    def __init__(self, start: float | None = None) -> None:
        self._now = time.time() if start is None else start
        self.slept: list[float] = []

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float = 0, *, minutes: float = 0, hours: float = 0, days: float = 0) -> None:
        self._now += timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()

    async def sleep(self, seconds: float) -> None:
        self.slept.append(seconds)
        self._now += seconds
        await asyncio.sleep(0)
