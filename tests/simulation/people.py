"""What agents and people do in a history."""

import asyncio

from sagaflow_mcp.engine import agent_sagas, calls, decisions, undo_requests
from sagaflow_mcp.engine.answers import CallResult
from sagaflow_mcp.model import stored
from tests.simulation.provider import IRREVERSIBLE, UNDOABLE

_TOOLS = (*UNDOABLE, "pay", "set", "set", *IRREVERSIBLE)


class People:
    def __init__(self, world):
        self.world, self.chance, self.promises, self.disk = world, world.chance, world.promises, world.disk
        self._jobs = 0

    def sometimes(self, share):
        return self.chance.random() < share

    async def pause(self):
        await asyncio.sleep(self.chance.choice((0, 0, 0.01, 0.3)))

    def new_job(self):
        self._jobs += 1
        return self._jobs

    def draw_call(self, job, part=0):
        tool = self.chance.choice(_TOOLS)
        return tool, {"job": self.new_job(), "cell": 0} if tool == "set" else {"job": job, "part": part}

    async def call(self, tool, data, key=None, **extra):
        async def request(engine):
            action = engine.actions[tool]
            arguments, options = calls.prepare(engine, action, {**data, **extra})
            options.program_key = key
            answer = await calls.call(engine, action, arguments, options)
            self.promises.check_answer(tool, data, answer)
            self.world.reach(f"answer {answer.status}" + ", replayed" * answer.replayed)
            return answer

        self.world.note("call", tool, data, key, extra)
        return await self.world.ask(request)

    async def insist(self, tool, data, key=None, **extra):
        """Send a call as an agent does: perhaps twice at once, and again if it did not like the answer."""
        if self.sometimes(0.3):
            self.world.reach("duplicate delivery")
            answer, _ = await asyncio.gather(*(self.call(tool, data, key, **extra) for _ in range(2)))
        else:
            answer = await self.call(tool, data, key, **extra)
        if self.sometimes(0.2 if isinstance(answer, CallResult) else 0.7):
            await self.pause()
            if key is None and self.sometimes(0.3):
                extra["idempotency_key"] = f"invented-{self.new_job()}"
            answer = await self.call(tool, data, key, **extra)
        return answer

    def draw_key(self, job):
        if self.sometimes(0.25):
            self.promises.keyed.add(job)
            return f"key-{job}"
        return None

    async def single_call(self):
        job = self.new_job()
        tool, data = self.draw_call(job)
        key = self.draw_key(job)
        answer = await self.insist(tool, data, key)
        step_id = answer and answer.receipt["step_id"]
        if step_id and key is None and self.sometimes(0.2):
            self.promises.repeats[job].add(step_id)
            again = await self.insist(tool, data, saga_repeat_of=step_id)
            if again and again.receipt["step_id"] and self.sometimes(0.3):
                await self.undo(again.receipt["step_id"])
            await self.call(tool, data)
        if step_id and self.sometimes(0.6 if tool in UNDOABLE else 0.1):
            await self.undo(step_id)
            if self.sometimes(0.4):
                await self.call(tool, data, key)

    async def agent_saga(self):
        on_failure, job = self.chance.choice(("undo", "undo", "keep")), self.new_job()
        run_id = await self.world.ask(lambda engine: agent_sagas.begin(engine, "a goal", on_failure))
        if not isinstance(run_id, str):
            return
        steps = [self.draw_call(job, part) for part in range(self.chance.choice((1, 2, 2, 3)))]
        if self.sometimes(0.25):
            ending = [self.undo(run_id)] if self.sometimes(0.4) else []
            await asyncio.gather(*(self.insist(*step, saga_run_id=run_id) for step in steps), *ending)
        else:
            for step in steps:
                await self.insist(*step, saga_run_id=run_id)
        if self.sometimes(0.7):
            await self.world.ask(lambda engine: agent_sagas.commit(engine, run_id))
        if self.sometimes(0.35):
            await self.undo(run_id)

    async def python_saga(self):
        kind, job = self.chance.choice(("inline", "durable")), self.new_job()
        steps = [self.draw_call(job, part) for part in range(self.chance.choice((1, 2, 2, 3)))]
        plan = [steps[:2], *([step] for step in steps[2:])] if self.sometimes(0.25) else [[step] for step in steps]
        if kind == "durable" and self.sometimes(0.3):
            plan.insert(1, [("sleep", None)])
        if self.sometimes(0.2):
            plan.append([("raise", None)])
        answer = await self.insist(kind, {"plan": plan}, self.draw_key(job))
        if (run_id := answer and answer.receipt["run_id"]) and self.sometimes(0.35):
            await self.pause()
            if self.sometimes(0.5):
                await self.world.ask(lambda engine: decisions.cancel(engine, run_id))
            else:
                await self.undo(run_id)

    async def undo(self, row_id):
        async def request(engine):
            by = "operator" if self.sometimes(0.4) else None
            report = await undo_requests.undo(engine, undo_requests.Request(ids=[row_id], actor="agent", by=by))
            self.promises.check_undo_report(report)
            return report

        await self.pause()
        if self.sometimes(0.3):
            self.edit_by_hand()
        self.world.note("undo", row_id)
        if self.sometimes(0.3):
            await asyncio.gather(self.world.ask(request), self.world.ask(request))
        else:
            await self.world.ask(request)
        if self.sometimes(0.3):
            await self.world.ask(request)

    def edit_by_hand(self):
        """Never between a live process's look at the value and its write: no tool could notice that."""
        if self.disk.value("SELECT owner FROM saga_turn") not in self.world.owners.alive():
            self.world.provider.cells[0] = -self.new_job()
            self.world.note("edit")

    async def attend(self, share):
        """A person decides that share of the proposals, and of the outcomes that are unknown."""
        steps = self.disk.steps("status IN ('proposed', 'unknown', 'undo_failed')")
        for step in steps:
            if step.is_write and self.sometimes(share):
                if step.status == "proposed":
                    await asyncio.gather(*(self._decide(step) for _ in range(1 + self.sometimes(0.3))))
                elif step.status == "unknown" or step.undo_in_doubt:
                    await self._resolve(step)

    async def _decide(self, step):
        shown, data, edited = decisions.digest(step), stored.excerpt(step.args), None
        if self.sometimes(0.15):
            self.world.note("reject", step.id)
            await self.world.ask(lambda engine: decisions.reject(engine, step.id, by="reviewer", shown=shown))
            return
        if step.tool != "saga_undo" and self.sometimes(0.1):
            data = edited = {**data, "edit": self.new_job()}
        self.promises.approved[step.id].append(data)
        self.world.note("approve", step.id, data)
        await self.world.ask(
            lambda engine: decisions.approve(engine, step.id, by="reviewer", shown=shown, arguments=edited)
        )

    async def _resolve(self, step):
        """The person asks the provider, and tells the truth. So it must not change while they answer."""
        provider, is_undo = self.world.provider, step.status == "undo_failed"
        if self.world.rates and step.tool not in ("pay", "send"):
            return  # the engine may still send these again
        if self.world.rates and is_undo != step.undo_in_doubt:
            return
        provider.fence(f"{step.id}:undo" if is_undo else step.id)
        applied = step.id in (provider.reversed if is_undo else provider.effects)

        async def request(engine):
            if (await engine.step(step.id)) == step:
                result = decisions.NO_RESULT if is_undo else step.id
                await decisions.resolve(engine, step.id, applied=applied, by="operator", result=result)
                self.world.reach("resolved by a person")

        self.world.note("resolve", step.id, applied)
        await self.world.ask(request)
