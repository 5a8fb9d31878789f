"""A decorated server's standard streams, as bytes on real pipes."""

import json
import signal
import subprocess
import sys
import time

import pytest

SERVER = """
import signal, subprocess, sys
from sagaflow_mcp import SagaFlow

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
flow = SagaFlow("noisy", journal=sys.argv[1])

@flow.step(undo=lambda: None)
def echo(text: str) -> str:
    print("from the tool", flush=True)
    subprocess.run([sys.executable, "-c", "import sys; print('the child read', len(sys.stdin.read()))"], check=True)
    return text

@flow.read
def name() -> str:
    return "caf\\udce9.txt"

@flow.step(undo=lambda: None)
def rename() -> list[str]:
    return [name()]

flow.run()
print("after serving")
"""
OPENING = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def send(server, ending=b"\n", **message):
    server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode() + ending)
    server.stdin.flush()


@pytest.fixture
def server(journal, tmp_path):
    (tmp_path / "noisy.py").write_text(SERVER)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, tmp_path / "noisy.py", journal], **pipes) as server:
        send(server, id=0, method="initialize", params=OPENING)
        assert json.loads(server.stdout.readline())["id"] == 0
        send(server, method="notifications/initialized")
        yield server
        server.kill()


@pytest.mark.parametrize("text", ["é\u2028😀", "é" * 1_000_000], ids=["short", "larger than a pipe"])
def test_only_answers_reach_the_client_until_it_leaves(server, text):
    server.stdin.write(b"\xff not a message\n")
    send(server, b"\r\n", id=1, method="tools/call", params={"name": "echo", "arguments": {"text": text}})
    answer = next(message for message in map(json.loads, server.stdout) if message.get("id") == 1)
    assert answer["result"]["structuredContent"]["result"] == text
    printed, logged = server.communicate()
    assert (server.returncode, printed.split()) == (0, [b"after", b"serving"])
    assert b"from the tool" in logged and b"the child read 0" in logged


def test_a_client_that_has_closed_its_end_may_take_its_time_to_read(server):
    send(server, id=1, method="tools/call", params={"name": "echo", "arguments": {"text": "x" * 1_000_000}})
    first = server.stdout.read(1)
    server.stdin.close()
    time.sleep(3)
    assert json.loads(first + server.stdout.readline())["result"]["structuredContent"]["result"] == "x" * 1_000_000
    assert server.wait(60) == 0


def test_a_client_that_stops_reading_and_leaves_does_not_keep_it_alive(server):
    send(server, id=1, method="tools/call", params={"name": "echo", "arguments": {"text": "x" * 1_000_000}})
    server.stdout.read(1)
    server.stdin.close()
    server.stdout.close()
    server.wait(60)
    assert b"Fatal Python error" not in server.stderr.read()


def test_a_file_name_that_is_not_unicode_does_not_stop_it(server):
    for number, (tool, wanted) in enumerate([("name", "caf?.txt"), *[("rename", ["caf?.txt"])] * 2], 1):
        send(server, id=number, method="tools/call", params={"name": tool, "arguments": {}})
        assert json.loads(server.stdout.readline())["result"]["structuredContent"]["result"] == wanted


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process")
def test_an_interrupt_ends_it_while_its_input_is_still_open(server):
    for _ in range(300):  # so that some are still on their way
        send(server, method="notifications/initialized")
    server.send_signal(signal.SIGINT)
    assert server.wait(60) == -signal.SIGINT
    assert b"Fatal Python error" not in server.stderr.read()
