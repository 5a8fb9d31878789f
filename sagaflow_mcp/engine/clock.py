"""Time, as something that a test can replace."""

import asyncio
import time


class Clock:
    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        """The pause between two attempts."""
        await asyncio.sleep(seconds)
