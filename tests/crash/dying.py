"""A server whose undo ends its process. In `cancel` mode it first starts a saga and cancels it."""

import asyncio
import os
import sys

from sagaflow_mcp.engine import calls, current, decisions
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.claims import Options
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.engine.worker import Worker
from sagaflow_mcp.journal.location import driver_for
from sagaflow_mcp.model.settings import Limits


async def main(journal, ledger, mode):
    engine = Engine(driver_for(journal), Config(server="desk", limits=Limits(recovery_attempts=1, wait=60)))

    async def hold(_):
        return "held"

    async def die(_):
        with open(ledger, "a") as file:
            print(current.current_step().idempotency_key, file=file)
        os._exit(9)

    async def trip(_):
        body, prefix = current.frame.get()
        await body.step(engine.actions["hold"], Arguments({}, {}), prefix)
        print(body.run.id, flush=True)
        await decisions.cancel(engine, body.run.id)

    engine.actions["hold"] = Action(name="hold", kind="step", run=hold, undo=die, undo_retry_safe=True)
    engine.actions["trip"] = Action(name="trip", kind="saga", run=trip)
    await Worker(engine).begin()
    if mode == "cancel":
        await calls.call(engine, engine.actions["trip"], Arguments({}, {}), Options())
    await engine.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
