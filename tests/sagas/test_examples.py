import runpy
import subprocess
import sys
from pathlib import Path

from starlette.testclient import TestClient

ROOT = Path(__file__).parents[2]


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=150)
    assert done.stderr == ""
    return done.stdout


def test_38_three_trips_end_as_they_should_and_a_killed_one_is_undone_at_the_next_start():
    booked = ["flight: ok", "hotel: ok"]
    undone = ["undo hotel: ok", "undo flight: ok"]
    failed, nothing = [*booked, "car: failed (sold out)"], ["result: compensated", "booked: {}"]
    everything = "booked: {'flight': 'LIS-OSL', 'hotel': 'Oslo, 3 nights', 'car': 'compact'}"
    assert [line.strip() for line in output_of("examples/trip.py").splitlines()] == [
        *("trip 1", *booked, "car: ok", "result: completed", everything),
        *("trip 2", *failed, *undone, *nothing),
        *("trip 3", *failed, "undo hotel: failed (timeout), retrying", *undone, *nothing),
        *("trip 4", *booked, "killed; starting again", *undone, "booked: {}"),
    ]


def test_the_invoice_chase():
    assert output_of("examples/invoice_chase.py").splitlines()[:5] == [
        "invoice 1: paid by card",
        "31 days and a restart later",
        "invoice 2: late fee added",
        "invoice 2: reminder sent",
        "invoice 2: chased",
    ]


def test_the_web_handler():
    example = runpy.run_path(str(ROOT / "examples" / "web_handler.py"))
    with TestClient(example["app"]) as client:

        def order(key, seat, cents):
            body = {"seat": seat, "cents": cents}
            return client.post("/orders", json=body, headers={"idempotency-key": key}).status_code

        assert [order("one", "1A", 5), order("one", "1A", 5), order("two", "1A", 5)] == [201, 200, 409]
        assert [order("three", "2B", 99_999), order("four", "2B", -1)] == [409, 422]
        assert client.post("/orders", content="{").status_code == 400
    assert (example["held"], example["charges"]) == ({"1A"}, [5])


def test_the_durable_benchmark_runs():
    said = output_of("tools/bench_durable.py", "--sleeping", "20", "--due", "10", "--rounds", "1")
    assert "20 sleeping runs add" in said and "10 due runs are all past their sleep" in said
