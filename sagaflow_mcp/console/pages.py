"""The console's pages, and what their forms do."""

from typing import Any, NamedTuple
from urllib.parse import urlencode

from starlette.responses import Response
from starlette.routing import Mount

from sagaflow_mcp.console import requests
from sagaflow_mcp.console.access import Access
from sagaflow_mcp.console.desk import UNDO_STEPS_MAX, Desk, Waiting
from sagaflow_mcp.console.site import Handler, Site, Visit
from sagaflow_mcp.engine import as_shown, decisions, file_states, history, selecting, undo_requests
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.launching import Variables
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model import stored, typed_json, views
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import IN_FLIGHT, PENDING, Run, Step, step_id

_INBOX_CARDS = 20
_PREVIEW_CHARACTERS = 3000
_EARLIER_STEPS = 5
_TRAIL_STEPS = 200


class Card(NamedTuple):
    """A step with all that a person needs to decide about it."""

    step: Step
    run: Run
    view: dict[str, Any]
    earlier: list[Step]  # the last few steps that led there
    changes: dict[str, tuple[Any, Any]]  # "made" by the step, and "since" by someone else
    whole: bool

    @property
    def version(self) -> str:
        return as_shown.version(self.step)


async def _card(engine: Engine, step: Step, *, in_inbox: bool = False) -> Card:
    run = await engine.run(step.run_id)
    seqs = range(max(0, step.seq - _EARLIER_STEPS), step.seq) if run.kind != "call" else ()
    earlier = await selecting.steps_by_id(engine, [step_id(run.id, seq) for seq in seqs])
    led_here = [one for one in earlier.values() if one.kind != "saga"]
    if in_inbox and not _fits_inbox(step):
        return Card(step, run, views.step_view(step, run), led_here, {}, whole=False)
    view = await history.show(engine, step)
    changes = {
        name: await file_states.comparable(engine, view[old], view[new], view["arguments"])
        for name, old, new in (("made", "before", "after"), ("since", "after", "found_by_undo"))
        if old in view and new in view
    }
    return Card(step, run, view, led_here, changes, whole=True)


def _fits_inbox(step: Step) -> bool:
    """The inbox reads no large value, and offers no decision on what it does not show whole."""
    detail = step.detail
    texts = [step.args, step.result, step.state_before, step.state_after, detail.get("undo", {}).get("found")]
    preview = detail["proposal"]["preview"] if "proposal" in detail else None
    return not any(text and stored.blob_of(text) for text in texts) and len(preview or "") <= _PREVIEW_CHARACTERS


def _offset(visit: Visit) -> int:
    text = visit.request.query_params.get("from", "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


async def inbox(visit: Visit) -> Response:
    engine, start = visit.engine, _offset(visit)
    steps, runs = await history.needing_a_person(engine, visit.who.tenant)
    rows: list[Step | Run] = [*steps, *runs]
    start = start if start < len(rows) else 0
    shown = rows[start : start + _INBOX_CARDS]
    decided = visit.request.query_params.get("decided")
    decided_row = await history.find(engine, decided, visit.who.tenant) if decided else None
    return await visit.page(
        "inbox.html",
        watch=[shown, decided_row],
        needing=len(rows),
        cards=[await _card(engine, row, in_inbox=True) for row in shown if isinstance(row, Step)],
        runs=[row for row in shown if isinstance(row, Run)],
        decided=decided_row if isinstance(decided_row, Step) else None,
        more=start + _INBOX_CARDS if start + _INBOX_CARDS < len(rows) else None,
    )


async def timeline(visit: Visit) -> Response:
    params = visit.request.query_params
    filters = {name: params.get(name, "") for name in requests.FILTERS}
    try:
        steps, cursor = await history.page(visit.engine, requests.search_of(visit.engine, visit.who, params))
    except SagaFlowError as error:
        status = requests.status_of(error)
        return await visit.page("timeline.html", status=status, notice=error.message, filters=filters, steps=None)
    older = cursor and urlencode({**{name: value for name, value in filters.items() if value}, "cursor": cursor})
    return await visit.page("timeline.html", watch=steps, filters=filters, steps=steps, older=older)


async def show(visit: Visit, *, status: int = 200, **context: Any) -> Response:
    engine = visit.engine
    row = await history.find(engine, visit.id, visit.who.tenant)
    if isinstance(row, Step):
        watch = row if row.status in (*PENDING, *IN_FLIGHT) else None
        context = {"draft": None, "waiting": None, **context}
        return await visit.page("step.html", status=status, watch=watch, card=await _card(engine, row), **context)
    steps = await engine.journal.read(queries.steps_of(row.id))
    steps += (await selecting.steps_by_id(engine, row.detail.get("steps", []))).values()
    children = await engine.journal.read(queries.children_of(row.id))
    start = _offset(visit)
    shown = steps[start : start + _TRAIL_STEPS]
    return await visit.page(
        "run.html",
        status=status,
        watch=[row, shown] if row.is_open else None,
        run=row,
        steps=shown,
        undoable=row.kind != "undo" and any(step.stands or step.status in PENDING for step in steps),
        linked=[child for child in children if not child.detail.get("preview")],
        more=start + _TRAIL_STEPS if start + _TRAIL_STEPS < len(steps) else None,
        **context,
    )


async def decide(visit: Visit) -> Response:
    """Record the decision and see it carried out. A refusal shows the step again, with what was typed."""
    try:
        step = await _record(visit, visit.request.path_params["verb"])
    except SagaFlowError as error:
        if error.code == "not_found" or isinstance(error, JournalError):
            raise
        return await show(visit, status=requests.status_of(error), notice=error.message, draft=visit.form)
    visit.recorded = True
    if waiting := await visit.desk.carry_out(step, visit.form.getlist("agreed")):
        return await show(visit, status=202, waiting=waiting)
    return visit.go_to(f"/?decided={step.id}" if visit.field("back") == "inbox" else f"/steps/{step.id}")


async def _record(visit: Visit, verb: str) -> Step:
    engine, digest = visit.engine, visit.field("digest")
    person: dict[str, Any] = {"by": visit.who.actor, "reason": visit.field("reason"), "tenant": visit.who.tenant}
    if verb == "approve" and digest:
        text = visit.form.get("arguments")
        edited = None if text is None else typed_json.parse_object(text, "the arguments")
        return await decisions.approve(engine, visit.id, shown=digest, arguments=edited, **person)
    if verb == "reject":
        return await decisions.reject(engine, visit.id, shown=digest, **person)
    if verb == "resolve" and visit.field("applied") in ("yes", "no") and (shown := visit.field("shown")):
        await as_shown.require(engine, visit.id, shown, visit.who.tenant)
        text = visit.field("result")
        result = decisions.NO_RESULT if text is None else typed_json.parse(text, "the result")
        return await decisions.resolve(
            engine, visit.id, applied=visit.field("applied") == "yes", result=result, **person
        )
    if verb == "continue" and isinstance(row := await history.find(engine, visit.id, visit.who.tenant), Step):
        return row
    raise SagaFlowError("invalid_arguments", "the form is incomplete, so nothing was changed.")


async def dismiss(visit: Visit) -> Response:
    await decisions.dismiss(visit.engine, visit.id, tenant=visit.who.tenant)
    return visit.go_to("/")


async def undo(visit: Visit) -> Response:
    """A preview, unless the form is the one under a preview."""
    engine, who, ids = visit.engine, visit.who, visit.form.getlist("id")
    if since := visit.field("since"):
        search = history.search_for(engine, since=since, tenant=who.tenant)
        ids = await selecting.to_undo(engine, search, UNDO_STEPS_MAX)
    agreed, preview, force = visit.form.getlist("agreed"), not visit.field("confirmed"), bool(visit.field("force"))
    request = undo_requests.Request(ids=ids, tenant=who.tenant, by=who.actor, preview=preview, force=force)
    report, waiting = undo_requests.UndoReport(undone=[], standing=[]), list[Waiting]()
    if ids:
        report, waiting = await visit.desk.undo(request, agreed)
        visit.recorded = not preview
    named = [*report["undone"], *report.get("withdrawn", ()), *(one["step_id"] for one in report["standing"])]
    return await visit.page(
        "undo.html",
        request=request,
        report=report,
        waiting=waiting,
        agreed=agreed,
        steps=await selecting.steps_by_id(engine, named),
        sagas=await selecting.open_sagas(engine, ids) if preview else [],
    )


def mount(path: str, engine: Engine, access: Access, spare: Variables = tuple) -> Mount:
    table: list[tuple[str, str, Handler]] = [
        ("GET", "/", inbox),
        ("GET", "/timeline", timeline),
        ("GET", "/steps/{id}", show),
        ("GET", "/runs/{id}", show),
        ("POST", "/steps/{id}/{verb}", decide),
        ("POST", "/runs/{id}/dismiss", dismiss),
        ("POST", "/undo", undo),
    ]
    return Mount(path, routes=Site(Desk(engine, spare), access).routes(table))
