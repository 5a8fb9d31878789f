"""A small desk whose effects go to a ledger outside the journal, and ways to get at its storage."""

import asyncio
import inspect
import sqlite3
from contextlib import closing

from sagaflow_mcp import Limits, SagaFlow


class Desk:
    def __init__(self, journal, ledger=None, **limits):
        self.flow = flow = SagaFlow("desk", journal=journal, limits=Limits(**limits))
        self.ledger = [] if ledger is None else ledger
        self.during_effect = lambda: None

        async def refund(invoice):
            self.ledger.append(("refund", invoice))
            self.during_effect()

        @flow.step(undo=refund)
        async def charge(invoice: int, note: str = "", password: str = "") -> int:
            self.ledger.append(("charge", invoice))
            self.during_effect()
            return invoice

        @flow.irreversible
        async def send(to: str, password: str = "") -> None:
            self.ledger.append(("send", to, password))

        @flow.read
        async def balance() -> int:
            return len(self.ledger)

    async def charge(self, invoice, **more):
        return (await self.flow.call("charge", {"invoice": invoice, **more})).receipt

    async def statuses(self, query=None, **filters):
        return [step["status"] for step in (await self.flow.history(query, **filters))["steps"]]


async def eventually(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (await found if inspect.isawaitable(found := condition()) else found):
            await asyncio.sleep(0.02)


def assert_sound(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def run_sql(path, sql):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(sql).fetchall()
