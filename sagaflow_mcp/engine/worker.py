"""Background work: due runs, dead owners, the outbox and the search index."""

import asyncio
import contextvars
import gc
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache

from sagaflow_mcp.engine import current, outbox, reads, runs, takeover, temporal, undo_requests
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.observing import logger
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import Run

TICK_SECONDS = 0.2
_REAP_SECONDS = 1.0
_INDEX_SECONDS = 1.0
_SINK_PAUSE_SECONDS_MAX = 60.0
_DUE_RUNS_MAX = 1000
# A busy process leaves indexing for a quiet moment, but never lets a query inherit more than this.
_UNINDEXED_COMMITS_MAX = 50_000


@cache
def _stop_scanning_what_is_loaded() -> None:
    """Once for each process. Under load, the collector otherwise spends a third of the time on the SDK's classes."""
    gc.freeze()


class Worker:
    def __init__(self, engine: Engine, sink: outbox.Sink | None = None) -> None:
        self.engine, self.sink = engine, sink
        self._tasks: list[asyncio.Task[None]] = []
        self._not_mine: set[str] = set()
        self._commits_seen = self._commits_indexed = 0
        self._sink_pause = TICK_SECONDS
        engine.actions[undo_requests.UNDO_TOOL] = undo_requests.undo_action(engine)
        self._temporal = temporal.if_configured(engine)
        self._due = asyncio.Event()
        engine.wake, engine.on_ready, engine.on_closing = self._wake, self.start, self._leave

    async def _wake(self, run: Run) -> None:
        if self._temporal is not None and run.kind == "durable":
            self._temporal.wake(run)
        else:
            runs.drive(self.engine, run.id)

    async def begin(self) -> None:
        """Start, having first taken up whatever dead processes left. A journal that is away is not fatal."""
        self.start()
        with suppress(JournalError):
            await self.engine.ready()
            await takeover.reap(self.engine)
            await self._take_up_work()

    def start(self) -> None:
        if self._tasks and not self._tasks[0].done():
            return
        _stop_scanning_what_is_loaded()
        # Background work belongs to no caller: it keeps the scope's bindings, not its tenant or actor.
        context = contextvars.copy_context()
        context.run(current.frame.set, None)
        context.run(current.scope.set, current.Scope(bindings=current.scope.get().bindings))
        chores = [self._take_up_work, self._index, *([self._deliver] if self.sink else [])]
        chores += [self._temporal.serve] if self._temporal else []
        self._due = asyncio.Event()
        self.engine.journal.on_due = self._due.set
        loop = asyncio.get_running_loop()
        self._tasks = [loop.create_task(self._repeat(chore), context=context.copy()) for chore in chores]
        self._tasks.append(loop.create_task(self._repeat(self._reap), context=context))

    async def stop(self) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        await self.stop()
        engine = self.engine
        with suppress(SagaFlowError, TimeoutError):
            await asyncio.wait_for(reads.save(engine), 0.5)
            if self.sink is not None and engine.owner.id:
                await asyncio.wait_for(outbox.deliver(engine, self.sink), 0.5)
        await engine.close()

    async def _leave(self) -> None:
        await self.stop()
        await reads.save(self.engine)
        # A thread that is still running a tool keeps its claim until the process ends.
        if self.engine.owner.id and not self.engine.threads:
            try:
                await takeover.release(self.engine, self.engine.owner)
            finally:
                self.engine.journal.driver.owners.release(self.engine.owner)

    async def _repeat(self, chore: Callable[[], Awaitable[float]]) -> None:
        last_fault = ""
        while True:
            try:
                await self.engine.ready()
                pause, last_fault = await chore(), ""
            except JournalError as error:
                if error.message != last_fault and chore == self._take_up_work:
                    logger.warning("Background work is waiting: %s", error.message)
                pause, last_fault = _REAP_SECONDS, error.message
            except Exception:
                logger.exception("Background work failed")
                pause = _REAP_SECONDS
            await (self._until_due(pause) if chore == self._take_up_work else asyncio.sleep(pause))

    async def _until_due(self, seconds: float) -> None:
        """Another replica's notification cuts the pause short."""
        timer = asyncio.get_running_loop().call_later(seconds, self._due.set)
        try:
            await self._due.wait()
        finally:
            timer.cancel()
            self._due.clear()

    async def _take_up_work(self) -> float:
        engine = self.engine
        target = engine.target if engine.config.match_target else None
        limit = _DUE_RUNS_MAX + len(self._not_mine)
        due = await engine.journal.read(queries.due_runs(engine.server, target, engine.clock.now(), limit))
        self._not_mine = {run.id for run in due if not runs.can_drive(engine, run)}
        room = max(0, 2 * _DUE_RUNS_MAX - len(engine.driving))
        for run in [run for run in due if run.id not in self._not_mine][:room]:
            await engine.wake(run)
        await reads.save(engine)
        return 0.01 if len(due) == limit and self._temporal is None else TICK_SECONDS

    async def _reap(self) -> float:
        if await takeover.reap(self.engine):
            await self._take_up_work()
        return _REAP_SECONDS

    async def _index(self) -> float:
        journal = self.engine.journal
        quiet = journal.commits == self._commits_seen
        unindexed = journal.commits - self._commits_indexed
        if unindexed and (quiet or unindexed > _UNINDEXED_COMMITS_MAX):
            await journal.index()
            self._commits_indexed = journal.commits
        self._commits_seen = journal.commits
        return _INDEX_SECONDS

    async def _deliver(self) -> float:
        assert self.sink is not None
        _, all_went = await outbox.deliver(self.engine, self.sink)
        self._sink_pause = TICK_SECONDS if all_went else min(self._sink_pause * 2, _SINK_PAUSE_SECONDS_MAX)
        return self._sink_pause
