"""A server to run several copies of. Nothing in it knows about replicas: SAGAFLOW_JOURNAL does that."""

import os
from pathlib import Path

from sagaflow_mcp import SagaFlow

flow = SagaFlow("billing-desk")
LEDGER = Path(os.environ.get("LEDGER", "ledger.txt"))  # stands in for a payment provider


def provider(line: str) -> None:
    with LEDGER.open("a", encoding="utf-8") as ledger:
        ledger.write(f"{line}\n")


def refund(invoice: int) -> None:
    provider(f"refunded invoice {invoice}")


@flow.step(undo=refund)
def charge(invoice: int, cents: int) -> int:
    """Charge an invoice."""
    provider(f"charged invoice {invoice}")
    return invoice
