"""Run seeded histories of the real engine under faults, and check its promises in each.

python tools/simulate.py --count 100000     seeds 0 to 99,999
python tools/simulate.py --trace 4021       everything that happened under one seed
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.simulation.history import STATES, Tally, simulate

PROGRESS_EVERY = 5000
BROKEN_SHOWN = 40


def trace(seed: int) -> int:
    world = simulate(seed)
    for line in world.trace:
        print(*line)
    print(*world.promises.broken or ["every promise held"], sep="\n")
    return bool(world.promises.broken)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100_000, help="how many histories")
    parser.add_argument("--trace", type=int, metavar="SEED", help="print one history")
    parser.add_argument("--fail-fast", action="store_true", help="stop at the first broken promise")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # a simulated crash leaves those behind
    if options.trace is not None:
        return trace(options.trace)
    tally = Tally()
    for seed in range(options.first, options.first + options.count):
        tally.run([seed])
        if seed in tally.broken and len(tally.broken) <= BROKEN_SHOWN:
            print(f"BROKEN seed {seed}: {tally.broken[seed]}", flush=True)
            if options.fail_fast:
                return 1
        if tally.histories % PROGRESS_EVERY == 0:
            print(f"up to seed {seed}: {len(tally.broken)} broken, {time.process_time():.0f} s of CPU", flush=True)
    for state in STATES:
        print(f"{tally.reached[state]:>9,}  {state}")
    print(
        f"{tally.histories:,} histories from seed {options.first}, {tally.effects:,} effects, "
        f"{len(tally.broken)} broke a promise, {time.process_time():.0f} s of CPU"
    )
    if tally.unreached:
        print("NEVER REACHED:", "; ".join(tally.unreached))
    return bool(tally.broken or tally.unreached)


if __name__ == "__main__":
    sys.exit(main())
