"""The server that replicas and workers run. Its effects go to a ledger file, outside the journal.

While a file `hold-NAME` exists, the first process to reach NAME stays there, and writes its pid to `held-NAME`.
"""

import asyncio
import os
from pathlib import Path

from sagaflow_mcp import Refused, SagaFlow, current_step, sleep

FOLDER = Path(os.environ["REPLICA_FOLDER"])
flow = SagaFlow("desk")


def note(line):
    with open(FOLDER / "ledger", "a") as ledger:
        ledger.write(f"{line} {current_step().idempotency_key} {os.getpid()}\n")


async def reach(name):
    if (FOLDER / f"hold-{name}").exists() and not (FOLDER / f"held-{name}").exists():
        (FOLDER / f"held-{name}").write_text(str(os.getpid()))
        while (FOLDER / f"hold-{name}").exists():
            await asyncio.sleep(0.05)


async def cancel(item: str) -> None:
    note(f"-{item}")
    await reach(f"undone-{item}")


@flow.step(undo=cancel)
async def book(item: str) -> str:
    if item == "sold-out":
        raise Refused("it is sold out")
    await reach(f"before-{item}")
    note(f"+{item}")
    await reach(f"after-{item}")
    return item


def look_up(item: str) -> str:
    if not any(line.startswith(f"+{item} ") for line in (FOLDER / "ledger").read_text().splitlines()):
        raise Refused("it was never booked")
    return item


@flow.step(undo=cancel, check=look_up)
async def book_checked(item: str) -> str:
    return await book(item)


@flow.saga(durable=True)
async def trip(items: list[str]) -> list[str]:
    await sleep("a moment", 0.2)
    return [await (book_checked if item.startswith("checked") else book)(item) for item in items]
