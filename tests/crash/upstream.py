"""The server behind the proxy. It speaks JSON-RPC by hand, so that it starts in a moment."""

import json
import sqlite3
import sys
from contextlib import closing

from ledger import Ledger

FOLDER = sys.argv[1]
ITEM = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = ["pay_plain", "pay_checked", "send_plain", "refund", "count"]


def step_in_flight(status):
    """The proxy tells its upstream no ids. A write that the journal does not show gets none."""
    with closing(sqlite3.connect(f"{FOLDER}/journal.db", timeout=60)) as journal:
        sql = "SELECT coalesce(max(id), 'unrecorded') FROM saga_step WHERE status = ?"
        return journal.execute(sql, [status]).fetchone()[0]


def call(name, item):
    ledger = Ledger(FOLDER)
    if name == "count":
        return {"count": ledger.standing().count(item)}
    kind, status = ("reversal", "undoing") if name == "refund" else ("effect", "started")
    return {"id": ledger.apply(kind, step_in_flight(status), item, honours_key=False)}


def answer(method, params):
    if method == "initialize":
        about = {"name": "upstream", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
    if method == "tools/list":
        return {"result": {"tools": [{"name": name, "inputSchema": ITEM} for name in TOOLS]}}
    if method == "tools/call":
        value = call(params["name"], params["arguments"]["item"])
        return {"result": {"content": [{"type": "text", "text": json.dumps(value)}], "structuredContent": value}}
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    held_for_life = Ledger(FOLDER).hold()
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = {"jsonrpc": "2.0", "id": request["id"], **answer(request["method"], request.get("params"))}
            try:
                print(json.dumps(reply), flush=True)
            except BrokenPipeError:
                sys.stdout = None
                break
