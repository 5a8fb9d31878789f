"""One history from one seed: work under faults, then calm, then a person tidies up."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field

from sagaflow_mcp.model.settings import HOUR, MINUTE
from tests.simulation.people import People
from tests.simulation.world import FAULTS, World

_TURNS_MAX = 30_000
_TICK_SECONDS = 0.2

# What the simulation exists to cover. A run that never reaches one of these has shown too little.
STATES = (
    *FAULTS,
    *("duplicate delivery", "late commit arrived", "provider saw a key again", "check said yes", "check said no"),
    *("crash while started", "crash while undoing", "approved step ran", "repeat on purpose ran"),
    "resolved by a person",
    *(f"step {status}" for status in ("proposed", "approved", "rejected", "expired", "withdrawn", "started")),
    *(f"step {status}" for status in ("completed", "failed", "unknown", "undoing", "undone")),
    *(f"step undo_failed: {trouble}" for trouble in ("conflict", "refused", "unknown", "interrupted")),
    *(f"{kind} run {end}" for kind in ("agent", "inline", "durable") for end in ("completed", "compensated", "failed")),
    *("call run completed", "call run cancelled", "durable run cancelled", "undo run completed", "undo run failed"),
    *("answer completed", "answer completed, replayed", "answer proposed", "answer proposed, replayed"),
    *(f"answer {code}" for code in ("refused", "possible_duplicate", "outcome_unknown", "rejected")),
    *(f"answer {code}" for code in ("not_recorded", "in_progress", "run_closed")),
)


class _Errors(logging.Handler):
    """An error that the engine logs is a fault in the engine: every injected one has an answer."""

    def __init__(self, world):
        super().__init__(logging.ERROR)
        self.world = world

    def emit(self, record):
        self.world.promises.require(False, f"logged: {record.getMessage()}: {record.exc_info and record.exc_info[1]!r}")


async def _come_to_rest(world):
    """Let all work finish that is due within a few minutes, skipping the waits."""
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        due = world.next_wake()
        if not world.is_busy():
            if due is None or due > world.clock.now() + 5 * MINUTE:
                return
            world.clock.offset += max(0, due - world.clock.now())
        world.tick()


async def _play(world):
    people, chance = People(world), world.chance
    kinds = (people.single_call, people.single_call, people.agent_saga, people.python_saga)
    work = [asyncio.ensure_future(chance.choice(kinds)()) for _ in range(chance.choice((1, 1, 2)))]
    attending, lingering = None, 3
    while lingering:
        await asyncio.sleep(_TICK_SECONDS)
        world.tick()
        if attending is None or attending.done():
            work.append(attending := asyncio.ensure_future(people.attend(0.5)))
        if people.sometimes(0.1):
            people.edit_by_hand()
        lingering -= all(task.done() for task in work if task is not attending)
    world.end_faults()
    await asyncio.gather(*work)
    await _come_to_rest(world)
    world.promises.check_at_rest()
    for _ in range(8):
        if not world.disk.runs("ended_at IS NULL"):
            break
        await people.attend(1)
        await _come_to_rest(world)
        world.clock.offset += HOUR  # a saga that its agent forgot now closes
        await _come_to_rest(world)
    world.promises.check_at_end()


def simulate(seed):
    """The world at the end of a history: see its `promises.broken`, `reached` and `trace`."""
    world = World(seed)
    logger, errors = logging.getLogger("sagaflow_mcp"), _Errors(world)
    propagate, logger.propagate = logger.propagate, False
    logger.addHandler(errors)
    try:
        main, broken = world.outside.create_task(_play(world)), world.promises.broken
        ended = world.scheduler.run_until(lambda: broken or main.done(), _TURNS_MAX)
        world.promises.require(ended, "stuck: the history never came to rest")
        if main.done():
            main.result()
    finally:
        world.over = True
        world.end_faults()
        for process in world.processes:
            process.dead = True
        world.scheduler.close()
        logger.removeHandler(errors)
        logger.propagate = propagate
    return world


@dataclass
class Tally:
    histories: int = 0
    effects: int = 0
    reached: Counter = field(default_factory=Counter)
    broken: dict = field(default_factory=dict)  # seed: the first promise that it broke

    def run(self, seeds):
        for seed in seeds:
            world = simulate(seed)
            self.histories += 1
            self.effects += len(world.provider.effects)
            self.reached.update(world.reached)
            if world.promises.broken:
                self.broken[seed] = world.promises.broken[0]
        return self

    @property
    def unreached(self):
        return [state for state in STATES if not self.reached[state]]
