"""Write a populated journal of the current format, which every later version must open whole.

python tools/make_fixture.py

Run it when a migration is added, and keep the files of earlier formats as they are.
"""

import asyncio
import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sagaflow_mcp import Budget, Refused, SagaFlow, SagaFlowError, current_step, wait_for_event
from sagaflow_mcp.journal import schema
from sagaflow_mcp.testing.clock import ManualClock

FOLDER = Path(__file__).parents[1] / "tests" / "faults" / "journals"
KEY = "the fixtures' key, which protects nothing"
PASSWORD = "fixture-password-1"
LONG_NOTE = "filler " * 1000 + "needle"
WRITTEN_AT = 1_800_000_000.0


def desk(journal: Path, ledger: list[Any], address: dict[str, str], **options: Any) -> SagaFlow:
    budgets = [Budget(limit=1000, period=86400, tools="charge")]
    flow = SagaFlow("desk", journal=journal, actor="agent", clock=ManualClock(WRITTEN_AT), budgets=budgets, **options)
    flow.engine.config.source, flow.engine.config.environment = "desk.py", {"SHOP_URL": "https://shop.example"}

    def refund(invoice: int) -> None:
        ledger.append(("refund", invoice, current_step().args["password"]))

    def put_back(_: None) -> None:
        address["now"] = current_step().before

    @flow.step(undo=refund, announce=lambda invoice: ("charged", {"invoice": invoice}))
    def charge(invoice: int, note: str = "", password: str = "") -> int:
        if note in ("refuse", "time out"):
            raise Refused("the card was declined") if note == "refuse" else TimeoutError("no answer")
        ledger.append(("charge", invoice))
        return invoice

    @flow.step(undo=put_back, state=lambda: address["now"], resource="address", idempotent=True)
    def move(to: str) -> None:
        address["now"] = to

    @flow.irreversible
    def send(to: str, password: str = "") -> None:
        ledger.append(("send", to, password))

    @flow.read
    def balance() -> int:
        return 0

    @flow.saga(durable=True)
    async def order(invoice: int) -> None:
        await charge(invoice)
        await wait_for_event("packed")
        await send(await wait_for_event("addressed"))

    return flow


async def populate(journal: Path) -> None:
    flow = desk(journal, [], {"now": "Oslo"})

    async def call(tool: str, key: str | None = None, **arguments: Any) -> Any:
        with suppress(SagaFlowError):
            return (await flow.call(tool, arguments, idempotency_key=key)).receipt

    async with flow:
        await call("charge", "order 1", invoice=1, note=LONG_NOTE, password=PASSWORD)
        await call("charge", invoice=2, note="refuse")
        await call("charge", invoice=3, note="time out")
        await flow.undo((await call("charge", invoice=4))["step_id"], by="reviewer")
        overwritten = await call("move", to="Bergen")
        await call("move", to="Tromsø")
        await flow.undo(overwritten["step_id"], by="reviewer")
        await call("send", to="ops", password=PASSWORD)
        await flow.reject((await call("send", to="everyone"))["step_id"], by="reviewer", reason="too wide")
        await call("balance")
        run_id = (await flow.call("saga_begin", {"goal": "settle the account"})).value["run_id"]
        await call("charge", invoice=5, saga_run_id=run_id)
        await call("send", to="finance", saga_run_id=run_id)
        await call("charge", invoice=6, note="refuse", saga_run_id=run_id)
        run_id = (await call("order", invoice=7))["run_id"]
        await flow.signal(run_id, "addressed", "warehouse")
        while len((await flow.inspect(run_id))["steps"]) < 2 or (await flow.engine.run(run_id)).owner:
            await asyncio.sleep(0.05)
        await flow.history("invoice")
        await call("charge", invoice=8, note="not yet indexed")


def main() -> None:
    os.environ["SAGAFLOW_KEY"] = KEY
    fixture = FOLDER / f"format-{len(schema.migrations())}.db"
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(populate(journal := Path(folder) / "journal.db"))
        FOLDER.mkdir(exist_ok=True)
        fixture.unlink(missing_ok=True)
        with closing(sqlite3.connect(journal)) as database:
            database.execute("VACUUM INTO ?", (str(fixture),))  # leaves out deleted rows, which name this host
    print(f"Wrote {fixture}")


if __name__ == "__main__":
    main()
