"""A server whose effects are files in DESK_DIR, with a ledger of them outside the journal."""

import os
from pathlib import Path

from sagaflow_mcp import Refused, SagaFlow, current_step

flow = SagaFlow("desk")
print("a stray line that must not reach the protocol")


def place(name):
    return Path(os.environ.get("DESK_DIR", "fallback")) / name


def record(line):
    place("ledger").parent.mkdir(exist_ok=True)
    with place("ledger").open("a", encoding="utf-8") as ledger:
        ledger.write(f"{line}\n")


def read_note(name: str) -> str | None:
    return place(name).read_text("utf-8") if place(name).exists() else None


def put_back(_) -> None:
    step = current_step()
    record(f"put back {step.args['name']}")
    if step.before is None:
        place(step.args["name"]).unlink()
    else:
        place(step.args["name"]).write_text(step.before, "utf-8")


@flow.step(undo=put_back, state=read_note, resource="note:{name}", approve=lambda name: name == "law")
def write_note(name: str, text: str) -> None:
    record(f"write {name}")
    place(name).write_text(text, "utf-8")


@flow.step(undo=lambda invoice: record(f"refund {invoice}"))
def charge(invoice: int, cents: int, password: str = "") -> int:
    record(f"charge {invoice}")
    if cents < 0:
        raise ConnectionError("the bank hung up")
    return invoice


@flow.irreversible
def send_email(to: str, body: str = "", copies: int = 1) -> str:
    if to == "nobody":
        raise Refused("no such address")
    record(f"email {to} x{copies}")
    if to == "crash":
        os._exit(1)
    return "sent"


@flow.read
def look() -> str:
    return "nothing"


flow.run()
