"""The state that all parts of the engine share, and its life: opening, tasks, closing."""

import asyncio
import contextvars
import getpass
import os
import random
import socket
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sagaflow_mcp.engine import current, observing
from sagaflow_mcp.engine.action import Action
from sagaflow_mcp.engine.clock import Clock, ServerClock
from sagaflow_mcp.engine.observing import Observer, logger
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.driver import AnyDriver, SharedDriver
from sagaflow_mcp.journal.journal import Journal
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.journal.writer import acting_for
from sagaflow_mcp.model import stored
from sagaflow_mcp.model.errors import JournalError, SagaFlowError, UsageError
from sagaflow_mcp.model.records import DEFAULT_TENANT, Closed, Owner, Run, RunKind, Step, new_run_id
from sagaflow_mcp.model.settings import Budget, Limits
lazy from sagaflow_mcp.engine import target, vault

# What is done about a run that is due. By default it is driven here; a durable engine may drive it elsewhere.
Waker = Callable[[Run], Awaitable[None]]
_TASKS_OF_ONE_CALL = 2  # a saga's body, and its step


@cache
def os_user() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError, ImportError:
        return "unknown"


@dataclass(kw_only=True)
class Config:
    server: str = ""  # empty for a process that has no tools, such as the command line
    source: str = ""  # the defining file or the upstream's command
    launch: Mapping[str, Any] | None = None  # how to start this server again: command and cwd
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    match_target: bool = False
    tenant: str = DEFAULT_TENANT
    actor: str | None = None
    limits: Limits = field(default_factory=Limits)
    budgets: Sequence[Budget] = ()
    event_types: Mapping[str, Any] | None = None
    observers: Sequence[Observer] = ()
    clock: Clock = field(default_factory=Clock)
    chance: random.Random = field(default_factory=random.SystemRandom)


async def _no_worker(run: Run) -> None:
    """A process without tools leaves due runs to one that has them."""


class Engine:
    def __init__(self, driver: AnyDriver, config: Config) -> None:
        self.config, self.limits, self.clock = config, config.limits, config.clock
        self.server = config.server
        if isinstance(driver, SharedDriver) and type(config.clock) is Clock:
            self.clock = ServerClock(driver.now)
        self.journal = Journal(driver, now=self.clock.now, wait=config.limits.wait)
        self.journal.on_moved = self._on_moved
        self.actions: dict[str, Action] = {}
        self.lifespan: Any = None
        self.target = ""
        self.owner = Owner("", self.server, "", "", 0, 0.0)
        # By run, then step: what `hooks.remember` keeps of steps that are not registered tools.
        self.closures: dict[str, dict[str, tuple[Action, Any, Any]]] = {}
        self.driving: dict[str, asyncio.Task[Closed | None]] = {}
        self.turn_locks: dict[str, tuple[asyncio.Lock, list[int]]] = {}
        self.unsaved_reads: list[Step] = []
        self.wake: Waker = _no_worker
        self.on_ready: Callable[[], None] = lambda: None
        self.on_closing: Callable[[], Coroutine[Any, Any, None]] | None = None
        self.tasks: set[asyncio.Task[Any]] = set()
        self.threads = 0  # tools that were still running in a thread when their task was cancelled
        self._vault: vault.Vault | None = None
        self._watchers: dict[str, set[asyncio.Future[None]]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._opening = asyncio.Lock()
        self._registered = False

    @property
    def vault(self) -> vault.Vault:
        if self._vault is None:
            raise JournalError("the journal's key has not been loaded.")
        return self._vault

    async def open(self) -> None:
        """Be able to read the journal and record decisions."""
        loop = asyncio.get_running_loop()
        if self._loop is not loop:
            if self._keeper is not None:
                raise UsageError("This flow is in use on another event loop. Give each loop its own flow.")
            self._loop, self._opening = loop, asyncio.Lock()
        if self._keeper is None:
            async with self._opening:
                if self._keeper is None:
                    await self.journal.open()
                    self._keeper = loop.create_task(self._keep())
                    await asyncio.sleep(0)  # a task that never started could not clean up

    async def unlock(self, *, accept_new_key: bool = False) -> None:
        """Be able to hash and to read secrets too."""
        await self.open()
        if self._vault is None or accept_new_key:
            path = self.journal.driver.key_path
            found = await self.journal.write(lambda tx: vault.unlock(tx, path, accept_new=accept_new_key))
            self._vault = found if accept_new_key else self._vault or found

    async def ready(self) -> None:
        """Be able to run tools too: hold a place among the journal's owners."""
        if self.journal.shared and self._registered and self.journal.shared.owners.is_gone(self.owner):
            self._registered = False  # the lease was lost, so go on as a new owner
        if self._registered and self._loop is asyncio.get_running_loop():
            return
        await self.unlock()
        async with self._opening:
            if not self._registered:
                await self._register()
                self._registered = True
                self.on_ready()

    async def _register(self) -> None:
        config, now = self.config, self.clock.now()
        launch = self.vault.pack(config.launch) if config.launch else None
        here = target.describe(self.vault, self.server, config.source, config.environment, launch, now)
        owner = Owner(self.new_id(), self.server, here.id, socket.gethostname(), os.getpid(), Clock().now())

        def register(tx: Transaction) -> None:
            tx.put_owner(owner)
            tx.put_target(here)
            tx.keep_blobs(here.id, launch)

        self.journal.driver.owners.hold(owner)
        try:
            await self.journal.write(register, sync=False)
        except BaseException:
            self.journal.driver.owners.release(owner)
            raise
        self.owner, self.target = owner, here.id

    async def _keep(self) -> None:
        """Ends with `close`, or with the event loop, so a flow that is never closed still lets go."""
        try:
            await asyncio.Future()
        finally:
            for task in self.tasks:
                task.cancel()
            try:
                if self.tasks:
                    await asyncio.wait(self.tasks, timeout=1)
                if self.on_closing is not None:
                    with suppress(SagaFlowError, TimeoutError):
                        await asyncio.wait_for(self.on_closing(), 0.5)
            finally:
                await self.journal.close()
                self._keeper, self._registered = None, False
                self.turn_locks.clear()

    async def close(self) -> None:
        """Let work in flight finish, for as long as a caller would wait for it, then let go."""
        keeper = self._keeper
        if keeper is None:
            return
        patience = Patience(self)
        while self.tasks and patience.left > 0:
            await asyncio.wait(self.tasks, timeout=patience.left)
        keeper.cancel()
        await asyncio.wait([keeper])

    def spawn[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that no caller's cancellation reaches, outside any step or saga body."""
        # What it claimed after this owner has left, nobody would ever take over.
        if self._keeper is not None and self._keeper.cancelling():
            work.close()
            raise JournalError("this server is shutting down.")
        context = contextvars.copy_context()
        if current.frame.get() is not None:
            context.run(current.frame.set, None)
        if self.journal.shared:
            context.run(acting_for.set, self.owner.id)
        if (loop := asyncio.get_running_loop()).get_task_factory() is None:
            task = loop.create_task(work, context=context)
        else:  # an eager factory would run it before its caller has noted it
            task = asyncio.Task(work, loop=loop, context=context)
        self.tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def is_interruption(self, error: BaseException, *, cancellable: bool = False) -> bool:
        """Whether an exception from user code is really its caller, or this program, being stopped.

        Only closing cancels the engine's own tasks. Code that cancels one has failed, unless it is `cancellable`.
        """
        if not isinstance(error, asyncio.CancelledError):
            return not isinstance(error, Exception | SystemExit | BaseExceptionGroup)
        task = asyncio.current_task()
        if task is None or not task.cancelling():
            return False
        return cancellable or task not in self.tasks or self._keeper is None or self._keeper.cancelling() > 0

    def forget(self, task: asyncio.Task[Any]) -> None:
        """For a task that is ending with nothing to report, which saves the event loop a callback."""
        task.remove_done_callback(self._ended)
        self.tasks.discard(task)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, SagaFlowError):
            logger.error("Background work failed", exc_info=error)

    def _on_moved(self, rows: list[Step | Run]) -> None:
        if self._watchers or self.config.observers:
            for row in rows:
                for watcher in self._watchers.pop(row.id, ()):
                    if not watcher.done():
                        watcher.set_result(None)
                observing.tell(self.config.observers, row)

    async def changed(self, row_id: str, seconds: float) -> None:
        """Wait until this process changes a step or a run, or until it is time to look for others' changes."""
        watcher: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        watchers = self._watchers.setdefault(row_id, set())
        watchers.add(watcher)
        try:
            await asyncio.wait([watcher], timeout=seconds)
        finally:
            watchers.discard(watcher)
            if not watchers and self._watchers.get(row_id) is watchers:
                del self._watchers[row_id]

    def write[T](
        self,
        function: Callable[[Transaction], T],
        *,
        sync: bool = True,
        keep: bool = False,
        on_late: Callable[[], None] | None = None,
        then: Callable[[asyncio.Future[T]], None] | None = None,
    ) -> asyncio.Future[T]:
        """`Journal.write`, for a task of the engine that will wait for it. Alone, it has nobody to share with."""
        alone = len(self.tasks) <= _TASKS_OF_ONE_CALL
        return self.journal.write(function, sync=sync, keep=keep, on_late=on_late, at_once=alone, then=then)

    def new_id(self) -> str:
        return new_run_id(self.clock.now(), self.config.chance.getrandbits(40))

    def new_run(self, kind: RunKind, name: str, tenant: str, actor: str, now: float, owner: str | None = None) -> Run:
        return Run(self.new_id(), self.server, self.target, tenant, actor, kind, name, now, now, owner=owner)

    def caller(self) -> tuple[str, str]:
        """The tenant and the actor."""
        scope = current.scope.get()
        return scope.tenant or self.config.tenant, scope.actor or self.config.actor or os_user()

    def context(self) -> Any:
        bindings = current.scope.get().bindings
        return current.Bindings(self.lifespan, bindings) if bindings else self.lifespan

    async def still_holds(self, step: Step) -> bool:
        """False once a step in flight was taken from this process, which only a lost lease does."""
        return self.journal.shared is None or (await self.step(step.id)).owner == step.owner

    def is_mine(self, row: Step | Run) -> bool:
        """Whether this server, under this target, may act on it."""
        return row.server == self.server and (not self.config.match_target or row.target == self.target)

    async def value(self, text: str) -> Any:
        """A stored value, secrets included."""
        return self.vault.unpack(await vault.whole_text(self.journal, text))

    async def masked_value(self, text: str | None) -> Any:
        return None if text is None else stored.excerpt(await vault.whole_text(self.journal, text))

    async def step(self, step_id: str) -> Step:
        step = await self.journal.read(queries.step(step_id))
        if step is None:
            raise not_found(step_id)
        return step

    async def run(self, run_id: str) -> Run:
        run = await self.journal.read(queries.run(run_id))
        if run is None:
            raise not_found(run_id)
        return run


def not_found(row_id: str) -> SagaFlowError:
    return SagaFlowError(
        "not_found",
        f"there is no step or run {row_id[:80]!r}. Nothing was changed. Look up its id in the history.",
    )


class Patience:
    """One caller's limited wait, as pauses that grow."""

    def __init__(self, engine: Engine, seconds: float | None = None) -> None:
        self._time = asyncio.get_running_loop().time
        self._deadline = self._time() + (engine.limits.wait if seconds is None else seconds)
        self._pause = 0.001

    @property
    def left(self) -> float:
        return self._deadline - self._time()

    def next_pause(self) -> float:
        self._pause = min(self._pause * 2, 0.1)
        return max(0.0, min(self._pause, self.left))
