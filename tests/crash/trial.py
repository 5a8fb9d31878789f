"""One trial: run a scenario, kill its server, start another, and hold the journal to the ledger."""

import asyncio
import shutil
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from sagaflow_mcp.engine import decisions
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.model.records import IN_FLIGHT, PENDING, WITHOUT_EFFECT
from tests.crash.ledger import Ledger
from tests.crash.server import ANSWER_SECONDS, Died, Server

_AT_WORK = """SELECT (SELECT count(*) FROM saga_step WHERE status IN ('started', 'undoing', 'approved')
                        AND kind <> 'saga')
    + (SELECT count(*) FROM saga_run WHERE ended_at IS NULL AND (owner IS NOT NULL OR wake_at < ?))"""


class Kill(NamedTuple):
    """At the named point with this number, counted from 1; or after so many seconds."""

    point: int | None = None
    seconds: float | None = None


class Trial:
    def __init__(self, folder, scenario, serve):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        self.scenario, self.serve, self.journal = scenario, serve, folder / "journal.db"
        self.ledger = Ledger(folder)
        self.ledger.path.touch()
        self.ledger.clear_trap()
        self.server = self._kill = self._timer = None
        self.kills = self.kills_at_work = 0
        self.points, self.seconds = [], 0.0  # what it passed once armed, and how long that took
        self._cut_off, self._told = set(), set()

    def run(self, kill=None, kill_again=None):
        """`kill_again` is for the server that takes over. Raises AssertionError if a promise is broken."""
        self._life(kill, self._work)
        if kill_again:
            self._life(kill_again, self._take_over)
        if kill:
            self._life(None, self._take_over_and_retry)
        self._check(finished=True)
        if self.scenario.safe or not kill:
            assert self.ledger.standing() == self.scenario.goal, f"unfinished: {self.ledger.standing()} stand"
        return self

    def _life(self, kill, act):
        self._kill, self.server = kill, Server(self.serve)
        try:
            act()
        except Died:
            assert kill, "the server died by itself"
        finally:
            if self._timer:
                self._timer.join()
            self._timer, killed = None, self.server.end()
            self.ledger.hold().close()  # a proxy's upstream finishes its call before it notices
            self.ledger.clear_trap()
        assert killed, "the server ended by itself"
        if kill:
            self.ledger.add("kill")
            self.kills += 1
            self.kills_at_work += self._is_at_work()
            self._cut_off |= {(step.id, step.status) for step in self._steps() if step.status in IN_FLIGHT}

    def _work(self):
        self.server.initialize()
        self.scenario.script(self)
        self._come_to_rest()
        self.seconds = time.monotonic() - self._armed_at
        # The last commit can be seen from here a moment before its server gets to the point after it.
        self._wait_until(lambda: self.ledger.lines("point")[-1] == ["run-closed"])
        self.points = [name for (name,) in self.ledger.lines("point")[self._points_before :]]
        if self._kill and self._kill.point:
            self._wait_until(lambda: False)  # it must die at that point, and not merely at the end

    def _take_over(self):
        self.arm()
        self.server.initialize()
        self._come_to_rest()

    def _take_over_and_retry(self):
        self._take_over()
        self._check(finished=False)
        self.scenario.script(self)
        self._come_to_rest()

    def arm(self):
        self._points_before, self._armed_at = len(self.ledger.lines("point")), time.monotonic()
        if self._kill and self._kill.point:
            self.ledger.set_trap(self.server.pid, self._kill.point)
        elif self._kill:
            self._timer = threading.Timer(self._kill.seconds, self.server.kill)
            self._timer.start()

    def call(self, tool, **arguments):
        receipt = self.server.call(tool, **arguments)
        if receipt.get("status") == "completed":
            self._told.add(receipt["step_id"])
        return receipt

    def approve(self, step_id):
        async def decide():
            engine = Engine(SqliteDriver(self.journal), Config())
            await decisions.approve(engine, step_id, by="reviewer")
            await engine.close()

        self.ledger.add("approval", step_id)
        asyncio.run(decide())

    def _read(self, query):
        if self.journal.exists():
            with closing(sqlite3.connect(self.journal, timeout=ANSWER_SECONDS)) as journal:
                if journal.execute("SELECT 1 FROM sqlite_master WHERE name = 'saga_step'").fetchall():
                    return query.build(journal.execute(query.sql, query.params).fetchall())
        return query.build([])

    def _steps(self):
        return self._read(queries.Query(queries.STEP, (), queries.all_steps))

    def _is_at_work(self):
        return bool(self._read(queries.Query(_AT_WORK, (time.time() + 600,), queries.value)))

    def _come_to_rest(self):
        self._wait_until(lambda: not self._is_at_work())

    def _wait_until(self, condition):
        deadline = time.monotonic() + ANSWER_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"stuck: {[(step.tool, step.status) for step in self._steps()]}"
            self.server.listen(0.02)

    def _check(self, *, finished):
        self._check_ledger()
        steps = {step.id: step for step in self._steps()}
        done, undone = ({line[0] for line in self.ledger.lines(kind)} for kind in ("effect", "reversal"))
        assert done <= steps.keys(), f"missing effect: {done - steps.keys()} are not in the journal"
        for step_id in self._told:
            assert steps[step_id].status not in ("started", "unknown", "failed"), f"{step_id} was told as completed"
        runs = {run.id: run for run in self._read(queries.Query(queries.RUN, (), queries.all_runs))}
        for step in (step for step in steps.values() if step.is_write):
            said, stands = f"{step.tool} {step.id} is {step.status}", step.id in done - undone
            assert not (stands and step.status in WITHOUT_EFFECT + PENDING), f"missing effect: {said}"
            assert stands or step.status != "completed", f"false completed: {said}"
            if runs[step.run_id].status in ("compensated", "cancelled"):
                assert not (stands or step.stands), f"false compensated: {said}"
            if self.scenario.safe:
                assert step.status not in ("unknown", "undo_failed"), f"it needs a person: {said}"
            elif (step.id, "started") in self._cut_off:
                assert step.status == "unknown", f"it was cut off, and {said}"
            elif (step.id, "undoing") in self._cut_off:
                assert step.undo_in_doubt, f"its undo was cut off, and {said}"
        if finished and self.scenario.safe:
            assert not any(run.is_open for run in runs.values()), "a run never ended"
        assert self._read(queries.Query("PRAGMA integrity_check", (), queries.value)) in ("ok", None)

    def _check_ledger(self):
        seen, standing, approved = set(), Counter(), set()
        irreversible = {step.id for step in self._steps() if step.kind == "irreversible"}
        for kind, *words in self.ledger.lines():
            assert "unrecorded" not in words, f"unrecorded: {kind} {words}"
            if kind in ("effect", "reversal") or (kind == "request" and not self.scenario.safe):
                assert (kind, words[0]) not in seen, f"duplicate: {kind} {words}"
                seen.add((kind, words[0]))
            if kind in ("effect", "reversal"):
                standing[words[1]] += 1 if kind == "effect" else -1
                assert standing[words[1]] in (0, 1), f"duplicate: {words[1]} stands {standing[words[1]]} times"
            if kind == "approval":
                approved.add(words[0])
            assert kind != "effect" or words[0] in approved or words[0] not in irreversible, f"unapproved: {words}"
