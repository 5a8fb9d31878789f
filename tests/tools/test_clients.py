"""Clients that we did not write. .ci/install/clients.sh installs them."""

import json
import os
import subprocess

import pytest


def client(variable, home):
    if not (program := os.environ.get(variable)):
        pytest.skip(f"{variable} is not set: source .ci/install/clients.sh")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "CLAUDE_CONFIG_DIR": str(home),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }

    def run(*arguments):
        done = subprocess.run(
            [program, *arguments], env=environment, cwd=home, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_inspector_writes_sees_a_proposal_and_reads_history(served, scratch_home):
    inspector = client("SAGAFLOW_TEST_INSPECTOR", scratch_home)

    def call(tool, *arguments):
        printed = inspector(
            "--cli", *served.command, "--method", "tools/call", "--tool-name", tool, "--tool-arg", *arguments
        )
        return json.loads(printed)["structuredContent"]

    charge = call("charge", "invoice=4021", "cents=100")
    assert (charge["invoice"], charge["sagaflow"]["status"]) == (4021, "completed")
    assert call("send_email", "body=hello")["sagaflow"]["status"] == "proposed"
    [step] = call("saga_history", "query=what happened to invoice 4021?")["steps"]
    assert (step["step_id"], served.ledger) == (charge["sagaflow"]["step_id"], ["charge 4021"])


def test_claude_code_connects(served, scratch_home):
    claude = client("SAGAFLOW_TEST_CLAUDE", scratch_home)
    claude("mcp", "add", "desk", "--", *served.command)
    [line] = [line for line in claude("mcp", "list").splitlines() if line.startswith("desk:")]
    assert line.endswith("Connected")
