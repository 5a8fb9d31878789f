"""A thread that runs one job at a time for an event loop, at half the cost of an executor's futures."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


class WriterThread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[asyncio.AbstractEventLoop, Callable[[], Any], Callable[[Any], None]] | None]
        self._jobs = SimpleQueue()
        threading.Thread(target=self._work, name="sagaflow-journal", daemon=True).start()

    def start[T](self, loop: asyncio.AbstractEventLoop, job: Callable[[], T], then: Callable[[T], None]) -> None:
        """`job` must not raise. `then` is called on the loop with its result."""
        self._jobs.put((loop, job, then))

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for loop, job, then in iter(self._jobs.get, None):
            result = job()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(then, result)
