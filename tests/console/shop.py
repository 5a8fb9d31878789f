"""A small guarded server. Its effects go to files in a folder, so they are counted outside the journal."""

import json
import sys
from pathlib import Path

from sagaflow_mcp import SagaFlow, current_step


class Shop:
    def __init__(self, folder, journal, **options):
        self.folder = Path(folder)
        self.flow = flow = SagaFlow("shop", journal=journal, **options)

        def refund(receipt):
            self.note("refund", receipt["invoice"])

        def put_back(_):
            (self.folder / current_step().args["name"]).write_text(current_step().before)

        @flow.step(undo=refund, approve=lambda cents: cents > 50_000)
        async def charge(invoice: int, cents: int) -> dict[str, int]:
            self.note("charge", invoice, cents)
            if cents == 13:
                raise ConnectionError("the bank hung up")
            return {"invoice": invoice}

        @flow.step(undo=put_back, state=lambda name: (self.folder / name).read_text(), resource="file:{name}")
        def write_file(name: str, text: str) -> None:
            (self.folder / name).write_text(text)

        @flow.irreversible
        async def send_email(to: str, body: str, password: str = "") -> str:
            self.note("email", to, body, *filter(None, [password]))
            return "sent"

        @flow.saga
        async def bill(invoice: int) -> int:
            await charge(invoice, 5)
            await send_email("billing@example.com", f"Invoice {invoice}")
            return invoice

    def note(self, *effect):
        with (self.folder / "ledger").open("a") as ledger:
            print(json.dumps(effect), file=ledger)

    @property
    def effects(self):
        ledger = self.folder / "ledger"
        return [json.loads(line) for line in ledger.read_text().splitlines()] if ledger.exists() else []

    async def call(self, tool, /, **arguments):
        """The step's id."""
        return (await self.flow.call(tool, arguments)).step_id

    async def status(self, step_id):
        return (await self.flow.engine.step(step_id)).status


if __name__ == "__main__":
    folder, journal, *auth = sys.argv[1:]
    flow = Shop(folder, journal).flow
    flow.run("streamable-http", port=0, auth=auth[0]) if auth else flow.run()
