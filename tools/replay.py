"""Play recorded airline conversations to a guarded and an unguarded MCP server, sending every write twice.

    python tools/replay.py [CALLS.jsonl]

Each line of the file is a conversation: {"calls": [{"tool", "arguments", "result", "write", "error"}, ...]}.
The servers answer as the recording did, and count effects in a ledger file that the journal knows nothing of.
The exit status is 1 unless the guarded server has exactly one effect for each recorded success.
"""

import argparse
import asyncio
import inspect
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters
from mcp.server import MCPServer, MethodMiddleware
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from rich.console import Console
from rich.table import Table

from sagaflow_mcp import SagaFlow

DEFAULT_DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "airline-calls.jsonl"
PLACE = "replay/place"  # request metadata: the conversation, and the call within it
PROVIDER_SECONDS = 0.01  # long enough that two calls sent together are in flight together


def load(data):
    return [json.loads(line)["calls"] for line in data.read_text(encoding="utf-8").splitlines() if line.strip()]


class ActorPerConversation(MethodMiddleware):
    flow = None

    async def on_call_tool(self, ctx, params, call_next):
        if self.flow is None:
            return await call_next(ctx, params)
        with self.flow.scope(actor=f"conversation-{ctx.meta[PLACE][0]}"):
            return await call_next(ctx, params)


def recorded_tool(conversations, parameters, ledger):
    async def tool(ctx: Context, **arguments: Any) -> str:
        conversation, position = ctx.request_context.meta[PLACE]
        call = conversations[conversation][position]
        if call["write"]:
            await asyncio.sleep(PROVIDER_SECONDS)
        if call["error"]:
            raise ToolError(call["result"])
        if call["write"]:
            with ledger.open("a") as file:
                file.write(f"{conversation} {position}\n")
        return call["result"]

    kind = inspect.Parameter.KEYWORD_ONLY
    declared = [inspect.Parameter(name, kind, default=None, annotation=Any) for name in sorted(parameters)]
    context = inspect.Parameter("ctx", kind, annotation=Context)
    tool.__signature__ = inspect.Signature([context, *declared], return_annotation=str)
    return tool


def serve(data, folder, guarded):
    conversations, actors = load(data), ActorPerConversation()
    server = MCPServer("airline", middleware=[actors], log_level="CRITICAL")
    flow = actors.flow = SagaFlow("airline", server=server, journal=folder / "journal.db") if guarded else None
    calls = [call for conversation in conversations for call in conversation]
    for name, is_write in {call["tool"]: call["write"] for call in calls}.items():
        parameters = {parameter for call in calls if call["tool"] == name for parameter in call["arguments"]}
        tool = recorded_tool(conversations, parameters, folder / "ledger")
        if flow is None:
            server.add_tool(tool, name=name)
        elif is_write:
            flow.irreversible(name=name, approve=False)(tool)
        else:
            flow.read(name=name)(tool)
    (flow or server).run()


async def send(client, call, place, together):
    def once():
        return client.call_tool(call["tool"], call["arguments"], meta={PLACE: place})

    if not call["write"]:
        return [await once()]
    return await asyncio.gather(once(), once()) if together else [await once(), await once()]


def as_recorded(reply, call):
    return reply.is_error == call["error"] and call["result"].rstrip(".") in reply.content[0].text


async def history_finds(client, call, place, step_id):
    search = {"query": call["arguments"].get("reservation_id") or call["arguments"]["user_id"]}
    while True:
        page = (await client.call_tool("saga_history", search, meta={PLACE: place})).structured_content
        if any((step["step_id"], step["status"]) == (step_id, "completed") for step in page["steps"]):
            return True
        if page["next_cursor"] is None:
            return False
        search["cursor"] = page["next_cursor"]


async def play(data, folder, *, guarded, together):
    ledger = folder / "ledger"
    ledger.touch()
    command = [__file__, str(data), "--serve", str(folder), *["--guarded"] * guarded]
    successes, wrong_answers, found = {}, 0, 0
    async with Client(StdioServerParameters(command=sys.executable, args=command)) as client:
        for conversation, calls in enumerate(load(data)):
            for position, call in enumerate(calls):
                replies = await send(client, call, (conversation, position), together)
                wrong_answers += sum(not as_recorded(reply, call) for reply in replies)
                if call["write"] and not call["error"]:
                    successes[conversation, position] = call, replies[0]
        for place, (call, reply) in successes.items() if guarded else ():
            found += await history_finds(client, call, place, reply.meta["sagaflow/receipt"]["step_id"])
    effects = Counter(tuple(map(int, line.split())) for line in ledger.read_text().splitlines())
    return {
        "successes": len(successes),
        "effects": effects.total(),
        "duplicates": (effects - Counter(successes.keys())).total(),
        "swallowed": len(successes.keys() - effects.keys()),
        "wrong answers": wrong_answers,
        "in history": found if guarded else None,
    }


def is_exact(row):
    return row["effects"] == row["successes"] == row["in history"] and not (row["swallowed"] or row["wrong answers"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, default=DEFAULT_DATA)
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--guarded", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.data, options.serve, options.guarded)
    try:
        conversations = load(options.data)
        writes = [call for calls in conversations for call in calls if call["write"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read conversations from {options.data}: {error!r}")
    if not writes:
        parser.error(f"{options.data} has no writes to replay")

    rows = []
    for server in ("guarded", "unguarded"):
        for sent in ("in sequence", "together"):
            with tempfile.TemporaryDirectory() as folder:
                playing = play(options.data, Path(folder), guarded=server == "guarded", together=sent == "together")
                rows.append({"server": server, "sent twice": sent, **asyncio.run(playing)})
    if options.json:
        print(json.dumps(rows))
    else:
        title = f"{len(conversations)} conversations, {sum(map(len, conversations))} calls, {len(writes)} writes"
        table = Table(*rows[0], title=title, box=None)
        for row in rows:
            table.add_row(*["-" if value is None else str(value) for value in row.values()])
        Console(width=120).print(table)
    return 0 if all(is_exact(row) for row in rows if row["server"] == "guarded") else 1


if __name__ == "__main__":
    sys.exit(main())
