"""What the benchmarks share: interleaved rounds, and an environment for the peers."""

import asyncio
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path

PEERS = ["agent-saga==2.3.11", "safeact==0.0.2", "dbos==3.9.0"]
HERE = Path(__file__).parent


def peers_python(folder):
    home = folder / "peers"
    python = home / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    if not (home / "installed").exists():
        venv.create(home, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS], check=True)
        (home / "installed").touch()
    return python


async def interleaved(rounds, **measures):
    """The median of each measure, taken in turn so that drift in the machine falls on all alike."""
    samples = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            samples[name].append(await measure())
    return {name: statistics.median(values) for name, values in samples.items()}


async def seconds_each(call, count=1):
    started = time.perf_counter()
    for _ in range(count):
        await call()
    return (time.perf_counter() - started) / count


async def command_seconds(*command):
    return await seconds_each(lambda: asyncio.to_thread(subprocess.run, command, check=True, capture_output=True))


def compare(label, ours, base, base_name):
    print(f"{label:44} {ours * 1000:9.2f} ms  {base_name} {base * 1000:9.2f} ms  {ours / base:5.2f}x", flush=True)


def expect(actual, wanted, what):
    if actual != wanted:
        raise SystemExit(f"{what}: expected {wanted}, found {actual}")
