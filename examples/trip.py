"""A trip of three bookings that completes or undoes itself, even if its process is killed.

python examples/trip.py
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from sagaflow_mcp import Refused, Retry, SagaFlow


class Travel:
    """Three providers. Their bookings are in a file, so that they outlive a process."""

    def __init__(self, ledger: Path, sold_out: str = "", flaky: str = "") -> None:
        self.ledger, self.sold_out, self.flaky = ledger, sold_out, flaky

    def booked(self) -> dict[str, str]:
        return json.loads(self.ledger.read_text()) if self.ledger.exists() else {}

    async def book(self, kind: str, what: str) -> str:
        if kind == self.sold_out:
            print(f"  {kind}: failed (sold out)")
            raise Refused("sold out")
        self.ledger.write_text(json.dumps({**self.booked(), kind: what}))
        print(f"  {kind}: ok", flush=True)
        return kind

    async def cancel(self, kind: str) -> None:
        if kind == self.flaky:
            self.flaky = ""
            print(f"  undo {kind}: failed (timeout), retrying")
            raise TimeoutError
        self.ledger.write_text(json.dumps({name: what for name, what in self.booked().items() if name != kind}))
        print(f"  undo {kind}: ok")


async def go(folder: Path, number: int, *, die: bool = False, recover: bool = False, **trouble: str) -> None:
    flow = SagaFlow("travel", journal=folder / "journal.db")
    providers = Travel(folder / f"trip-{number}.json", **trouble)
    # Cancelling twice does no harm, so a cancellation is tried until it works.
    undo = {"undo": providers.cancel, "undo_retry_safe": True, "undo_retry": Retry(attempts=None)}
    travel = flow.actions(providers, book=undo)

    @flow.saga
    async def book_trip(city: str) -> None:
        await travel.book("flight", "LIS-OSL")
        await travel.book("hotel", f"{city}, 3 nights")
        if die:
            psutil.Process().kill()
        await travel.book("car", "compact")

    async with flow:  # takes up whatever a dead process left, and sees it through before leaving
        if not recover:
            attempt = await book_trip.attempt("Oslo")
            print(f"  result: {'completed' if attempt.ok else attempt.error.outcome}")
    print(f"  booked: {providers.booked()}")


def main(folder: Path) -> None:
    for number, trouble in enumerate([{}, {"sold_out": "car"}, {"sold_out": "car", "flaky": "hotel"}], 1):
        print(f"trip {number}")
        asyncio.run(go(folder, number, **trouble))
    print("trip 4", flush=True)
    subprocess.run([sys.executable, __file__, str(folder)], check=False)
    print("  killed; starting again")
    asyncio.run(go(folder, 4, recover=True))


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(go(Path(sys.argv[1]), 4, die=True))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
