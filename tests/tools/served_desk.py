"""A desk for a process of its own: served_desk.py JOURNAL LEDGER [PORT]. Its ledger is a file of lines."""

import os
import sys
from pathlib import Path

from pydantic import BaseModel

from sagaflow_mcp import Refused, SagaFlow

flow = SagaFlow("desk", journal=sys.argv[1])
ledger = Path(sys.argv[2])


class Charge(BaseModel):
    invoice: int


def note(line):
    """Does the effect. A file named after it, beside the ledger, ends the process just before or after."""
    crash_if(f"before {line}")
    with ledger.open("a") as file:
        file.write(line + "\n")
    crash_if(f"after {line}")


def crash_if(moment):
    if (marker := ledger.with_name(moment)).exists():
        marker.unlink()
        os._exit(9)


def refund(made: Charge):
    note(f"refund {made.invoice}")


def find_charge(invoice):
    if f"checked {invoice}" not in ledger.read_text().splitlines():
        raise Refused("no such charge")
    return Charge(invoice=invoice)


@flow.step(undo=refund)
def charge(invoice: int, cents: int) -> Charge:
    if cents <= 0:
        raise Refused("nothing to charge")
    note(f"charge {invoice}")
    return Charge(invoice=invoice)


@flow.step(undo=refund, check=find_charge)
def checked_charge(invoice: int) -> Charge:
    note(f"checked {invoice}")
    return Charge(invoice=invoice)


@flow.step(undo=lambda: None, idempotent=True)
def set_plan(plan: str) -> None:
    note(f"plan {plan}")


@flow.irreversible
def send_email(body: str) -> str:
    note(f"email {body}")
    return "sent"


if len(sys.argv) > 3:
    flow.run("streamable-http", host="127.0.0.1", port=int(sys.argv[3]))
else:
    flow.run()
