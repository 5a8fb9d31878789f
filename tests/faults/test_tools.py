"""Small runs of tools/race.py, soak.py and limits.py. How long things take is judged only by the full runs."""

import math

from tools import limits, race, soak


def test_racing_stopped_and_dead_processes(tmp_path):
    found = race.run(tmp_path, processes=3, keys=15, stop_seconds=2.5)
    assert found.problems == []
    assert (found.effects, len(found.noticed_after)) == (75, 2)


async def test_a_short_soak(tmp_path):
    samples, problems = await soak.soak(tmp_path / "journal.db", 8000, lambda sample: None)
    assert problems == []
    assert samples[-1].calls == 8000


def test_an_idle_server_exits_when_told_to(tmp_path):
    assert [way for way, seconds in soak.exits(tmp_path / "journal.db").items() if math.isinf(seconds)] == []


async def test_input_past_each_limit_is_refused_without_being_copied(monkeypatch):
    monkeypatch.setattr(limits, "REFUSAL_SECONDS_MAX", math.inf)
    assert await limits.refusals(limits.QUICK_LIMITS) == []
