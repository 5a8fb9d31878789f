"""Check the simulation itself: take each guard out of a copy of the engine, and see a promise break."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.simulation.mutants import MUTANTS  # noqa: E402


def first_broken(copy: Path, count: int) -> str | None:
    """The first promise that breaks in the copy. An engine that cannot even run shows nothing."""
    command = [sys.executable, "-W", "ignore", "tools/simulate.py", "--fail-fast", "--count", str(count)]
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if "Traceback" in done.stderr or "SyntaxError" in done.stderr:
        raise ValueError(done.stderr)
    return next((line for line in done.stdout.splitlines() if line.startswith("BROKEN")), None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50_000, help="the histories that a mutant may survive")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the guards whose names hold this text")
    options = parser.parse_args()
    mutants = [mutant for mutant in MUTANTS if options.only in mutant.guard]
    if not mutants:
        parser.error(f"no guard's name holds {options.only!r}")
    caught = 0
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for folder in ("sagaflow_mcp", "tests/simulation", "tools"):
            shutil.copytree(ROOT / folder, copy / folder)
        (copy / "tests/__init__.py").touch()
        needed = 0
        for mutant in mutants:
            path = copy / "sagaflow_mcp" / mutant.file
            source = path.read_text(encoding="utf-8")
            try:
                path.write_text(mutant.apply(source), encoding="utf-8")
                broken = first_broken(copy, options.count)
                print(f"{'caught' if broken else 'SURVIVED'}: {mutant.guard}: {broken or ''}"[:200], flush=True)
            except ValueError as error:
                broken = None
                print(f"UNUSABLE: {mutant.guard}: {error}", flush=True)
            path.write_text(source, encoding="utf-8")
            if broken:
                caught, needed = caught + 1, max(needed, int(broken.split()[2].rstrip(":")) + 1)
        if broken := first_broken(copy, needed):
            print(f"The engine fails with every guard in place, so this shows nothing: {broken}")
            return 1
    print(f"{caught} of {len(mutants)} mutants caught, within {needed:,} histories")
    return caught != len(mutants)


if __name__ == "__main__":
    sys.exit(main())
