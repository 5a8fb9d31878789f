"""Seeing a person's decision carried out, and saying so when it is only queued."""

from dataclasses import replace
from typing import NamedTuple

from sagaflow_mcp.engine import decisions, history, undo_requests
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.launching import Launcher, Mismatch, NotCarriedOut
from sagaflow_mcp.engine.undo_requests import Queued, Request, UndoReport
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import PENDING, Step

UNDO_STEPS_MAX = 10_000
_OTHER_SERVER_SECONDS = 5.0


class Waiting(NamedTuple):
    """Why something is not done."""

    why: str
    missing: str | None = None  # variables that are not set here: a person may agree to go on without them


# The journal's own error says that nothing was recorded, which is untrue once a decision is.
JOURNAL_AWAY = Waiting("the journal or its key cannot be used just now")


def _missing(mismatch: Mismatch | None) -> str | None:
    return f"{mismatch.server}: {'; '.join(mismatch.differences)}" if mismatch and mismatch.only_missing else None


def _waiting(error: NotCarriedOut) -> Waiting:
    return Waiting(error.why, _missing(error.mismatch))


def _launcher(engine: Engine, agreed: list[str]) -> Launcher:
    return Launcher(engine, lambda mismatch: _missing(mismatch) in agreed)


async def carry_out(engine: Engine, step: Step, agreed: list[str] | None = None) -> Waiting | None:
    """A server does its own work. Only a console at the machine itself starts one."""
    try:
        if not engine.server:
            async with _launcher(engine, agreed or []) as launcher:
                await launcher.carry_out(step.run_id)
        elif (await engine.run(step.run_id)).is_open:
            await engine.ready()
            await decisions.carried_out(engine, step)
    except NotCarriedOut as error:
        return _waiting(error)
    except JournalError:
        return JOURNAL_AWAY
    return None


async def undo(engine: Engine, request: Request, agreed: list[str] | None = None) -> tuple[UndoReport, list[Waiting]]:
    if not 0 < len(request.ids) <= UNDO_STEPS_MAX:
        raise SagaFlowError("invalid_arguments", f"choose from 1 to {UNDO_STEPS_MAX:,} steps or runs to undo.")
    if not engine.server:
        async with _launcher(engine, agreed or []) as launcher:
            report, stuck = await launcher.undo(request)
        return report, [_waiting(error) for error in stuck]
    queued, waiting = await undo_requests.queue(engine, request), []
    for run in queued.runs:
        seconds = None if engine.is_mine(run) else _OTHER_SERVER_SECONDS
        try:
            await undo_requests.collect(engine, Queued(runs=[run], report=queued.report), seconds=seconds)
        except SagaFlowError as error:
            away = isinstance(error.__cause__ or error, JournalError)
            if error.code != "in_progress" and (request.preview or not away):
                raise
            waiting.append(JOURNAL_AWAY if away else Waiting(f"server {run.server} has not answered"))
    return queued.report, waiting


async def live_since(engine: Engine, since: str, tenant: str | None) -> list[str]:
    """The writes since then whose effect is, or may be, in place, and those that still wait to run."""
    search, ids = history.search_for(engine, since=since, tenant=tenant, limit=1000), []
    while True:
        steps, cursor = await history.page(engine, search)
        steps = [step for step in steps if step.is_write and step.tool != undo_requests.UNDO_TOOL]
        ids += [step.id for step in steps if step.stands or step.status in PENDING]
        if len(ids) > UNDO_STEPS_MAX:
            raise SagaFlowError("too_large", f"that is over {UNDO_STEPS_MAX:,} steps. Choose a shorter time.")
        if cursor is None:
            return ids
        search = replace(search, below=int(cursor))
