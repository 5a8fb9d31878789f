"""tools/replay.py, on small recordings of the same shape as the airline data."""

import json
import subprocess
import sys
from pathlib import Path

REPLAY = Path(__file__).parents[2] / "tools" / "replay.py"


def write(reservation, error=False):
    arguments = {"reservation_id": reservation}
    return {"tool": "cancel", "arguments": arguments, "result": "as recorded", "write": True, "error": error}


def replay(tmp_path, *conversations):
    data = tmp_path / "calls.jsonl"
    data.write_text("\n".join(json.dumps({"calls": calls}) for calls in conversations))
    return subprocess.run([sys.executable, REPLAY, data, "--json"], capture_output=True, text=True)


def test_the_guard_has_one_effect_where_the_baseline_has_two(tmp_path):
    done = replay(tmp_path, [write("AB12", error=True), write("AB12"), write("CD34")], [write("AB12")])
    assert done.returncode == 0, done.stderr
    rows = [(row["effects"], row["duplicates"], row["in history"]) for row in json.loads(done.stdout)]
    assert rows == [(3, 0, 3)] * 2 + [(6, 3, None)] * 2


def test_a_swallowed_write_fails_the_run(tmp_path):
    done = replay(tmp_path, [write("AB12"), write("AB12")])
    assert (done.returncode, json.loads(done.stdout)[0]["swallowed"]) == (1, 1)
