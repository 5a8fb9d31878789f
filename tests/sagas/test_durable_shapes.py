"""Random durable bodies, restarted at every wait: no effect is doubled, and none is left if the run fails."""

import asyncio
import itertools
import random

import pytest

from sagaflow_mcp import Refused, sleep, step
from tests.sagas.kit import run_where

LEAVES, GROUPS = ["tool", "closure", "refused", "sleep", "approval"], ["sequence", "gather", "group"]


def shape(chance, numbers, depth):
    kind = chance.choice(GROUPS if depth else LEAVES)
    return kind, [shape(chance, numbers, chance.randrange(depth)) for _ in range(3)] if depth else str(next(numbers))


@pytest.mark.parametrize("seed", range(6))
async def test_any_shape_of_body_survives_restarts(make_flow, shop, clock, seed):
    tree, fails = shape(random.Random(seed), itertools.count(), 3), seed % 2

    def serve():
        flow = make_flow()
        put, held = shop.tool(flow), shop.tool(flow, name="held", approve=True)

        async def go(node):
            match node:
                case "sequence", parts:
                    for part in parts:
                        await go(part)
                case "gather", parts:
                    await asyncio.gather(*map(go, parts))
                case "group", parts:
                    async with asyncio.TaskGroup() as group:
                        for part in parts:
                            group.create_task(go(part))
                case "closure", item:
                    await step("closure", lambda: shop.put(item), undo=lambda _: shop.take(item))
                case "refused", _:
                    with pytest.raises(Refused):
                        await put("no")
                case "sleep", item:
                    await sleep("nap", int(item) % 3 + 1)
                case kind, item:
                    await (put if kind == "tool" else held)(item)

        @flow.saga(durable=True, idempotent=True)
        async def order() -> None:
            await put("first")
            await go(tree)
            await sleep("last", 1)
            if fails:
                raise Refused("changed its mind")

        return flow, order

    flow, order = serve()
    async with flow:
        run = await flow.engine.run((await order.start()).run_id)
    while run.is_open and not run.flag:
        clock.advance(1)
        async with serve()[0] as flow:
            for waiting in (await flow.history(status="proposed"))["steps"][:1]:
                await flow.approve(waiting["step_id"], by="reviewer")
            run = await run_where(flow, run.id, lambda run: not run.owner and (run.wake_at or 1e12) > clock.now())
    made, undone = ({line[1:] for line in shop.log if line[0] == sign} for sign in "+-")
    assert (run.status, run.flag) == ("compensated" if fails else "completed", None)
    assert len(set(shop.log)) == len(shop.log) and undone == (made if fails else set())
