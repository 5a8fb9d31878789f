"""The same two tools, on a bare SDK server or guarded. Run as: desk.py bare|JOURNAL [PORT]"""

import sys

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

charges = []


async def charge(invoice: int, cents: int, note: str = "") -> int:
    charges.append(invoice)
    return len(charges)


async def count(invoice: int) -> int:
    return len(charges)


async def refund(receipt: int) -> None:
    charges.pop()


if sys.argv[1] == "bare":
    server = MCPServer("desk", log_level="WARNING")
    server.add_tool(charge)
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
