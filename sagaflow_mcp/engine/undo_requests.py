"""Asking for work to be undone: who may, what it covers, and what came of it."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NotRequired, TypedDict

from sagaflow_mcp.engine import calls, closing, current, runs, takeover
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.claims import Options
from sagaflow_mcp.engine.core import Engine, not_found
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import stored
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import PENDING, Run, RunDetail, Standing, Step
from sagaflow_mcp.model.values import clip, encode, readable

UNDO_TOOL = "saga_undo"


class UndoReport(TypedDict):
    undone: list[str]
    standing: list[Standing]
    already_undone: NotRequired[list[str]]
    withdrawn: NotRequired[list[str]]
    proposal: NotRequired[str]
    preview: NotRequired[bool]


@dataclass(kw_only=True)
class Request:
    ids: list[str]
    tenant: str | None = None  # None: any
    actor: str = ""
    by: str | None = None  # the person who asks; None for an agent, which may undo only its own recent steps
    preview: bool = False
    force: bool = False


@dataclass
class Queued:
    """A request once it is in the journal: the runs that will do it, and what is known already."""

    runs: list[Run] = field(default_factory=list)
    report: UndoReport = field(default_factory=lambda: UndoReport(undone=[], standing=[]))
    needs_person: list[Step] = field(default_factory=list)
    needs_person_ids: list[str] = field(default_factory=list)


async def undo(engine: Engine, request: Request) -> UndoReport:
    """Undo, and wait for the result. What an agent may not undo by itself becomes a proposal."""
    queued = await queue(engine, request)
    report = await collect(engine, queued)
    if queued.needs_person:
        reason = "undoing it needs a person's approval"
        if not request.preview:
            action = engine.actions[UNDO_TOOL]
            ids: dict[str, Any] = {"ids": queued.needs_person_ids}
            proposal = await calls.call(engine, action, Arguments(ids, ids), Options())
            report["proposal"] = proposal.step_id or ""
            reason += f": NOT DONE until they run sagaflow-mcp approve {proposal.step_id}"
        report["standing"] += [Standing(step_id=step.id, reason=reason) for step in queued.needs_person]
    return report


async def queue(engine: Engine, request: Request) -> Queued:
    """Record the request. If any id is unknown, nothing is recorded."""
    await (engine.ready() if engine.server else engine.open())
    await takeover.reap(engine)
    return await engine.journal.write(lambda tx: _Planner(engine, tx, request).plan(), sync=not request.preview)


async def collect(engine: Engine, queued: Queued, *, seconds: float | None = None) -> UndoReport:
    """Wait for the queued runs, and put their reports together."""
    report = queued.report
    for run in queued.runs:
        try:
            run = await runs.finished(engine, run.id, seconds=seconds)
        except JournalError as error:  # the request is recorded, and `not_recorded` would say that it was not
            if run.detail.get("preview"):
                raise
            raise SagaFlowError(
                "in_progress", f"undo {run.id} is recorded, and goes on when it can: {error.message}"
            ) from error
        finally:
            if run.detail.get("preview"):
                engine.journal.write(partial(Transaction.delete_run, run_id=run.id), sync=False)
        if run.is_open:
            what = "the preview got no answer" if run.detail.get("preview") else f"undo {run.id} is not finished"
            raise SagaFlowError(
                "in_progress", f"{what}. Work that is queued goes on when server {run.server} can do it."
            )
        earlier = set(report.get("already_undone", ()))
        done = run.detail["report"]
        report["undone"] += [step_id for step_id in done["undone"] if step_id not in earlier]
        report["standing"] += done["standing"]
        for run_id in run.detail.get("then", ()):
            await runs.finished(engine, run_id, seconds=seconds)
    return report


class _Planner:
    def __init__(self, engine: Engine, tx: Transaction, request: Request) -> None:
        self.engine, self.tx, self.request = engine, tx, request
        self.queued = Queued()
        self.steps: dict[str, Step] = {}
        self.open_runs: dict[str, Run] = {}
        self.seen: set[str] = set()

    def plan(self) -> Queued:
        named = [self._find(row_id) for row_id in dict.fromkeys(self.request.ids)]
        for run, step in sorted(named, key=lambda pair: pair[1] is not None):
            self._cover(run, step)
        if self.request.preview:
            self.queued.report["preview"] = True
        places: dict[tuple[str, str, str], list[Step]] = {}
        for step in sorted(self.steps.values(), key=lambda step: step.start_order, reverse=True):
            places.setdefault((step.server, step.target, step.tenant), []).append(step)
        for (_, target, _), steps in places.items():
            self._queue(target, steps)
        self.queued.runs += [self._unwind(run) for run in self.open_runs.values() if not self.request.preview]
        return self.queued

    def _find(self, row_id: str) -> tuple[Run, Step | None]:
        step = self.tx.read(queries.step(row_id)) if row_id.isprintable() else None
        run = self.tx.read(queries.run(step.run_id if step else row_id)) if row_id.isprintable() else None
        if run is None or self.request.tenant not in (None, run.tenant):
            raise not_found(row_id)
        if run.kind == "undo":
            raise SagaFlowError("invalid_arguments", f"{row_id} is itself an undo. Call the tool again to redo.")
        return run, None if step is None or step.kind == "saga" or run.kind == "call" else step

    def _cover(self, run: Run, one: Step | None) -> None:
        steps = [one] if one else self.tx.read(queries.steps_of(run.id))
        steps = [step for step in steps if step.is_write and step.id not in self.seen]
        self.seen.update(step.id for step in steps)
        live = [step for step in steps if step.stands or step.status in PENDING]
        self._note("already_undone", [step for step in steps if step.status == "undone"])
        whole = run.is_open and one is None
        if reason := self._out_of_reach(run, one):
            self.queued.report["standing"] += [Standing(step_id=step.id, reason=reason) for step in live]
            return
        held = [step for step in live if not self._may_undo(step)]
        if whole and (held or (self.request.by is None and run.actor != self.request.actor)):
            self.queued.needs_person += live
            self.queued.needs_person_ids.append(run.id)
            return
        self.queued.needs_person += held
        self.queued.needs_person_ids += [step.id for step in held]
        held_ids = {step.id for step in held}
        live = [step for step in live if step.id not in held_ids]
        self.steps.update((step.id, step) for step in live if step.stands)
        proposed = [step for step in live if not step.stands]
        self._note("withdrawn", proposed)
        if whole:
            self.open_runs[run.id] = run
        elif proposed and not self.request.preview:
            self.tx.move_step(proposed[0], "withdrawn", ended_at=self.tx.now)
            closing.wake(self.tx, self.tx.run(run.id))

    def _note(self, key: Literal["already_undone", "withdrawn"], steps: list[Step]) -> None:
        if steps:
            self.queued.report.setdefault(key, []).extend(step.id for step in steps)

    def _out_of_reach(self, run: Run, one: Step | None) -> str | None:
        if one is not None and run.is_open and run.kind in closing.PYTHON_SAGAS:
            return f"its saga is still running and relies on it: undo the whole run {run.id}"
        if self.request.by is None and not self.engine.is_mine(run):
            where = "another target" if run.server == self.engine.server else "another server"
            return f"it was done through {where}; a person can undo it with sagaflow-mcp undo"
        return None

    def _may_undo(self, step: Step) -> bool:
        if self.request.by is not None or (step.stands and not step.undoable and step.status == "completed"):
            return True  # no approval could undo it, so it is only reported as standing
        recent = self.tx.now - (step.ended_at or step.at) <= self.engine.limits.agent_undo_window
        return step.actor == self.request.actor and (not step.stands or (recent and "decision" not in step.detail))

    def _cause(self) -> str:
        return f"{self.request.by or self.request.actor} asked for it to be undone"

    def _unwind(self, run: Run) -> Run:
        run = closing.begin_unwind(self.tx, self.tx.run(run.id), self._cause(), by=self.request.by)
        return closing.wake(self.tx, run)

    def _queue(self, target: str, steps: list[Step]) -> None:
        request, tx, first = self.request, self.tx, steps[0]
        run_ids = list(dict.fromkeys(step.run_id for step in steps))
        if len(run_ids) == 1 and first.run_id in self.open_runs and not (request.preview or request.force):
            return  # it unwinds itself
        detail = RunDetail(steps=[step.id for step in steps], by=request.by, cause=self._cause())
        detail["force"], detail["preview"] = request.force, request.preview
        if not request.preview:
            # Open runs stop now, but one undo run does all their steps, to keep reverse order across them.
            detail["then"] = [run_id for run_id in run_ids if run_id in self.open_runs]
            for run_id in detail["then"]:
                tx.update_run(self._unwind(self.open_runs.pop(run_id)), wake_at=None)
        run = Run(
            *(self.engine.new_id(), first.server, target, first.tenant, request.by or request.actor),
            *("undo", UNDO_TOOL, tx.now, tx.now),
            parent_id=first.run_id,
            wake_at=tx.now,
            detail_json=encode(detail),
        )
        tx.add_run(run)
        self.queued.runs.append(run)


def undo_action(engine: Engine) -> Action:
    """The undo that an agent asked for and a person must approve, as a tool like any other."""

    async def run(arguments: Arguments) -> UndoReport:
        step = await engine.step(current.current_step().id)
        by = step.detail["decision"]["by"]
        return await undo(engine, Request(ids=arguments.data["ids"], tenant=step.tenant, by=by))

    async def why(_: Arguments) -> str:
        return "it undoes work that is old, is another actor's, or was approved by a person"

    async def preview(arguments: Arguments) -> str:
        lines = []
        for row_id in arguments.data["ids"]:
            step = await engine.journal.read(queries.step(row_id))
            for one in [step] if step else await engine.journal.read(queries.steps_of(row_id)):
                args = clip(readable(stored.excerpt(one.args)), 500)
                lines.append(f"undo {one.tool} {args} by {one.actor} (step {one.id}, {one.status})")
        return "\n".join(lines)

    return Action(
        name=UNDO_TOOL,
        kind="irreversible",
        run=run,
        approve=why,
        preview=preview,
        retry_safe=True,
        idempotent=True,
    )
