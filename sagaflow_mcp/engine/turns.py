"""Waiting for others: writes to one resource take turns, and a step in flight is waited out."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sagaflow_mcp.engine import takeover
from sagaflow_mcp.engine.core import Engine, Patience
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import IN_FLIGHT, Step, Turn


class TakeTurn:
    """`async with` holds a resource, in this process and across others. With no resource it does nothing."""

    def __init__(
        self,
        engine: Engine,
        resource: str | None,
        tenant: str,
        holder: str,
        patience: Patience | None = None,
        before_waiting: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._engine, self._resource = engine, resource
        self._patience, self._before_waiting = patience, before_waiting
        self._turn: Turn | None = None
        self.ended = False
        if resource is not None:
            self._turn = Turn(f"{engine.server}/{resource}", engine.owner.id, engine.new_id(), tenant, holder)

    async def __aenter__(self) -> TakeTurn:
        if (turn := self._turn) is None:
            return self
        patience = self._patience or Patience(self._engine)
        # The lock keeps this process's own callers in order, and off the journal while they wait.
        lock, users = self._engine.turn_locks.setdefault(turn.name, (asyncio.Lock(), [0]))
        users[0] += 1
        locked = False
        try:
            if users[0] > 1:
                await self._about_to_wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(max(patience.left, 0) if users[0] > 1 else None):
                    locked = await lock.acquire()
            if not locked:
                raise self._busy(turn, await self._engine.journal.read(queries.turn(turn.name)))
            await self._take(turn, patience)
        except BaseException:
            if locked:  # a commit that reported a fault may still have taken it
                self._give_up()
            self._leave(turn, locked)
            raise
        return self

    async def _take(self, turn: Turn, patience: Patience) -> None:
        engine = self._engine

        def take(tx: Transaction) -> Turn | None:
            other = tx.take_turn(turn)
            if other is not None and other.owner == turn.owner:  # ours, left by a write that failed
                tx.end_turn(other)
                return tx.take_turn(turn)
            return other

        while other := await engine.write(take, sync=False):
            await self._about_to_wait()
            if not await takeover.reap(engine, only=other.owner):
                if patience.left <= 0:
                    raise self._busy(turn, other)
                await asyncio.sleep(min(patience.next_pause(), 0.02))

    async def _about_to_wait(self) -> None:
        before_waiting, self._before_waiting = self._before_waiting, None
        if before_waiting is not None:
            await before_waiting()

    def _busy(self, turn: Turn, other: Turn | None) -> SagaFlowError:
        holder = other.holder if other and other.tenant == turn.tenant else "another call"
        return SagaFlowError(
            "in_progress",
            f"{self._resource} is still held by {holder}. This call did not run. Try it again later.",
        )

    def end(self, tx: Transaction) -> None:
        """Give the turn up in the transaction that records an outcome. Set `ended` once that commits."""
        if self._turn is not None:
            tx.end_turn(self._turn)

    async def __aexit__(self, *_: object) -> None:
        if self._turn is not None:
            if not self.ended:
                self._give_up()
            self._leave(self._turn, True)

    def _give_up(self) -> None:
        with suppress(JournalError):
            self._engine.journal.write(self.end, sync=False, keep=True)

    def _leave(self, turn: Turn, locked: bool) -> None:
        if held := self._engine.turn_locks.get(turn.name):
            lock, users = held
            if locked:
                lock.release()
            users[0] -= 1
            if not users[0]:
                del self._engine.turn_locks[turn.name]


async def wait_out(engine: Engine, step: Step, patience: Patience) -> Step:
    """The step once it is no longer in flight, or as it is when patience runs out."""
    while True:
        step = await engine.step(step.id)
        if step.status not in IN_FLIGHT or patience.left <= 0:
            return step
        holder = (await engine.run(step.run_id)).owner if step.kind == "saga" else step.owner
        if holder is None:
            return step
        await wait_on(engine, holder, step.id, patience)


async def wait_on(engine: Engine, holder: str, row_id: str, patience: Patience) -> None:
    """One pause for the owner of a step or a run. If that owner is gone, its work is freed instead."""
    if holder == engine.owner.id or not await takeover.reap(engine, only=holder):
        await engine.changed(row_id, patience.next_pause())
