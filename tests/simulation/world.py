"""One history's processes, clock and faults."""

import asyncio
import random

from sagaflow_mcp.engine.clock import Clock
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.engine.observing import Observer
from sagaflow_mcp.engine.vault import Vault
from sagaflow_mcp.engine.worker import Worker
from sagaflow_mcp.journal.owners import InProcessOwners
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.settings import DAY, HOUR, MINUTE, Limits
from tests.simulation.disk import FaultyDriver, the_disk
from tests.simulation.promises import Promises
from tests.simulation.provider import Provider
from tests.simulation.scheduler import Loop, Scheduler

# How often each fault strikes where it can. A history draws some of them, so that none drowns the rest.
FAULTS = {
    "crash": 0.02,
    "power cut": 0.005,
    "stop": 0.01,
    "shutdown": 0.005,
    "clock jump": 0.01,
    "locked journal": 0.05,
    "failed write": 0.06,
    "commit without an answer": 0.06,
    "failed read": 0.02,
    "refusal": 0.2,
    "lost request": 0.15,
    "lost reply": 0.25,
    "late commit": 0.2,
    "cancellation": 0.2,
}
_STRIKES = ("crash", "power cut", "stop", "shutdown", "clock jump")
_FAULTS_MAX = 8
_VAULT = Vault("the key that all simulated processes share")


class JumpingClock(Clock):
    def __init__(self, scheduler):
        self.scheduler, self.offset, self.days_skipped = scheduler, 1.8e9, False

    def now(self):
        return self.offset + self.scheduler.time


class Process(Observer):
    def __init__(self, world):
        self.world, self.loop, self.dead, self.leaving = world, Loop(world.scheduler), False, False
        self.number = len(world.scheduler.loops)
        self.driver = FaultyDriver(self)
        config = Config(
            server="desk",
            actor="agent",
            environment={},
            limits=world.limits,
            observers=[self],
            clock=world.clock,
            chance=world.chance,
        )
        self.engine = Engine(self.driver, config)
        self.engine._vault = _VAULT
        self.engine.actions.update((action.name, action) for action in world.provider.actions(self))
        self.worker = Worker(self.engine)
        self.replies = []
        self.loop.call_soon(self._start)

    def _start(self):
        others = len(self.loop.tasks)
        self.worker.start()
        self.loop.pollers = set(self.loop.tasks[others:])

    def _committed(self, row):
        self.world.note("commit", self.number, row.id, row.status)
        unsynced = self.world.disk.unsynced
        taken_back = row.status == "completed" and (row.id, "undo_failed") in unsynced  # an undo that never ran
        if not self.driver.synced and not taken_back:
            unsynced.add((row.id, row.status))

    def on_step(self, step):
        if not self.dead:
            self._committed(step)
            self.world.promises.check_commit_of(step)
            if step.is_write:
                trouble = step.detail.get("undo", {}).get("trouble") if step.status == "undo_failed" else None
                self.world.reach(f"step {step.status}" + (f": {trouble}" if trouble else ""))

    def on_run(self, run):
        if not self.dead:
            self._committed(run)
            self.world.promises.check_run(run)
            self.world.reach(f"{run.kind} run {run.status}")

    def crash(self):
        """It never runs again, so it writes nothing more and makes no more effects."""
        if self.dead:
            return
        self.dead = self.loop.frozen = True
        for owner in self.world.owners.held_by.pop(self.loop, ()):
            self.world.owners.release(owner)
        for reply in self.replies:
            if not reply.done():
                reply.set_result(None)
        self.world.processes[self.world.processes.index(self)] = Process(self.world)

    def stop(self, seconds):
        self.loop.frozen = True
        self.world.outside.call_later(seconds, lambda: setattr(self.loop, "frozen", self.dead))

    def shut_down(self):
        if not self.leaving:
            self.leaving = True
            self.loop.create_task(self.worker.close()).add_done_callback(lambda _: self.crash())


class Owners(InProcessOwners):
    """Like a file lock, a claim ends with the process that holds it."""

    def __init__(self):
        super().__init__()
        self.held_by = {}

    def hold(self, owner):
        super().hold(owner)
        self.held_by.setdefault(asyncio.get_running_loop(), []).append(owner)

    def alive(self):
        return {owner.id for held in self.held_by.values() for owner in held if not self.is_gone(owner)}


class World:
    limits = Limits(wait=1.5)

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.trace, self.reached, self.over = [], set(), False
        self.scheduler = Scheduler(chance)
        self.outside = Loop(self.scheduler)  # where agents, people and the provider live
        self.clock = JumpingClock(self.scheduler)
        self.disk = the_disk()
        self.disk.wipe()
        self.owners = Owners()
        self.provider = Provider(self)
        self.promises = Promises(self)
        self.rates = {fault: rate * chance.choice((1, 2)) for fault, rate in FAULTS.items() if chance.random() < 0.4}
        self._strikes = [fault for fault in _STRIKES if fault in self.rates]
        self._faults_left = _FAULTS_MAX
        self.processes = [Process(self) for _ in range(chance.choice((1, 2, 2, 2, 3)))]

    def note(self, *what):
        if not self.over:
            self.trace.append((round(self.scheduler.time, 3), *what))

    def reach(self, state):
        if not self.over:
            self.reached.add(state)

    def end_faults(self):
        self.rates, self._strikes = {}, []

    def happens(self, fault, weight=1):
        if fault not in self.rates or self.chance.random() >= self.rates[fault] * weight:
            return False
        self.note("fault", fault)
        self.reach(fault)
        self._faults_left -= 1
        if not self._faults_left:
            self.end_faults()
        return True

    def strike(self, process, weight=1):
        """A boundary at which something may befall a whole process."""
        for fault in self._strikes:
            if not process.dead and self.happens(fault, weight):
                self.note("struck", process.number)
                getattr(self, f"_{fault.replace(' ', '_')}")(process)

    def _crash(self, process):
        if where := self.disk.value("SELECT max(status) FROM saga_step WHERE owner = ?", process.engine.owner.id):
            self.reach(f"crash while {where}")
        process.crash()

    def _power_cut(self, _):
        for process in list(self.processes):
            process.crash()
        self.disk.cut_power()

    def _stop(self, process):
        process.stop(self.chance.choice((0.2, 0.5, 2.5)))

    def _shutdown(self, process):
        process.shut_down()

    def _clock_jump(self, _):
        seconds = self.chance.choice((-MINUTE, 11 * MINUTE, 2 * HOUR, 2 * DAY, 8 * DAY))
        self.clock.offset += seconds
        self.clock.days_skipped |= seconds > 3 * HOUR or self.clock.offset > 1.8e9 + 11 * HOUR

    async def ask(self, request):
        """What some process answers to `request(engine)`: a value, a SagaFlowError, or None if no answer came."""
        process = self.chance.choice(self.processes)
        if process.leaving:
            return None
        reply = self.outside.create_future()
        process.replies.append(reply)

        async def serve():
            answer = None
            try:
                answer = await request(process.engine)
            except SagaFlowError as error:
                answer = error
                self.reach(f"answer {error.code}")
            except Exception as error:
                self.promises.require(False, f"a caller was given {error!r}")
            finally:
                self.note("answer", process.number, getattr(answer, "receipt", None) or answer)
                if not reply.done():
                    reply.set_result(answer)

        task = process.loop.create_task(serve())
        task.add_done_callback(lambda _: reply.done() or reply.set_result(None))
        if self.happens("cancellation"):
            process.loop.call_later(0, task.cancel)
        return await reply

    def next_wake(self):
        """When background work is next due."""
        owners = {owner for (owner,) in self.disk.execute("SELECT id FROM saga_owner", ()).fetchall()}
        if owners != self.owners.alive() or len(owners) < len(self.processes):
            return self.clock.now()
        return self.disk.value("SELECT min(wake_at) FROM saga_run WHERE ended_at IS NULL AND owner IS NULL")

    def tick(self):
        """Let the workers look for work, if there is any to find."""
        if (due := self.next_wake()) is not None and due <= self.clock.now():
            for process in self.processes:
                process.loop.tick()

    def is_busy(self):
        return self.provider.on_the_way or any(
            process.engine.tasks or process.engine.journal._waiting or process.loop.frozen or process.leaving
            for process in self.processes
        )
