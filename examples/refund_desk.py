"""A refund desk to copy and change. It keeps its books in refund_desk.db, beside this file.

Connect it to Claude Code, with absolute paths and the Python that has sagaflow-mcp:

    claude mcp add refund-desk -- /path/to/python /path/to/refund_desk.py

Ask: "Refund 20 dollars of invoice 4021 and email the customer." Then, in a terminal:

    sagaflow-mcp pending
    sagaflow-mcp approve STEP_ID
    sagaflow-mcp log invoice 4021
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import BaseModel, PositiveInt

from sagaflow_mcp import Refused, SagaFlow, current_step

flow = SagaFlow("refund-desk")

TABLES = """
CREATE TABLE IF NOT EXISTS invoice (id INTEGER PRIMARY KEY, cents INTEGER, email TEXT, address TEXT);
CREATE TABLE IF NOT EXISTS refund (id TEXT PRIMARY KEY, invoice INTEGER, cents INTEGER);
CREATE TABLE IF NOT EXISTS sent_email (recipient TEXT, body TEXT);
INSERT OR IGNORE INTO invoice VALUES
    (4021, 4900, 'first@example.com', '1 First Street'), (4022, 120000, 'second@example.com', '2 Second Street');
"""


class Invoice(BaseModel):
    id: int
    cents: int
    refunded_cents: int
    email: str
    address: str


class Refund(BaseModel):
    id: str
    invoice: int
    cents: int


@contextmanager
def books() -> Iterator[sqlite3.Connection]:
    """One transaction."""
    with closing(sqlite3.connect(Path(__file__).with_suffix(".db"), timeout=30)) as database, database:
        database.row_factory = sqlite3.Row
        database.executescript(TABLES)
        yield database


@flow.read
def get_invoice(invoice: int) -> Invoice:
    """An invoice, and how much of it has been refunded."""
    with books() as database:
        row = database.execute(
            "SELECT *, (SELECT coalesce(sum(cents), 0) FROM refund WHERE invoice = :id) AS refunded_cents "
            "FROM invoice WHERE id = :id",
            {"id": invoice},
        ).fetchone()
    if row is None:
        raise Refused(f"there is no invoice {invoice}")  # Refused means that nothing changed
    return Invoice(**row)


def cancel_refund(refund: Refund) -> None:
    with books() as database:
        database.execute("DELETE FROM refund WHERE id = ?", [refund.id])


def find_refund() -> Refund:
    """After a crash, says whether the refund was made."""
    with books() as database:
        row = database.execute("SELECT * FROM refund WHERE id = ?", [current_step().idempotency_key]).fetchone()
    if row is None:
        raise Refused("the refund was not made")
    return Refund(**row)


@flow.step(
    undo=cancel_refund,
    undo_retry_safe=True,
    check=find_refund,
    resource="refunds:{invoice}",  # refunds of one invoice take turns, so that the sum below holds
    approve=lambda cents: cents > 50_000,
)
def issue_refund(invoice: int, cents: PositiveInt) -> Refund:
    """Refund some or all of an invoice."""
    found = get_invoice(invoice)
    if cents > (left := found.cents - found.refunded_cents):
        raise Refused(f"only {left} cents of invoice {invoice} are left to refund")
    refund = Refund(id=current_step().idempotency_key, invoice=invoice, cents=cents)
    with books() as database:
        database.execute("INSERT INTO refund VALUES (:id, :invoice, :cents)", refund.model_dump())
    return refund


def read_address(invoice: int) -> str:
    return get_invoice(invoice).address


def put_address_back() -> None:
    step = current_step()
    set_address(step.args["invoice"], step.before)


@flow.step(undo=put_address_back, state=read_address, resource="address:{invoice}", idempotent=True)
def set_address(invoice: int, address: str) -> None:
    """Change an invoice's billing address."""
    with books() as database:
        database.execute("UPDATE invoice SET address = ? WHERE id = ?", [address, invoice])


@flow.irreversible(preview=lambda invoice, body: f"To: {get_invoice(invoice).email}\n\n{body}")
def send_email(invoice: int, body: str) -> str:
    """Email an invoice's customer."""
    recipient = get_invoice(invoice).email
    with books() as database:  # a real desk would call its mail provider here
        database.execute("INSERT INTO sent_email VALUES (?, ?)", [recipient, body])
    return f"sent to {recipient}"


if __name__ == "__main__":
    flow.run()
