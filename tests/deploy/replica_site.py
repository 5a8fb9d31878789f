"""The tests' side of replica.py."""

from collections import Counter
from pathlib import Path

from tests.sagas.kit import until

SERVER = Path(__file__).with_name("replica.py")


class Site:
    def __init__(self, folder):
        self.folder = folder
        (folder / "ledger").touch()

    @property
    def lines(self):
        return [line.split() for line in (self.folder / "ledger").read_text().splitlines()]

    @property
    def effects(self):
        return [effect for effect, _, _ in self.lines]

    @property
    def doubled(self):
        return [effect for effect, count in Counter(self.effects).items() if count > 1]

    def hold(self, name):
        (self.folder / f"hold-{name}").touch()

    def release(self, name):
        (self.folder / f"hold-{name}").unlink()

    async def holder(self, name, processes):
        held = self.folder / f"held-{name}"
        pid = int(await until(lambda: held.exists() and held.read_text()))
        return next(process for process in processes if process.pid == pid)
