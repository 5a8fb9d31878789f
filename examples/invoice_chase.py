"""A durable saga that waits weeks for a payment, across restarts. A test clock makes the weeks pass.

python examples/invoice_chase.py
"""

import asyncio
import tempfile
from datetime import timedelta
from pathlib import Path

from sagaflow_mcp import SagaFlow, wait_for_event
from sagaflow_mcp.testing import ManualClock, MemorySink


def start_server(journal: Path, clock: ManualClock, sink: MemorySink):
    flow = SagaFlow("billing", journal=journal, clock=clock, sink=sink)

    async def waive_fee(invoice: int) -> None:
        print(f"invoice {invoice}: late fee waived")

    @flow.step(undo=waive_fee)
    async def add_late_fee(invoice: int) -> int:
        print(f"invoice {invoice}: late fee added")
        return invoice

    @flow.irreversible
    async def send_reminder(invoice: int) -> None:
        print(f"invoice {invoice}: reminder sent")

    @flow.saga(durable=True, idempotent=True)
    async def chase(invoice: int) -> str:
        try:
            payment = await wait_for_event("paid", timeout=timedelta(days=30))
        except TimeoutError:
            await add_late_fee(invoice)
            await send_reminder(invoice)  # the run parks here until a person decides
            return "chased"
        return f"paid by {payment['method']}"

    return flow, chase


async def main(journal: Path) -> None:
    clock, sink = ManualClock(), MemorySink()
    flow, chase = start_server(journal, clock, sink)
    async with flow:
        prompt, late = await chase.start_all([{"invoice": 1}, {"invoice": 2}])
        await flow.signal(prompt.run_id, "paid", {"method": "card"})
        print(f"invoice 1: {await prompt.result()}")

    print("31 days and a restart later")
    clock.advance(days=31)
    flow, chase = start_server(journal, clock, sink)
    async with flow:
        proposal = await sink.wait_for("saga.proposed")
        await flow.approve(proposal.data["step_id"], by="reviewer")
        print(f"invoice 2: {await chase.handle(late.run_id).result()}")
        print(await flow.explain(late.run_id))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch) / "journal.db"))
