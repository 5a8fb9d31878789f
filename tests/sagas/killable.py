"""A saga whose process can be killed at a named point. `python -m tests.sagas.killable JOURNAL LEDGER POINT KIND`"""

import asyncio
import sys
from pathlib import Path

import psutil

from sagaflow_mcp import Refused, SagaFlow, step


def declare(flow, ledger: Path, kind: str, kill_at: str = ""):
    def note(line):
        with ledger.open("a") as file:
            print(line, file=file)
        if line == kill_at:
            psutil.Process().kill()

    def happened(item):
        if f"+{item}" not in ledger.read_text().split():
            raise Refused("it never arrived")
        return item

    async def take(item):
        if f"-{item}" not in ledger.read_text().split():
            note(f"-{item}")

    @flow.step(undo=take, undo_retry_safe=True, check=happened if "checked" in kind else None)
    async def put(item: str) -> str:
        if kill_at == f"before-{item}":
            psutil.Process().kill()
        note(f"+{item}")
        return item

    @flow.saga(durable="durable" in kind, idempotent=True)
    async def order() -> None:
        if "durable" in kind:
            await step("closure", lambda: note("+a"), undo=lambda _: take("a"), undo_retry_safe=True)
        else:
            await put("a")
        await put("b")
        await put("c")
        if "failing" in kind:
            raise Refused("no")

    return order


if __name__ == "__main__":
    journal, ledger, kill_at, kind = sys.argv[1:]
    asyncio.run(declare(SagaFlow("shop", journal=journal), Path(ledger), kind, kill_at)())
