"""The same two tools, on a bare SDK server or guarded. Run as: desk.py bare|floor:FILE|JOURNAL [PORT]"""

import sys

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

charges = []


async def charge(invoice: int, cents: int, note: str = "") -> int:
    charges.append(invoice)
    return invoice  # a count would in time be the rare number that the searches look for


async def count(invoice: int) -> int:
    return len(charges)


async def refund(receipt: int) -> None:
    charges.pop()


def between_commits(path):
    """The floor under a guarded write: one synced row before the effect and one synced update after it."""
    import sqlite3  # here, so that the bare server's start does not pay for it

    db = sqlite3.connect(path, isolation_level=None)
    db.executescript(
        """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
        CREATE TABLE step (invoice INTEGER, cents INTEGER, note TEXT, result INTEGER);"""
    )

    async def recorded(invoice: int, cents: int, note: str = "") -> int:
        row = db.execute("INSERT INTO step VALUES (?, ?, ?, NULL)", (invoice, cents, note)).lastrowid
        result = await charge(invoice, cents, note)
        db.execute("UPDATE step SET result = ? WHERE rowid = ?", (result, row))
        return result

    return recorded


kind, _, floor_file = sys.argv[1].partition(":")
if kind in ("bare", "floor"):
    server = MCPServer("desk", log_level="WARNING")
    server.add_tool(between_commits(floor_file) if floor_file else charge, name="charge")
    server.add_tool(count, annotations=ToolAnnotations(read_only_hint=True))
else:
    from sagaflow_mcp import SagaFlow

    server = SagaFlow("desk", journal=sys.argv[1], server=MCPServer("desk", log_level="WARNING"))
    server.step(undo=refund)(charge)
    server.read(count)

if sys.argv[2:]:
    server.run("streamable-http", port=int(sys.argv[2]))
else:
    server.run()
