"""The promises, checked against the provider's ledger at every effect, commit and answer."""

from collections import Counter, defaultdict

from sagaflow_mcp.journal import queries
from sagaflow_mcp.model import stored
from sagaflow_mcp.model.records import IN_FLIGHT, PENDING, WITHOUT_EFFECT
from tests.simulation.provider import IRREVERSIBLE, NEEDS_APPROVAL

ENDINGS = ("completed", "compensated", "failed", "cancelled")


class Promises:
    def __init__(self, world):
        self.world, self.disk, self.provider = world, world.disk, world.provider
        self.broken = []
        self.approved = defaultdict(list)  # step id: the arguments that a person said yes to
        self.repeats = defaultdict(set)  # job: the steps that an agent asked to repeat
        self.keyed = set()  # the jobs whose calls all carry one key, so that no window ends their protection
        self._told_as_new = set()
        self._undone_down_to = {}

    def require(self, holds, complaint):
        if not holds and not self.world.over:
            self.broken.append(complaint)

    def _require_intent(self, process, step_id, status):
        step = self.disk.read(queries.step(step_id))
        recorded = step is not None and (step.status, step.owner) == (status, process.engine.owner.id)
        self.require(recorded, f"unrecorded: {step_id} was sent while it was {step and step.status}, not {status}")
        self.require((step_id, status) not in self.disk.unsynced, f"unrecorded: {step_id} was sent before a sync")
        return step if recorded else None

    def before_request(self, process, step_id, tool, data):
        step = self._require_intent(process, step_id, "started")
        if tool in NEEDS_APPROVAL:
            self.require(data in self.approved[step_id], f"unapproved: {tool} {data} ran as {step_id}")
            self.world.reach("approved step ran")
        if step and tool in IRREVERSIBLE and (run := self.disk.read(queries.run(step.run_id))).kind == "agent":
            self.require(run.phase != "open", f"unapproved: {step_id} ran before its saga was committed")

    def before_effect(self, step_id, tool, data):
        provider, job = self.provider, data["job"]
        self.require(step_id not in provider.effects, f"duplicate: step {step_id} took effect twice")
        same = [one for one, call in provider.effects.items() if call == (tool, data) and one not in provider.reversed]
        steps = [step for one in (*same, step_id) if (step := self.disk.read(queries.step(one)))]
        if self.world.clock.days_skipped and job not in self.keyed:
            steps = [step for step in steps if step.status in ("started", "unknown")]  # a doubt is never forgotten
        # Each step that an agent named allows one more, and only a call that named it may be that one.
        unasked = [step for step in steps if step.detail.get("repeat_of") not in self.repeats[job]]
        allowed = len(unasked) <= 1 and len(steps) <= 1 + len(self.repeats[job])
        self.require(allowed, f"duplicate: {step_id} repeats {same}, job {job}")
        if len(steps) > 1:
            self.world.reach("repeat on purpose ran")

    def before_overwrite(self, step_id, found, *expected):
        self.require(found in expected, f"lost edit: {step_id} overwrote {found}, and knew only of {expected}")

    def before_undo_request(self, process, step_id, result):
        self.require(result == step_id, f"the undo of {step_id} was given the result {result}")
        step = self._require_intent(process, step_id, "undoing")
        # A run goes past a step that is unknown, and after a restart it may find that step settled.
        if step and "resolved" not in step.detail and "settles" not in step.detail:
            undoer = step.detail["undo"]["run_id"]
            in_order = step.start_order <= self._undone_down_to.get(undoer, step.start_order)
            self.require(in_order, f"order: {undoer} undid {step_id} after an earlier step")
            self._undone_down_to[undoer] = step.start_order

    def check_step(self, step):
        provider, said = self.provider, f"{step.tool} {step.id} is {step.status}"
        if step.kind == "saga" and step.status in WITHOUT_EFFECT:
            self._require_nothing_stands(step.run_id, said)
        if not step.is_write or step.tool == "saga_undo":
            return
        if step.status in ("completed", "undo_failed") and step.tool != "set" and not step.undo_in_doubt:
            self.require(step.id not in provider.reversed, f"missing effect: {said}, and its undo happened")
        if step.status == "undone":
            # A value that is back as it was needs no undo.
            self.require(step.tool == "set" or not provider.stands(step.id), f"false undone: {said}")
        elif step.status in WITHOUT_EFFECT or step.status in PENDING:
            self.require(not provider.stands(step.id), f"missing effect: {said}, and it happened")
        elif step.status == "completed":
            self.require(step.id in provider.effects, f"false completed: {said}, and it never happened")

    def check_commit_of(self, step):
        self.check_step(step)
        if step.tool == "set" and step.status == "undone" and "resolved" not in step.detail:
            value = self.provider.cells[stored.excerpt(step.args)["cell"]]
            self.require(value == stored.excerpt(step.state_before), f"false undone: {step.id} left {value}")

    def check_run(self, run):
        if run.status in ("compensated", "cancelled"):
            self._require_nothing_stands(run.id, f"run {run.id} is {run.status}")

    def _require_nothing_stands(self, run_id, said):
        for step in self.disk.read(queries.steps_of(run_id)):
            stands = step.stands or (step.tool != "set" and self.provider.stands(step.id))
            self.require(not stands, f"false compensated: {said}, and {step.id} ({step.status}) stands")

    def check_answer(self, tool, data, answer):
        if answer.status != "completed":
            return
        step_id = answer.step_id
        # A committed saga's close follows from its synced steps, so it is made again after a power cut.
        if self.disk.read(queries.run(answer.run_id)).phase != "committed" or "plan" not in data:
            self.require((step_id, "completed") not in self.disk.unsynced, f"unrecorded: {step_id} told before a sync")
        if not answer.replayed:
            self.require(step_id not in self._told_as_new, f"silent replay: {step_id} was given as new twice")
            self._told_as_new.add(step_id)
        if "plan" not in data:
            done = self.provider.effects.get(step_id)
            is_its_own = done == (tool, data) or (done and done[1] in self.approved[step_id])
            self.require(is_its_own, f"false completed: {tool} {data} was answered with {step_id}, which did {done}")

    def check_undo_report(self, report):
        for step_id in report["undone"]:
            step = self.disk.read(queries.step(step_id))
            self.require(step.status == "undone", f"false undone: {step_id} was reported, and is {step.status}")

    def check_at_rest(self):
        """With the faults over and no person's help yet."""
        for step in self.disk.steps("status IN ('started', 'undoing', 'unknown')"):
            run = self.disk.read(queries.run(step.run_id))
            if step.is_write and step.status in IN_FLIGHT:
                self.require(False, f"stuck: {step.tool} {step.id} is {step.status} with nobody at work on it")
            elif step.tool.endswith("checked") and run.kind == "call" and run.is_open:
                given_up = step.detail.get("settles", 0) >= self.world.limits.recovery_attempts
                self.require(given_up, f"stuck: {step.tool} {step.id} is unknown, though `check` can tell")
        self.require(not self.disk.value("SELECT count(*) FROM saga_turn"), "stuck: a resource is still held")

    def check_at_end(self):
        steps = {step.id: step for step in self.disk.steps()}
        for step_id in self.provider.effects:
            self.require(step_id in steps, f"missing effect: {step_id} is not in the journal")
        for step in steps.values():
            self.check_step(step)
        sql = "SELECT run_id, type FROM saga_outbox WHERE type <> 'saga.proposed'"
        endings = Counter(self.disk.execute(sql, ()).fetchall())
        for run in self.disk.runs():
            self.check_run(run)
            self.require(not run.is_open, f"stuck: {run.kind} run {run.id} never ended ({run.phase}, {run.flag})")
            events = [status for status in ENDINGS for _ in range(endings[run.id, f"saga.{status}"])]
            self.require(run.is_open or events == [run.status], f"run {run.id} is {run.status}, and said {events}")
            own = [step for step in steps.values() if step.run_id == run.id and step.is_write]
            if run.status == "completed" and run.kind != "undo":
                loose = [step.id for step in own if step.status in ("unknown", "started", *PENDING)]
                self.require(not loose, f"false completed: run {run.id} has the unsettled steps {loose}")
            if report := run.detail.get("report"):
                listed = {one["step_id"] for one in report["standing"]}
                unlisted = [step.id for step in own if step.stands and step.id not in listed]
                self.require(not unlisted, f"false undone: the report of {run.id} leaves out {unlisted}")
