"""Every figure in docs/performance.md, as ratios measured side by side in interleaved rounds.

    python tools/bench.py [sagas] [serving] [scale] [sizes] [features] [--rounds 5] [--folder DIR] [--chart FILE.svg]

The folder keeps the peers' environment and the large journals between runs. Run it on a quiet machine.
`sizes` needs Node, and `features` the PostgreSQL and Temporal of .ci/install/.
"""

import argparse
import os
import platform
import sqlite3
import tempfile
from pathlib import Path

from benchmarks import features, sagas, scale, serving, sizes

PARTS = {"sagas": sagas, "serving": serving, "scale": scale, "sizes": sizes, "features": features}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "sagaflow-bench")
    parser.add_argument("--chart", type=Path, help="draw the saga figures here")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package starts from compiled files
    options.folder.mkdir(parents=True, exist_ok=True)
    versions = f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}"
    print(f"{os.cpu_count()} cores, {platform.machine()}, {versions}")
    for part in options.parts:
        print(f"\n## {part}", flush=True)
        PARTS[part].run(options)


if __name__ == "__main__":
    main()
