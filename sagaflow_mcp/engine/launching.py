"""Getting a person's decision carried out from a process that has no tools.

A live server does the work. With none, the server is started as it was last launched, and stopped afterwards:

    step = await decisions.approve(engine, step_id, by=person, shown=digest)
    async with Launcher(engine) as launcher:
        await launcher.carry_out(step.run_id)   # raises NotCarriedOut; then read the step to see what came of it
        report, waiting = await launcher.undo(Request(ids=ids, by=person, preview=True))

Work that cannot be done now stays queued for the real server. It moves to another target only if `consent`,
given what differs, says that a person agrees.
One launcher keeps its servers, so use it for a preview and its undo.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from sagaflow_mcp.engine import decisions, intents, takeover, target, undo_requests, unwinding
from sagaflow_mcp.engine.core import Engine, Patience
from sagaflow_mcp.engine.started import StartedServer, is_starting
from sagaflow_mcp.engine.undo_requests import Queued, Request, UndoReport
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.location import STARTED_FOR_WORK, must_match_target
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import Owner, Run, Step, Target

_LOOK_SECONDS = 0.05
# A run that is due within this has only been put down between two tries.
_SOON_SECONDS = 1.0
# How long a live server under another target gets to show that it takes this work too.
_NEIGHBOUR_SECONDS = 5.0
_PREVIEW_SECONDS_PER_STEP = 1.0


@dataclass(frozen=True)
class Mismatch:
    """How the server that could do the work differs from the one that it was meant for."""

    server: str
    differences: list[str]  # sentences that name variables, never their values
    only_missing: bool  # nothing differs, but some variables are not set here
    running: bool = False  # that server is live already
    may_agree: bool = True  # a person's consent is enough to go on


class NotCarriedOut(SagaFlowError):
    """The request is in the journal, and no server has done it."""

    def __init__(self, run: Run, why: str, mismatch: Mismatch | None = None) -> None:
        super().__init__("in_progress", f"{why}. It stays queued for server {run.server}.")
        self.run, self.why, self.mismatch = run, why, mismatch


Consent = Callable[[Mismatch], bool]
Variables = Callable[[], Iterable[tuple[str, str]]]
Tick = Callable[[], Awaitable[None]]


class Launcher:
    def __init__(self, engine: Engine, consent: Consent = lambda mismatch: False, spare: Variables = tuple) -> None:
        """`spare` offers values for variables that are not set here. One is used only if the server had it."""
        self.engine, self._consent, self._spare = engine, consent, spare
        self._started: dict[str, StartedServer] = {}  # by the target that it turned out to have
        # By the target that work was meant for: the one that does it, or why none does.
        self._served_by: dict[str, str | NotCarriedOut] = {}

    async def __aenter__(self) -> Self:
        await self.engine.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        started, self._started = self._started, {}
        await asyncio.gather(*(server.stop(self.engine.limits.wait) for server in started.values()))

    async def undo(self, request: Request, tick: Tick | None = None) -> tuple[UndoReport, list[NotCarriedOut]]:
        """Queue an undo or its preview and see it through. Of a run that is waiting, the report has only the undone."""
        queued = await undo_requests.queue(self.engine, request)
        done, waiting = Queued(report=queued.report), []
        try:
            for run in queued.runs:
                try:
                    for run_id in (run.id, *run.detail.get("then", ())):
                        if (latest := await self.carry_out(run_id, tick)).is_open:
                            raise NotCarriedOut(latest, latest.flag or "it is waiting for other work to end")
                    done.runs.append(run)
                except NotCarriedOut as error:
                    waiting.append(error)
                    steps = await self.engine.journal.write(partial(unwinding.covered, run=run), sync=False)
                    earlier = done.report.get("already_undone", ())
                    done.report["undone"] += [
                        one.id for one in steps if one.status == "undone" and one.id not in earlier
                    ]
            return await undo_requests.collect(self.engine, done), waiting
        except JournalError:  # the request is recorded, and `not_recorded` would say that it was not
            if request.preview:
                raise
            return done.report, [NotCarriedOut(run, "the journal cannot be used just now") for run in queued.runs]
        finally:
            for run in queued.runs if request.preview else ():
                await self.engine.journal.write(partial(Transaction.delete_run, run_id=run.id), sync=False)

    async def carry_out(self, run_id: str, tick: Tick | None = None) -> Run:
        """The run once it has closed, or has nothing to do until a person, an agent or a timer moves it."""
        engine = self.engine
        meant = await engine.run(run_id)
        steps = await engine.journal.read(queries.steps_of(run_id))
        try:
            return await self._see_through(run_id, tick)
        except NotCarriedOut:
            await takeover.reap(engine)  # a server may have come up, begun the work and died between two looks
            raise
        finally:
            if (await engine.run(run_id)).target != meant.target:
                await engine.journal.write(partial(_hand_back, meant, steps))

    async def _see_through(self, run_id: str, tick: Tick | None) -> Run:
        engine = self.engine
        patience, neighbour = Patience(engine), Patience(engine, _NEIGHBOUR_SECONDS)
        progress = _Progress(engine)
        while True:
            await takeover.reap(engine)
            run = await engine.run(run_id)
            if tick is not None:
                await tick()
            if not await self._has_work(run):
                return run
            live = await self._live(run.server)
            if run.owner is not None:
                patience = Patience(engine)
                # Leaving would stop a server that was started here, so its tools take as long as they need.
                if run.target not in self._started and await progress.has_stalled(run):
                    holder = "".join(f" (process {one.pid} on {one.host})" for one in live if one.id == run.owner)
                    raise NotCarriedOut(run, f"server {run.server}{holder} is still working on it")
            elif patience.left <= 0:
                raise NotCarriedOut(run, "the running server has not taken it up, and may no longer have the tool")
            elif all(owner.target != run.target for owner in live):
                neighbour_may_take_it = live and not self._started and not must_match_target(engine.journal.driver)
                if not neighbour_may_take_it or neighbour.left <= 0:
                    await self._find_server(run, live)
                    patience = Patience(engine)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _has_work(self, run: Run) -> bool:
        if not run.is_open or run.owner is not None:
            return run.is_open
        if run.wake_at is None or run.wake_at > self.engine.clock.now() + _SOON_SECONDS:
            return False
        if run.kind == "undo" or not run.goes_forward:
            return True
        steps = await self.engine.journal.read(queries.unsettled_steps_of(run.id))
        approved = [step for step in steps if step.status == "approved"]
        if approved and (by := await self.engine.journal.read(queries.setting(intents.PAUSED))):
            raise NotCarriedOut(run, f"{by} paused all writes, until someone runs sagaflow-mcp resume")
        if run.kind == "agent" and run.phase == "open":
            return any(step.kind == "step" for step in approved)
        return True

    async def _live(self, server: str) -> list[Owner]:
        owners = await self.engine.journal.read(queries.owners())
        is_gone = self.engine.journal.driver.owners.is_gone
        return [owner for owner in owners if owner.server == server and not is_gone(owner)]

    async def _targets(self) -> dict[str, Target]:
        return {row.id: row for row in await self.engine.journal.read(queries.targets())}

    async def _find_server(self, run: Run, live: list[Owner]) -> None:
        if (ended := self._started.get(run.target)) is not None:
            raise NotCarriedOut(run, f"server {run.server} ended before it was done{ended.last_words()}")
        found = self._served_by.get(run.target)
        if found is None or found == run.target:
            try:
                found = await self._choose(run, live)
            except NotCarriedOut as error:
                found = error
            self._served_by[run.target] = found
        if isinstance(found, NotCarriedOut):
            raise NotCarriedOut(run, found.why, found.mismatch)
        if found != run.target:
            await decisions.retarget(self.engine, run.id, found)

    async def _choose(self, run: Run, live: list[Owner]) -> str:
        """The target of a live server that may do the run's work, started for it if need be."""
        engine, targets = self.engine, await self._targets()
        driver, recorded = engine.journal.driver, targets.get(run.target)
        if recorded is None:
            raise NotCarriedOut(run, f"the journal does not say what server {run.server} acts on")
        for other in dict.fromkeys(targets[owner.target] for owner in live if owner.target in targets):
            differences = target.differences(recorded, other)
            if other.id not in self._started and self._consent(Mismatch(run.server, differences, False, running=True)):
                return other.id
        if not isinstance(driver, SqliteDriver) or driver.path is None:
            raise NotCarriedOut(run, f"server {run.server} is not running, and only a local journal's can be started")
        if recorded.launch is None:
            raise NotCarriedOut(run, f"server {run.server} is not running, and has only ever run inside a program")
        try:
            await engine.unlock()
            launch = await engine.value(recorded.launch)
        except JournalError as error:
            raise NotCarriedOut(run, error.message.rstrip(".")) from error
        environment = self._environment(recorded) | {STARTED_FOR_WORK: "1", "SAGAFLOW_JOURNAL": driver.place}
        here = target.expected(engine.vault, recorded, environment)
        if target.differences(recorded, here) and await self._comes_up(run, launch["command"]):
            return recorded.id
        self._agree(run, recorded, here)
        return await self._start(run, recorded, here, launch, environment)

    def _environment(self, recorded: Target) -> dict[str, str]:
        hashes = target.inherited(recorded)
        # A variable that the server never had could only point it somewhere else.
        unwanted = target.telling_variables(os.environ).keys() - hashes.keys()
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        for name, value in self._spare() if hashes.keys() - environment.keys() else ():
            if hashes.get(name) == self.engine.vault.hash(name, value):
                environment.setdefault(name, value)
        return environment

    async def _comes_up(self, run: Run, command: list[str]) -> bool:
        """A server that a client has only just started is not an owner yet."""
        patience = Patience(self.engine)  # a client may go on restarting one that fails
        while True:
            starting = await asyncio.to_thread(is_starting, command)
            if any(owner.target == run.target for owner in await self._live(run.server)):
                return True
            if not starting or patience.left <= 0:
                return False
            await asyncio.sleep(10 * _LOOK_SECONDS)

    def _agree(self, run: Run, recorded: Target, here: Target) -> None:
        if differences := target.differences(recorded, here):
            only_missing = target.only_lacks(recorded, here)
            # Without its variables a server falls back on some other place, which has nothing to undo.
            tied = run.kind == "undo" and only_missing and must_match_target(self.engine.journal.driver)
            mismatch = Mismatch(run.server, differences, only_missing, may_agree=not tied)
            if tied or not self._consent(mismatch):
                why = f"started from here, server {run.server} might act on something else: {'; '.join(differences)}"
                raise NotCarriedOut(run, why, mismatch)

    async def _start(
        self, run: Run, recorded: Target, expected: Target, launch: dict[str, Any], environment: dict[str, str]
    ) -> str:
        try:
            server = StartedServer(launch["command"], launch["cwd"], environment)
        except OSError as error:
            raise NotCarriedOut(run, f"server {run.server} could not be started: {error}") from error
        try:
            patience = Patience(self.engine, 2 * self.engine.limits.wait)
            while not (owners := [owner for owner in await self._live(run.server) if server.includes(owner.pid)]):
                if server.has_ended or patience.left <= 0:
                    raise NotCarriedOut(run, f"server {run.server} did not start on this journal{server.last_words()}")
                await asyncio.sleep(_LOOK_SECONDS)
            # It may set variables of its own, as from a .env file, so only now is its target known.
            actual = (await self._targets())[owners[0].target]
            if target.differences(expected, actual):
                self._agree(run, recorded, actual)
        except BaseException:
            await server.stop(self.engine.limits.wait)
            raise
        if (twin := self._started.pop(actual.id, None)) is not None:
            await twin.stop(self.engine.limits.wait)
        self._started[actual.id] = server
        return actual.id


class _Progress:
    """Notices when a whole wait has gone by and none of a run's writes has moved."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._patience = engine, Patience(engine, 0)
        self._statuses: list[str] | None = None

    async def has_stalled(self, run: Run) -> bool:
        if self._patience.left > 0:
            return False
        steps = await self._engine.journal.write(partial(unwinding.covered, run=run), sync=False)
        earlier, self._statuses = self._statuses, [step.status for step in steps]
        # A preview moves nothing, and reads each step's `state`.
        reading = len(steps) * _PREVIEW_SECONDS_PER_STEP if run.detail.get("preview") else 0
        self._patience = Patience(self._engine, self._engine.limits.wait + reading)
        return self._statuses == earlier


def _hand_back(meant: Run, earlier: list[Step], tx: Transaction) -> None:
    """Only what was done under the other target belongs to it. The rest goes back to its own."""
    run, known = tx.run(meant.id), {step.id: step for step in earlier}
    if run.owner is not None and run.is_open:
        return
    steps = tx.read(queries.steps_of(run.id))
    done_there = {step.id for step in steps if step.stands and not (step.id in known and known[step.id].stands)}
    for step in steps:
        if step.id in known and step.id not in done_there:
            tx.move_step(step, step.status, target=known[step.id].target)
    if not done_there:
        tx.update_run(run, target=meant.target)
