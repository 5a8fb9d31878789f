"""A three-step saga on one PostgreSQL with synchronous commit, beside DBOS, in interleaved rounds.

    python tools/bench_postgres.py [--rounds 5] [--seconds 2] [--folder DIR] [--peers PYTHON]

It starts its own server on loopback. DBOS is installed in an environment of its own, kept in the folder.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import uuid
from collections import defaultdict
from pathlib import Path

from benchmarks.common import HERE, expect, peers_python
from benchmarks.sagas import TITLES
from servers import Postgres

WORKLOADS = ["one", "many", "fails"]


def turn(python, name, server, seconds):
    database = f"bench_{uuid.uuid4().hex}"
    server.sql(f"CREATE DATABASE {database}")
    with tempfile.TemporaryDirectory() as scratch:
        environment = {"BENCH_POSTGRES": f"{server.url.rpartition('/')[0]}/{database}", "SAGAFLOW_KEY": database}
        command = [python, HERE / "contestants.py", name, scratch, str(seconds), *WORKLOADS]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment, cwd=scratch).stdout
    expect(server.sql(f"SELECT pg_database_size('{database}') > pg_database_size('template1')"), [(True,)], "growth")
    server.sql(f"DROP DATABASE {database} WITH (FORCE)")
    return json.loads(printed.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "sagaflow-bench")
    parser.add_argument("--peers", type=Path, help="a Python that already has DBOS")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    pythons = {"sagaflow": sys.executable, "dbos": options.peers or peers_python(options.folder)}
    samples = defaultdict(list)
    with Postgres(fsync="on", synchronous_commit="on") as server:
        print("PostgreSQL", server.sql("SHOW server_version")[0][0], flush=True)
        for _ in range(options.rounds):
            for name, python in pythons.items():
                for workload, rate in turn(python, name, server, options.seconds).items():
                    samples[workload, name].append(rate)
    for workload in WORKLOADS:
        ours, theirs = (statistics.median(samples[workload, name]) for name in pythons)
        print(f"{TITLES[workload]}: sagaflow {ours:,.0f} a second; dbos {theirs:,.0f} ({ours / theirs:.2f}x)")


if __name__ == "__main__":
    main()
