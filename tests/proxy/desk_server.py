"""A legacy-era ticket desk with no SDK: `desk_server.py LEDGER [FLAG...]`. Every effect is a line in LEDGER."""

import json
import os
import queue
import shutil
import subprocess
import sys
import threading
import time

LEDGER, FLAGS = sys.argv[1], sys.argv[2:]
TEXT, NUMBER = {"type": "string"}, {"type": "number"}
replies, writing, client = queue.Queue(), threading.Lock(), {}


def tool(name, required=(), reads=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "inputSchema": schema, "annotations": {"readOnlyHint": reads}}


def opener():
    extras = {"cents": NUMBER, "urgent": {"type": "boolean", "default": False}, "fault": TEXT, "password": TEXT}
    found = tool("open_ticket", ["title"], title={"$ref": "#/definitions/title"}, **extras)
    found["inputSchema"] |= {"definitions": {"title": TEXT}}
    found["inputSchema"]["properties"]["note"] = {"type": ["string", "null"]}
    found["outputSchema"] = {"type": "object", "properties": {"id": {"$ref": "#/$defs/id"}}, "$defs": {"id": TEXT}}
    return found


TOOLS = [
    opener(),
    tool("close_ticket", ["id"], id=TEXT),
    tool("send_mail", ["to"], to=TEXT, copies={**NUMBER, "default": 2}),
    tool("confirm"),
    tool("draw"),
    tool("remove", path=TEXT),
    tool("look", reads=True, path=TEXT),
    tool("grow", reads=True),
    tool("list_tickets", reads=True),
    tool("about", reads=True),
    tool("wait", reads=True, label=TEXT),
    *[tool("saga_undo")] * ("clash" in FLAGS),
]


def send(**message):
    with writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def record(**entry):
    with open(LEDGER, "a") as ledger:
        ledger.write(json.dumps(entry) + "\n")


def entries():
    with open(LEDGER, "a+") as ledger:
        ledger.seek(0)
        return [json.loads(line) for line in ledger]


def say(value, **more):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}], **more}


def open_ticket(fault="", **arguments):
    if fault == "refuse":
        return say("No such queue", isError=True)
    if fault == "fail early":
        return say(f"Database error {os.environ.get('DESK_API_KEY')}", isError=True)
    if fault == "die early":
        os._exit(1)
    if fault == "slow":
        record(began=True)
        while not os.path.exists(f"{LEDGER}.go"):
            time.sleep(0.02)
    record(opened=arguments["title"], arguments=arguments)
    if fault == "die late":
        os._exit(1)
    if fault == "fail late":
        return say("Database error", isError=True)
    return say({"id": arguments["title"]}, structuredContent={"id": arguments["title"]})


def call(request_id, name, arguments):
    if name == "open_ticket":
        return open_ticket(**arguments)
    if name == "list_tickets":
        tickets = set()
        for entry in entries():
            tickets = (tickets | {entry.get("opened")}) - {entry.get("closed"), None}
        return say(sorted(tickets))
    if name == "look":
        return say("Found") if "sees" in FLAGS else say("No such file", isError=True)
    if name == "remove":
        (shutil.rmtree if os.path.isdir(arguments["path"]) else os.unlink)(arguments["path"])
    if name == "about":
        return say({"pid": os.getpid(), "helpers": helpers, "env": dict(os.environ), "client": client})
    if name == "wait":
        return record(waiting=arguments["label"], request=request_id)
    if name == "confirm":
        schema = {"type": "object", "properties": {"name": TEXT}}
        send(id="question", method="elicitation/create", params={"message": "Who?", "requestedSchema": schema})
        if "error" in (reply := replies.get()):
            return say(reply["error"]["message"], isError=True)
        record(confirmed=reply["result"]["content"]["name"])
    elif name == "draw":
        image = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}
        return {
            "content": [image, {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}, *say("x")["content"]]
        }
    elif name == "grow":
        TOOLS.append(tool("wipe", reads=True))
        TOOLS[1] = tool("close_ticket", ["number"], number=NUMBER)
        send(method="notifications/tools/list_changed")
    else:
        record(**{"closed" if name == "close_ticket" else name: arguments.get("id", arguments)})
    return say("done")


def answer(request):
    method, params = request["method"], request.get("params", {})
    if method == "initialize":
        client.update(params["capabilities"])
        about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "desk", "version": "1"}}
        send(id=request["id"], result={**about, "capabilities": {"tools": {}}, "instructions": "Be brief."})
    elif method == "tools/list":
        page = {"tools": TOOLS[3:]} if params.get("cursor") else {"tools": TOOLS[:3], "nextCursor": "more"}
        send(id=request["id"], result=page)
    elif method == "tools/call":
        if result := call(request["id"], params["name"], params.get("arguments", {})):
            send(id=request["id"], result=result)
    elif method == "notifications/cancelled":
        record(cancelled=params["requestId"])
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})


STUBBORN = [sys.executable, "-Sc", "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(120)"]
detached = [False, True] if "helpers" in FLAGS else []
helpers = [subprocess.Popen(STUBBORN, start_new_session=one).pid for one in detached]
for line in sys.stdin:
    message = json.loads(line)
    threading.Thread(target=answer if "method" in message else replies.put, args=(message,), daemon=True).start()
if "linger" in FLAGS:
    time.sleep(120)
