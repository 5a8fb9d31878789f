"""SIGKILL of real servers. The tool does the killing, because a process with threads, as pytest's is, must not fork."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="servers are forked, and this system has no fork")
TOOL = Path(__file__).resolve().parents[2] / "tools" / "kill.py"
FORWARD = {"step-started", "before-effect", "after-effect", "step-completed", "run-closed"}
BACKWARD = {"step-undoing", "before-reversal", "after-reversal", "step-undone", "run-closed"}


def kill(*arguments):
    done = subprocess.run([sys.executable, TOOL, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("scenarios", "points"),
    [
        ("call/", FORWARD),
        ("approval/", FORWARD | {"step-proposed"}),
        ("undo/", BACKWARD),
        ("inline/checked", FORWARD),
        ("inline-unwinding/plain", FORWARD | BACKWARD),
        ("durable/keyed", FORWARD),
        ("durable-unwinding/keyed", FORWARD | BACKWARD),
        ("proxy-call/", FORWARD),
        ("proxy-undo/", BACKWARD),
    ],
)
def test_a_kill_at_each_named_point_breaks_no_promise(scenarios, points):
    rows = re.findall(r"^ *(\d+)  \S+: (.*)$", kill("--named", "--only", scenarios), re.MULTILINE)
    assert rows
    for kills, passed in rows:
        assert points <= set(passed.split())
        assert int(kills) >= len(points)


def test_kills_at_random_moments_break_no_promise():
    assert re.search(r"^4[01] kills .* 0 broke a promise", kill("--first", "1", "--count", "40"), re.MULTILINE)
