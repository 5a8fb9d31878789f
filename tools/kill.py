"""Kill real servers with SIGKILL, and check what the next one makes of the journal. It needs os.fork.

python tools/kill.py --count 2000                 each named point, then random moments, until 2,000 kills
python tools/kill.py --first 5000 --count 2000    other random moments
python tools/kill.py --named --only undo/         each named point of some scenarios
"""

import argparse
import asyncio
import gc
import itertools
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from mcp import Client

from sagaflow_mcp import SagaFlow
from tests.crash import desk, proxied
from tests.crash.ledger import Ledger
from tests.crash.scenarios import SCENARIOS
from tests.crash.trial import Kill, Trial

PROGRESS_EVERY = 100
Case = tuple[str, str, Kill, Kill | None]


async def warm_up() -> None:
    """Load what a server loads on first use, so that no fork has to."""
    import cryptography.hazmat.primitives.ciphers.aead  # noqa: F401
    import filelock  # noqa: F401

    flow = SagaFlow("warm-up", journal=":memory:")
    async with Client(flow.server, mode="legacy") as client:
        await client.call_tool("saga_begin", {"goal": "load the code"})


def named_cases(rehearsals: dict[str, Trial]) -> Iterator[Case]:
    for name, rehearsal in rehearsals.items():
        for number, point in enumerate(rehearsal.points, 1):
            yield name, f"point {number} ({point})", Kill(point=number), None


def random_cases(rehearsals: dict[str, Trial], first: int) -> Iterator[Case]:
    for seed in itertools.count(first):
        chance = random.Random(seed)
        name = chance.choice(sorted(rehearsals))
        seconds = rehearsals[name].seconds
        again = chance.choice([None, None, Kill(point=chance.randint(1, 6)), Kill(seconds=chance.uniform(0, seconds))])
        yield name, f"seed {seed}", Kill(seconds=chance.uniform(0, seconds)), again


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed; named points are left out unless it is 0")
    parser.add_argument("--count", type=int, default=2000, help="how many kills")
    parser.add_argument("--named", action="store_true", help="only the named points, and all of them")
    parser.add_argument("--only", default="", metavar="PREFIX", help="only the scenarios whose names start so")
    options = parser.parse_args()
    os.environ["SAGAFLOW_NOTIFY"] = "0"
    asyncio.run(warm_up())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "trial")
        flow = desk.build(folder / "journal.db", Ledger(folder))
        flow.guarded.background_delay = 0
        servers = {"desk": flow.run, "proxy": partial(proxied.serve, folder)}
        gc.freeze()
        trials = {
            name: partial(Trial, folder, scenario, servers[scenario.server])
            for name, scenario in SCENARIOS.items()
            if name.startswith(options.only)
        }
        if not trials:
            parser.error(f"no scenario starts with {options.only!r}. There are: {', '.join(SCENARIOS)}")
        rehearsals = {name: trial().run() for name, trial in trials.items()}
        cases = itertools.chain(
            () if options.first else named_cases(rehearsals),
            () if options.named else random_cases(rehearsals, options.first),
        )
        kills, at_work, broken = Counter[str](), 0, 0
        for done, (name, when, kill, again) in enumerate(cases, 1):
            trial = trials[name]()
            try:
                trial.run(kill, again)
            except AssertionError as error:
                broken += 1
                print(f"BROKEN {name}, {when}: {error}", *map(" ".join, trial.ledger.lines()), sep="\n  ", flush=True)
            kills[name] += trial.kills
            at_work += trial.kills_at_work
            if done % PROGRESS_EVERY == 0:
                print(f"up to {when}: {kills.total():,} kills, {broken} broken", flush=True)
            if not options.named and kills.total() >= options.count:
                break
    for name, count in sorted(kills.items()):
        print(f"{count:>7,}  {name}: {' '.join(dict.fromkeys(rehearsals[name].points))}")
    print(
        f"{kills.total():,} kills up to {when}, {at_work:,} with work unfinished, {broken} broke a promise, "
        f"{sum(os.times()[:4]):.0f} s of CPU"
    )
    return bool(broken or not at_work)


if __name__ == "__main__":
    sys.exit(main())
