"""The provider of the kill tests: a file of lines, outside the journal, that outlives every process."""

import fcntl
import os
import signal
import time
from pathlib import Path

LATENCY_SECONDS = 0.003  # wide enough for a random kill to land on either side of an effect


class Ledger:
    """Its lines: `point NAME`, `request KEY`, `effect STEP ITEM`, `reversal STEP ITEM`, `approval STEP`, `kill`."""

    def __init__(self, folder):
        self.path, self._trap = Path(folder, "ledger"), Path(folder, "trap")

    def hold(self):
        """An open file that nobody else gets until it is closed, or its process has ended."""
        file = self.path.open()
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def add(self, *words):
        with self.path.open("a") as file:
            file.write(" ".join(words) + "\n")

    def lines(self, kind=None):
        lines = [line.split() for line in self.path.read_text().splitlines()]
        return lines if kind is None else [line[1:] for line in lines if line[0] == kind]

    def set_trap(self, pid, points_from_now):
        self._trap.write_text(f"{pid} {len(self.lines('point')) + points_from_now}")

    def clear_trap(self):
        self._trap.write_text("0 0")

    def point(self, name):
        """A named point. If the trap is set for it, the server dies here."""
        self.add("point", name)
        pid, number = map(int, self._trap.read_text().split() or (0, 0))
        if pid and number == len(self.lines("point")):
            os.kill(pid, signal.SIGKILL)

    def has(self, kind, step_id):
        return any(line[0] == step_id for line in self.lines(kind))

    def apply(self, kind, step_id, item, *, honours_key):
        self.add("request", f"{kind}:{step_id}")
        self.point(f"before-{kind}")
        time.sleep(LATENCY_SECONDS)
        if not (honours_key and self.has(kind, step_id)):
            self.add(kind, step_id, item)
        time.sleep(LATENCY_SECONDS)
        self.point(f"after-{kind}")
        return step_id

    def standing(self):
        undone = {step_id for step_id, _ in self.lines("reversal")}
        return sorted(item for step_id, item in self.lines("effect") if step_id not in undone)
