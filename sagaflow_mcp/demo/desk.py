"""The demo's server: python -m sagaflow_mcp.demo.desk FOLDER."""

import os
import sys
import time
from pathlib import Path

from pydantic import BaseModel

from sagaflow_mcp import Refused, SagaFlow, current_step
from sagaflow_mcp.demo.books import Books

_SLOW_BANK_SECONDS = 60


class Payment(BaseModel):
    invoice: int
    cents: int


def serve(folder: Path) -> None:
    flow, books = SagaFlow("refund-desk", journal=folder / "journal.db"), Books(folder)

    def pay(invoice: int, cents: int) -> None:
        """Like a bank that keeps the caller's reference, but does not refuse one that it has seen."""
        reference = current_step().idempotency_key
        books.column("INSERT INTO payment (invoice, cents, reference) VALUES (?, ?, ?)", invoice, cents, reference)

    def refund(payment: Payment) -> None:
        pay(payment.invoice, -payment.cents)

    def find_payment(invoice: int, cents: int) -> Payment:
        if not books.column("SELECT id FROM payment WHERE reference = ?", current_step().idempotency_key):
            raise Refused("the bank has no such payment")
        return Payment(invoice=invoice, cents=cents)

    @flow.step(undo=refund, check=find_payment)
    def charge(invoice: int, cents: int) -> Payment:
        """Charge the card on an invoice."""
        [card] = books.column("SELECT card FROM invoice WHERE id = ?", invoice)
        if card == "expired":
            raise Refused("the card has expired")
        pay(invoice, cents)
        if card == "slow":
            time.sleep(_SLOW_BANK_SECONDS)
        return Payment(invoice=invoice, cents=cents)

    @flow.irreversible
    def send_email(to: str, body: str) -> str:
        """Email a customer."""
        books.column("INSERT INTO email VALUES (?, ?)", to, body)
        return "sent"

    books.column("INSERT INTO process VALUES (?)", os.getpid())
    flow.run()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
