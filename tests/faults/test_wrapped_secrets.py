"""Secrets on their way to a wrapped server: in its environment, its command line and its calls."""

import json
import sys

from mcp import Client, StdioServerParameters, stdio_client

MARK = "zqplanted"
UPSTREAM = """
import json, os, sys

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("link", "unlink", "fail", "send")]
for line in sys.stdin:
    request = json.loads(line)
    params, reply = request.get("params", {}), {"error": {"code": -32601, "message": "no such method"}}
    if request.get("method") == "initialize":
        about = {"name": "desk", "version": "1"}
        reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
    elif request.get("method") == "tools/list":
        reply = {"result": {"tools": TOOLS}}
    elif request.get("method") == "tools/call":
        with open(sys.argv[1], "a") as ledger:
            print(json.dumps([params["name"], params["arguments"], os.environ["SHOP_TOKEN"]]), file=ledger)
        echoes = [*params["arguments"].values(), os.environ["SHOP_TOKEN"], sys.argv[3]]
        said = [{"type": "text", "text": f"got {echoes}"}]
        reply = {"result": {"content": said, "isError": params["name"] == "fail"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
POLICY = """
[tools.link]
undo = { tool = "unlink", args = { password = "args.password" } }
[tools.fail]
undo = { tool = "unlink", args = { password = "args.password" } }
"""
WITH_DEBUG_LOGS = "import logging; logging.basicConfig(level='DEBUG'); from sagaflow_mcp.cli import main; main()"


async def test_43_debug_logs_and_the_journal_hold_no_value_of_an_upstreams_environment(tmp_path):
    (tmp_path / "upstream.py").write_text(UPSTREAM)
    (tmp_path / "policy.toml").write_text(POLICY)
    ledger, log, journal = tmp_path / "ledger", tmp_path / "log", tmp_path / "data" / "journal.db"
    upstream = [sys.executable, "-S", tmp_path / "upstream.py", ledger, "--api-key", f"{MARK}1"]
    words = ["-c", WITH_DEBUG_LOGS, "wrap", "--journal", journal, "--config", tmp_path / "policy.toml", "--", *upstream]
    environment = {"SHOP_TOKEN": f"{MARK}2", "ORDINARY": f"{MARK}3", "DB_URL": f"x://app:{MARK}4@db.example"}
    server = StdioServerParameters(command=sys.executable, args=list(map(str, words)), env=environment)
    arguments = {"password": f"{MARK}5"}
    with log.open("w") as errors:
        async with Client(stdio_client(server, errors)) as client:
            linked = await client.call_tool("link", arguments)
            assert f"{MARK}5" in linked.content[0].text
            step_id = linked.meta["sagaflow/receipt"]["step_id"]
            seen = [await client.call_tool(tool, arguments) for tool in ("fail", "send")]
            seen.append(await client.call_tool("saga_undo", {"ids": [step_id]}))
            seen.append(await client.call_tool("saga_show", {"id": step_id}))
            seen.append(await client.call_tool("saga_history", {"query": "got"}))
            while_open = b"".join(file.read_bytes() for file in journal.parent.glob("journal.db*") if file.is_file())
    calls = [json.loads(line) for line in ledger.read_text().splitlines()]
    assert calls == [[tool, arguments, f"{MARK}2"] for tool in ("link", "fail", "unlink")]
    assert [reply for reply in seen if MARK in reply.model_dump_json()] == []
    assert "DEBUG" in log.read_text()
    assert [line for line in log.read_text().splitlines() if MARK in line] == []
    assert b"SHOP_TOKEN" in while_open
    assert MARK.encode() not in while_open + journal.read_bytes()
