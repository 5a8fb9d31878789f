"""The outside world that tools act on. Its ledger is the truth that the journal is held to."""

import asyncio
from collections import Counter
from functools import partial

from sagaflow_mcp.engine import current
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.model.errors import Refused
from sagaflow_mcp.model.settings import DAY, Retry

UNDOABLE = ("pay", "pay_checked", "pay_keyed", "pay_held", "set")
IRREVERSIBLE = ("send", "send_checked", "send_keyed")
NEEDS_APPROVAL = ("pay_held", *IRREVERSIBLE)


class Provider:
    def __init__(self, world):
        self.world = world
        self.effects = {}  # step id: (tool, arguments)
        self.reversed = set()
        self.cells = Counter()
        self.on_the_way = {}  # key: the requests that were given up on, and may still arrive
        self._keys = {}  # key: when it was first honoured

    def stands(self, step_id):
        return step_id not in self.reversed if step_id in self.effects else step_id in self.on_the_way

    def fence(self, key):
        """From now on, no request that is on the way under this key can take effect."""
        self.on_the_way.pop(key, None)

    def arrive(self, key):
        for apply in self.on_the_way.pop(key, ()):
            self.world.reach("late commit arrived")
            apply()

    async def _request(self, process, key, apply, *, may_be_late=True, may_hang=False):
        world = self.world
        await self._travel(process)
        world.note("request", process.number, key)
        if world.happens("refusal"):
            raise Refused("declined")
        if world.happens("lost request"):
            raise ConnectionError("no route")
        if may_be_late and world.happens("late commit"):
            self.on_the_way.setdefault(key, []).append(apply)
            world.outside.call_later(world.chance.random(), self.arrive, key)
            raise TimeoutError("gave up")
        apply()
        await self._travel(process)
        if world.happens("lost reply"):
            await asyncio.sleep(60 if may_hang else 0)
            raise ConnectionError("reset")

    async def _travel(self, process):
        self.world.strike(process, 3)
        await asyncio.sleep(0.01 if self.world.chance.random() < 0.4 else 0)

    def _is_new(self, key, sent_at):
        """A provider honours a key for a day."""
        if sent_at - self._keys.get(key, float("-inf")) < DAY:
            self.world.reach("provider saw a key again")
            return False
        self._keys[key] = sent_at
        return True

    async def write(self, process, tool, arguments):
        step, promises, sent_at = current.current_step(), self.world.promises, self.world.clock.now()
        step_id, key, data = step.id, step.idempotency_key, arguments.data
        promises.before_request(process, step_id, tool, data)

        def apply():
            if tool == "set":
                promises.before_overwrite(step_id, self.cells[data["cell"]], step.before, data["job"])
                self.cells[data["cell"]] = data["job"]
            elif tool.endswith("keyed") and not self._is_new(key, sent_at):
                return
            else:
                promises.before_effect(step_id, tool, data)
            self.effects[step_id] = (tool, data)
            self.world.note("effect", step_id)

        await self._request(process, step_id, apply, may_be_late=tool != "set", may_hang=tool == "pay_checked")
        return step_id

    async def check(self, process, arguments):
        step_id = current.current_step().id
        await self._travel(process)
        if self.world.happens("lost request"):
            raise ConnectionError("no route")
        self.fence(step_id)
        self.world.reach(f"check said {'yes' if step_id in self.effects else 'no'}")
        if step_id not in self.effects:
            raise Refused("never seen")
        return step_id

    async def undo(self, process, tool, result):
        step, promises = current.current_step(), self.world.promises
        step_id, key = step.id, step.idempotency_key
        promises.before_undo_request(process, step_id, result)

        def apply():
            if tool == "set":
                promises.before_overwrite(step_id, self.cells[step.args["cell"]], step.args["job"])
                self.cells[step.args["cell"]] = step.before
            elif tool == "pay" or tool == "pay_held":
                promises.require(step_id not in self.reversed, f"duplicate: step {step_id} was undone twice")
            self.reversed.add(step_id)
            self.world.note("reversal", step_id)

        await self._request(process, key, apply, may_be_late=tool != "set")

    async def state(self, process, arguments):
        await self._travel(process)
        return self.cells[arguments.data["cell"]]

    def actions(self, process):
        def tool(name, **options):
            undo = partial(self.undo, process, name) if name in UNDOABLE else None
            return Action(
                name=name,
                kind="step" if undo else "irreversible",
                run=partial(self.write, process, name),
                undo=undo,
                approve=_always if name in NEEDS_APPROVAL else None,
                **options,
            )

        def saga(name, **options):
            return Action(name=name, kind="saga", run=partial(_body, process), **options)

        check, twice = partial(self.check, process), Retry(attempts=2)
        return [
            tool("pay", retry=twice),
            tool("pay_checked", check=check, undo_retry_safe=True, timeout=1),
            tool("pay_keyed", retry_safe=True, undo_retry_safe=True),
            tool("pay_held", check=check),
            tool("set", state=partial(self.state, process), resource=_cell, idempotent=True),
            tool("send"),
            tool("send_checked", check=check, retry=twice),
            tool("send_keyed", retry_safe=True),
            saga("inline"),
            saga("durable", durable=True),
        ]


async def _always(arguments):
    return True


async def _cell(arguments):
    return f"cell:{arguments.data['cell']}"


async def _body(process, arguments):
    """A Python saga that follows a plan: groups of calls, each group's side by side."""
    body, prefix = current.frame.get()

    async def take(tool, data):
        if tool == "sleep":
            await body.wait("nap", 0.5, None)
        elif tool == "raise":
            raise ValueError("the body failed")
        else:
            await body.step(process.engine.actions[tool], Arguments(data, data), prefix)

    for group in arguments.data["plan"]:
        await (take(*group[0]) if len(group) == 1 else asyncio.gather(*(take(*one) for one in group)))
    return "finished"
