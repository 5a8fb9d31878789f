"""Time, as something that a test can replace."""

import asyncio
import time
from collections.abc import Callable


class Clock:
    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        """The pause between two attempts."""
        await asyncio.sleep(seconds)


class ServerClock(Clock):
    """The database server's time, so that replicas agree whatever their own clocks say."""

    def __init__(self, read: Callable[[], float]) -> None:
        self._read, self._latest = read, 0.0

    def now(self) -> float:
        now = self._read()
        self._latest = max(now, self._latest) if self._latest - now < 1 else now  # small corrections never go back
        return self._latest
