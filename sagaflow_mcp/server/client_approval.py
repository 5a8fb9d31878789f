"""Asking for approval in the agent's own client, for operators who trust it to ask a person."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio
from mcp import MCPError
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.context import ServerRequestContext
from mcp.types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from sagaflow_mcp.engine import answers, decisions, history, telling
from sagaflow_mcp.engine.action import Action
from sagaflow_mcp.engine.answers import CallResult
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model.display import visible
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.records import PENDING, Step
from sagaflow_mcp.server.callers import identity_of

Request = ServerRequestContext[Any, Any]
_STATE_PREFIX = "sagaflow-approval:"
_OPEN_QUESTIONS_MAX = 1000
# What a dialog cannot show whole is decided in the console or the terminal.
_QUESTION_CHARACTERS_MAX = 4000
# Some clients accept any form that has no required field, with nobody there.
_FORM: dict[str, Any] = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Approve and run it", "default": False}},
    "required": ["approve"],
}


@dataclass
class _Asked:
    caller: tuple[str, str]
    tool: str
    step_id: str  # the call's own step: a proposal, or a saga that waits for some
    digests: dict[str, str]  # of each proposal as shown; emptied by the first answer


class ClientApproval:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.answer_seconds = 120.0
        self._open: dict[str, _Asked] = {}

    async def ask(self, action: Action, proposed: CallResult, request: Request) -> CallResult | InputRequiredResult:
        """Put a call's proposals to the client. If it cannot be asked, they stay pending."""
        if proposed.step_id is None or not self._may_ask(request):
            return proposed
        asked, questions = _Asked(self.engine.caller(), action.name, proposed.step_id, {}), {}
        for step in await self._proposals(await self.engine.step(proposed.step_id)):
            if len(question := await self._question(step)) <= _QUESTION_CHARACTERS_MAX:
                asked.digests[step.id], questions[step.id] = decisions.digest(step), question
        if not questions:
            return proposed
        if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return self._as_result(asked, questions)
        if not request.session.can_send_request:
            return proposed
        replies: dict[str, Any] = {}
        with suppress(MCPError, ValidationError), anyio.move_on_after(self.answer_seconds):
            for step_id, question in questions.items():
                reply = await request.session.elicit_form(question, _FORM, related_request_id=request.request_id)
                replies[step_id] = reply.model_dump()
        return await self._conclude(action, asked, replies)

    async def answered(self, action: Action, request: Request) -> CallResult | None:
        """The outcome, if this request is the client coming back with its answers."""
        params = request.params or {}
        state = params.get("requestState")
        if not (isinstance(state, str) and state.startswith(_STATE_PREFIX)):
            return None
        asked = self._open.get(state)
        if asked is None or (asked.caller, asked.tool) != (self.engine.caller(), action.name):
            raise SagaFlowError(
                "not_found", "this answers no open question, so it approved nothing. Check the call with saga_history."
            )
        return await self._conclude(action, asked, params.get("inputResponses") or {})

    def _may_ask(self, request: Request) -> bool:
        token = get_access_token()
        if token is not None and identity_of(token, self.engine.config.tenant).role != "approver":
            return False
        capabilities = request.session.client_capabilities if request.request_id is not None else None
        modes = capabilities.elicitation if capabilities else None
        return modes is not None and (modes.form is not None or modes.url is None)

    async def _proposals(self, step: Step) -> list[Step]:
        steps = await self.engine.journal.read(queries.unsettled_steps_of(step.run_id)) if step.kind == "saga" else []
        return [one for one in steps or [step] if one.status == "proposed"]

    async def _question(self, step: Step) -> str:
        view = await history.show(self.engine, step)
        lines = [f"Run {step.tool} on {step.server}? It needs approval because {view['proposal']['why']}."]
        if "goal" in view:
            lines.append(f"The agent's goal: {json.dumps(view['goal'], ensure_ascii=False)}")
        lines.append(f"Arguments: {json.dumps(view['arguments'], ensure_ascii=False, indent=2)}")
        if "preview" in view["proposal"]:
            lines.append(f"Preview:\n{view['proposal']['preview']}")
        return "\n".join(visible(line) for line in "\n\n".join(lines).split("\n"))

    def _as_result(self, asked: _Asked, questions: dict[str, str]) -> InputRequiredResult:
        # The state is only a random name for what is kept here, so it needs no seal.
        state = _STATE_PREFIX + secrets.token_urlsafe(24)
        self._open[state] = asked
        if len(self._open) > _OPEN_QUESTIONS_MAX:
            del self._open[next(iter(self._open))]
        return InputRequiredResult(
            input_requests={
                step_id: ElicitRequest(params=ElicitRequestFormParams(message=question, requested_schema=_FORM))
                for step_id, question in questions.items()
            },
            request_state=state,
        )

    async def _conclude(self, action: Action, asked: _Asked, replies: Mapping[str, Any]) -> CallResult:
        """Anything but an explicit yes records nothing: the client may have shown nobody the question."""
        engine, (tenant, actor) = self.engine, asked.caller
        digests, asked.digests = asked.digests, {}
        approved: list[Step] = []
        try:
            for step_id in [step_id for step_id in digests if _says_yes(replies.get(step_id))]:
                try:
                    step = await decisions.approve(
                        engine, step_id, by=f"{actor} (in the client)", shown=digests[step_id], tenant=tenant
                    )
                except JournalError:
                    raise
                except SagaFlowError:
                    continue  # it changed or was decided meanwhile, and the outcome says so
                approved.append(step)
                await decisions.carried_out(engine, step)
            return await self._outcome(action, await engine.step(asked.step_id), replayed=not digests)
        except JournalError as error:
            if approved:
                raise _recorded(approved) from error
            raise

    async def _outcome(self, action: Action, step: Step, *, replayed: bool) -> CallResult:
        engine = self.engine
        run = await engine.run(step.run_id)
        value, has_value = await telling.stored_result(engine, action, step)
        if step.status == "completed":
            return answers.done(step, value, has_value=has_value, replayed=replayed)
        if step.kind == "saga":
            if not run.goes_forward:
                raise await telling.saga_error(engine, run.id, replayed=replayed)
            waiting = [one.id for one in await self._proposals(step)]
            return answers.saga_waiting(step, waiting, value, replayed=replayed)
        if step.status in PENDING:
            return answers.pending(step, run.kind, replayed=replayed)
        if step.status == "rejected":
            raise answers.rejected(step)
        if step.status in ("started", "undoing"):
            raise answers.in_progress(step)
        if step.status == "undo_failed":
            raise answers.possible_duplicate(step, other_target=False)
        raise answers.unsuccessful(step, run, replayed=replayed)


def _recorded(approved: list[Step]) -> SagaFlowError:
    """In place of the journal's own error, which would say that nothing was recorded."""
    message = (
        f"the approval of {', '.join(step.id for step in approved)} is recorded, but the journal or its key cannot "
        "be used just now. It has run, or will run by itself. Do not call it again; check it with saga_show."
    )
    return SagaFlowError("in_progress", message, approved[-1])


def _says_yes(reply: Any) -> bool:
    content = reply.get("content") if isinstance(reply, Mapping) and reply.get("action") == "accept" else None
    return isinstance(content, Mapping) and content.get("approve") is True
