"""A three-step saga, beside the peers and the bare sqlite3 floor."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict

from benchmarks.common import HERE, peers_python

PEERS, OWN_FLOORS = ["agent_saga", "safeact", "dbos"], ["own_sql", "straight_line"]
FLOORS = ["floor", *OWN_FLOORS]
TITLES = {
    "one": "One at a time",
    "many": "64 in flight",
    "fails": "Third step fails",
    "slow": "64 in flight, 2 ms added to each sync",
}
LABELS = {"floor": "bare sqlite3", "own_sql": "our SQL alone", "straight_line": "straight line", "dbos": "DBOS"}
SECONDS = 1.0


def turn(name, folder, workloads, environment=None):
    python = peers_python(folder) if name in PEERS else sys.executable
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        script = [HERE / f"{name}.py"] if name in OWN_FLOORS else [HERE / "contestants.py", name]
        command = [python, *script, scratch, str(SECONDS), *workloads]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment, cwd=scratch).stdout
    return json.loads(printed.splitlines()[-1])


def slow_disk(folder):
    if sys.platform != "linux" or not shutil.which("cc"):
        print("The slow disk needs Linux and a C compiler, so it is left out.")
        return None
    library = folder / "slow_sync.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "slow_sync.c"], check=True)
    return {**os.environ, "LD_PRELOAD": str(library)}


def run(options):
    samples = defaultdict(lambda: defaultdict(list))
    slow = slow_disk(options.folder)
    for _ in range(options.rounds):
        for name in ("sagaflow", *PEERS, *FLOORS):
            for workload, rate in turn(name, options.folder, ["one", "many", "fails"]).items():
                samples[workload][name].append(rate)
        for name in ("sagaflow", "agent_saga", *OWN_FLOORS) if slow else ():
            samples["slow"][name].append(turn(name, options.folder, ["many"], slow)["many"])
    rates = {work: {name: statistics.median(all) for name, all in by.items()} for work, by in samples.items()}
    for workload, by_name in rates.items():
        ours = by_name["sagaflow"]
        others = [f"{name} {rate:,.0f} ({ours / rate:.2f}x)" for name, rate in by_name.items() if name != "sagaflow"]
        print(f"{TITLES[workload]}: sagaflow {ours:,.0f} a second; {', '.join(others)}", flush=True)
    if options.chart:
        options.chart.write_text(chart(rates), encoding="utf-8")


def chart(rates):
    """Each workload's bars on its own scale, on a white card that reads in light and dark pages."""
    shapes, y = [], 14
    for workload, by_name in rates.items():
        shapes.append(f'<text x="16" y="{y + 14}" font-weight="600">{TITLES[workload]} (sagas a second)</text>')
        y += 24
        for name, rate in by_name.items():
            width = 400 * rate / max(by_name.values())
            colour = "#8b8b94" if name in PEERS else "#d4d4d8" if name in FLOORS else "#2563eb"
            label = LABELS.get(name, name.replace("_", "-"))
            shapes += [
                f'<text x="112" y="{y + 12}" text-anchor="end">{label}</text>',
                f'<rect x="120" y="{y}" width="{width:.0f}" height="15" rx="2" fill="{colour}"/>',
                f'<text x="{126 + width:.0f}" y="{y + 12}">{rate:,.0f}</text>',
            ]
            y += 20
        y += 10
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="590" height="{y}" font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" rx="8" fill="#fff"/>', *shapes, "</svg>\n"])
