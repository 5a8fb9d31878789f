"""Seeing a person's decision carried out, and saying so when it is only queued."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sagaflow_mcp.engine import decisions, undo_requests
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.launching import Launcher, Mismatch, NotCarriedOut, Variables
from sagaflow_mcp.engine.undo_requests import Queued, Request, UndoReport
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import Step

UNDO_STEPS_MAX = 10_000
_OTHER_SERVER_SECONDS = 5.0


class Waiting(NamedTuple):
    """Why something is not done."""

    why: str
    missing: str | None = None  # variables that are not set here: a person may agree to go on without them


# The journal's own error says that nothing was recorded, which is untrue once a decision is.
JOURNAL_AWAY = Waiting("the journal or its key cannot be used just now")


def _missing(mismatch: Mismatch | None) -> str | None:
    if mismatch and mismatch.only_missing and mismatch.may_agree:
        return f"{mismatch.server}: {'; '.join(mismatch.differences)}"
    return None


def _waiting(error: NotCarriedOut) -> Waiting:
    return Waiting(error.why, _missing(error.mismatch))


@dataclass(frozen=True)
class Desk:
    """A server does its own work. Only a console at the machine itself, whose engine is no server, starts one."""

    engine: Engine
    spare: Variables = tuple

    def _launcher(self, agreed: Sequence[str]) -> Launcher:
        return Launcher(self.engine, lambda mismatch: _missing(mismatch) in agreed, self.spare)

    async def carry_out(self, step: Step, agreed: Sequence[str] = ()) -> Waiting | None:
        """`agreed` holds each `Waiting.missing` that the person has agreed to go without."""
        engine = self.engine
        try:
            if not engine.server:
                async with self._launcher(agreed) as launcher:
                    await launcher.carry_out(step.run_id)
            elif (await engine.run(step.run_id)).is_open:
                await engine.ready()
                await decisions.carried_out(engine, step)
        except NotCarriedOut as error:
            return _waiting(error)
        except JournalError:
            return JOURNAL_AWAY
        return None

    async def undo(self, request: Request, agreed: Sequence[str] = ()) -> tuple[UndoReport, list[Waiting]]:
        engine = self.engine
        if not 0 < len(request.ids) <= UNDO_STEPS_MAX:
            raise SagaFlowError("invalid_arguments", f"choose from 1 to {UNDO_STEPS_MAX:,} steps or runs to undo.")
        if not engine.server:
            async with self._launcher(agreed) as launcher:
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
