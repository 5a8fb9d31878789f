import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.simulation.history import STATES, Tally, simulate
from tests.simulation.mutants import MUTANTS

ROOT = Path(__file__).resolve().parents[2]
# A process that dies leaves coroutines that it never started.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def run_tool(name, *arguments):
    command = [sys.executable, ROOT / "tools" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def tally():
    return Tally().run(range(3000))


def test_no_history_breaks_a_promise(tally):
    assert tally.broken == {}, "see one with: python tools/simulate.py --trace SEED"
    assert tally.effects > tally.histories / 2


def test_every_state_is_reached(tally):
    assert tally.unreached == []


def test_a_run_that_reaches_too_little_fails():
    done = run_tool("simulate.py", "--count", "1")
    assert done.returncode == 1
    assert "NEVER REACHED" in done.stdout
    assert Tally().unreached == list(STATES)


def test_a_seed_replays_identically_whatever_ran_before():
    first = {seed: repr(simulate(seed).trace) for seed in range(150)}
    assert {seed: repr(simulate(seed).trace) for seed in reversed(first)} == first
    assert len(set(first.values())) == len(first)


def test_a_seed_replays_identically_in_another_process():
    seed = max(range(50), key=lambda seed: len(simulate(seed).trace))
    here = [" ".join(map(str, line)) for line in simulate(seed).trace]
    assert run_tool("simulate.py", "--trace", str(seed)).stdout.splitlines()[:-1] == here


def test_a_crashed_process_writes_and_sends_nothing_more():
    crashes = 0
    for seed in range(300):
        trace, dead = simulate(seed).trace, set()
        for earlier, (_, what, *details) in pairwise(trace):
            if what == "struck" and earlier[1:] == ("fault", "crash"):
                dead.add(details[0])
            assert what not in ("write", "request") or details[0] not in dead, seed
        crashes += len(dead)
    assert crashes > 20


def test_every_mutant_still_fits_the_engine():
    for mutant in MUTANTS:
        source = (ROOT / "sagaflow_mcp" / mutant.file).read_text(encoding="utf-8")
        compile(mutant.apply(source), mutant.file, "exec")


def test_removing_a_guard_breaks_a_promise():
    done = run_tool("mutate.py", "--only", "only a safe undo is retried")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "was undone twice" in done.stdout
