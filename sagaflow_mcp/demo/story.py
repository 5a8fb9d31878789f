"""The demo's five scenes. Each prints what the server answered, and checks it against the desk's books."""

import asyncio
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sagaflow_mcp import SagaFlow
from sagaflow_mcp.demo.books import Books
from sagaflow_mcp.server.client import Connection, NoAnswer, ToolReply, connect

_PATIENCE_SECONDS = 60


class Story:
    def __init__(self, folder: Path) -> None:
        self.folder, self.books = folder, Books(folder)
        self.console = Console(markup=False, highlight=False)
        self.surprises = 0

    async def tell(self) -> None:
        self.console.print("Starting a refund desk as an MCP server. A scripted agent uses it over stdio.")
        self.books.create()
        command = [sys.executable, "-m", "sagaflow_mcp.demo.desk", str(self.folder)]
        async with connect(command) as desk:
            await self.retry(desk)
            await self.unwind(desk)
            await self.crash(desk)
        async with connect(command) as desk:
            await self.recover(desk)
            await self.approve(desk)
            await self.recall(desk)

    def scene(self, title: str) -> None:
        self.console.print(f"\n{title}", style="bold")

    def say(self, who: str, what: str, style: str = "") -> None:
        line = Table.grid()
        line.add_column(width=11, no_wrap=True)
        line.add_column(overflow="fold")
        line.add_row(Text(f"   {who}", "dim"), Text(what, style))
        self.console.print(line)

    def check(self, what: str, found: object, expected: object) -> None:
        if found == expected:
            self.say("books", f"{what}: {found}", "green")
        else:
            self.surprises += 1
            self.say("WRONG", f"{what}: {found}, but it should be {expected}", "bold red")

    def check_payments(self, invoice: int, expected: list[int]) -> None:
        self.check(f"payments on invoice {invoice}", self.books.payments(invoice), expected)

    async def call(self, desk: Connection, tool: str, /, **arguments: Any) -> ToolReply:
        shown = ", ".join(f"{name}={value!r}" for name, value in arguments.items() if name != "saga_run_id")
        self.say("agent", f"{tool}({shown})", "cyan")
        reply = await desk.call(tool, **arguments)
        receipt = reply.receipt
        if "code" in receipt:
            self.say("desk", reply.text)
        elif receipt:
            replayed = ", replayed: the earlier result, and nothing ran again" if receipt["replayed"] else ""
            waiting = ": not done, and waiting for a person" if receipt["status"] == "proposed" else ""
            self.say("desk", f"{receipt['status']}{replayed}{waiting}")
        return reply

    async def retry(self, desk: Connection) -> None:
        self.scene("1. A retry is answered once")
        for _ in range(2):
            await self.call(desk, "charge", invoice=4021, cents=4900)
        self.check_payments(4021, [4900])

    async def unwind(self, desk: Connection) -> None:
        self.scene("2. A saga unwinds when one of its steps fails")
        run_id = (await self.call(desk, "saga_begin", goal="Collect two overdue invoices")).data["run_id"]
        await self.call(desk, "charge", invoice=4022, cents=1500, saga_run_id=run_id)
        await self.call(desk, "charge", invoice=4023, cents=2500, saga_run_id=run_id)
        self.check_payments(4022, [1500, -1500])

    async def crash(self, desk: Connection) -> None:
        self.scene("3. kill -9 in the middle of a charge does not charge twice")
        charging = asyncio.create_task(self.call(desk, "charge", invoice=4024, cents=9900))
        await _until(lambda: self.books.payments(4024))
        [pid] = self.books.column("SELECT pid FROM process")
        psutil.Process(pid).kill()
        self.say("crash", f"kill -9 {pid}: the bank has the money, and the desk has not recorded that", "yellow")
        try:
            await charging
        except NoAnswer:
            self.say("agent", "got no answer, so it starts the desk again and retries", "cyan")

    async def recover(self, desk: Connection) -> None:
        await self.call(desk, "charge", invoice=4024, cents=9900)
        self.check_payments(4024, [9900])

    async def approve(self, desk: Connection) -> None:
        self.scene("4. An email waits for a person")
        body = "Invoice 4021 is paid."
        held = await self.call(desk, "send_email", to="customer@example.com", body=body)
        self.check("emails sent", self.books.emails(), [])
        self.say("person", f"approves, as with: sagaflow-mcp approve {held.receipt['step_id']}", "yellow")
        async with SagaFlow("reviewer", journal=self.folder / "journal.db") as reviewer:
            await reviewer.approve(held.receipt["step_id"], by="reviewer")
            await _until(self.books.emails)
        await self.call(desk, "send_email", to="customer@example.com", body=body)
        self.check("emails sent", self.books.emails(), [body])

    async def recall(self, desk: Connection) -> None:
        self.scene("5. The journal answers, across the restart")
        steps = (await self.call(desk, "saga_history", query="what happened to invoice 4021?")).data["steps"]
        for step in steps:
            self.say("desk", f"{step['tool']} {step['status']}: {step['summary']}")
        self.check("effects that name invoice 4021", len(self.books.payments(4021) + self.books.emails()), len(steps))


async def _until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.02)


def run() -> bool:
    """Whether everything went as the demo says that it does."""
    with tempfile.TemporaryDirectory(prefix="sagaflow-demo-") as folder:
        story = Story(Path(folder))
        asyncio.run(story.tell())
    return not story.surprises
