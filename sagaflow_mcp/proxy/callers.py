"""The client's end of one request: how an upstream's progress, logs and questions get back to it.

A legacy client is asked while its request is open. A modern one cannot be, so the work is parked:
the client gets the question as its answer, and its next request takes the same work up again.
"""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Hashable, Mapping
from contextlib import suppress
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.shared.message import ServerMessageMetadata
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel

from sagaflow_mcp.model.values import canonical

Context = ServerRequestContext[Any, Any]
Questions = Mapping[str, types.InputRequest]
Answers = dict[str, Any]
ANSWER_SECONDS = 600.0
_PARKED = "sagaflow-parked:"
_OWN_META = ("io.modelcontextprotocol/", "sagaflow/", "progress_token", "progressToken")
_CAPABILITIES = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}


def cannot_ask(why: str) -> MCPError:
    return MCPError(code=types.INVALID_REQUEST, message=f"The client cannot be asked: {why}.")


class Caller:
    def __init__(self, context: Context, principal: Hashable) -> None:
        self.context, self.principal = context, principal
        self.modern = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        self.log_level: types.LoggingLevel | None = None  # a legacy client's, which it sets once
        self.gone = False
        self.questions: asyncio.Queue[tuple[Questions, asyncio.Future[Answers]]] | None = None

    @property
    def client(self) -> Hashable:
        return self.principal if self.modern else self.context.session._connection

    def can(self, capability: str) -> bool:
        return getattr(self.context.session.client_capabilities, capability, None) is not None

    def meta(self, *, modern: bool) -> dict[str, Any]:
        """The request's `_meta`, for an upstream of that era."""
        given: Mapping[str, Any] = self.context.meta or {}
        meta = {key: value for key, value in given.items() if not key.startswith(_OWN_META)}
        if modern:
            declared = given.get(types.CLIENT_CAPABILITIES_META_KEY)
            if declared is None and (known := self.context.session.client_capabilities):
                declared = known.model_dump(mode="json", by_alias=True, exclude_none=True)
            # An extension could change the shape of results, which must be understood to be recorded.
            meta[types.CLIENT_CAPABILITIES_META_KEY] = {
                name: value for name, value in (declared or {}).items() if name in _CAPABILITIES.values()
            }
            if level := given.get(types.LOG_LEVEL_META_KEY) if self.modern else self.log_level or "debug":
                meta[types.LOG_LEVEL_META_KEY] = level
        return meta

    @property
    def wants_progress(self) -> bool:
        return "progress_token" in (self.context.meta or ())

    async def progress(self, progress: float, total: float | None, message: str | None) -> None:
        with suppress(Exception):  # a client that has left must not disturb a write
            await self.context.session.report_progress(progress, total, message)

    async def tell(self, notification: types.ServerNotification) -> None:
        session = self.context.session
        is_log = isinstance(notification, types.LoggingMessageNotification)
        if is_log and notification.params.level not in session._allowed_log_levels:  # type: ignore[union-attr]
            return
        with suppress(Exception):
            await session.send_notification(notification, self.context.request_id)

    async def ask(self, questions: Questions) -> Answers:
        """Raises MCPError if the client cannot or does not answer."""
        for question in questions.values():
            if not self.can(capability := _CAPABILITIES[question.method]):
                raise cannot_ask(f"it does not support {capability}")
        if self.gone or (self.modern and self.questions is None):
            raise cannot_ask("it is not waiting for this request")
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                if self.questions is None:
                    return {key: await self._ask_now(question) for key, question in questions.items()}
                answered: asyncio.Future[Answers] = asyncio.get_running_loop().create_future()
                self.questions.put_nowait((questions, answered))
                return await answered
        except TimeoutError:
            raise cannot_ask("it did not answer") from None

    async def _ask_now(self, question: types.InputRequest) -> BaseModel:
        kind: type[BaseModel] = types.ListRootsResult
        if isinstance(question, types.ElicitRequest):
            kind, params = types.ElicitResult, question.params
            if isinstance(params, types.ElicitRequestURLParams) and not params.elicitation_id:
                question = types.ElicitRequest(params=params.model_copy(update={"elicitation_id": secrets.token_hex()}))
        elif isinstance(question, types.CreateMessageRequest):
            kind = types.CreateMessageResultWithTools if question.params.tools else types.CreateMessageResult
        related = ServerMessageMetadata(related_request_id=self.context.request_id)
        return await self.context.session.send_request(question, kind, metadata=related)


class _Parked:
    def __init__(self, caller: Caller, task: asyncio.Task[Any]) -> None:
        self.caller, self.task = caller, task
        self.questions: Questions = {}
        self.answered: asyncio.Future[Answers] | None = None
        self.request = ""


def _request_of(caller: Caller) -> str:
    params = caller.context.params or {}
    return canonical([caller.context.method, *(params.get(key) for key in ("name", "uri", "arguments"))])


class Parking:
    def __init__(self) -> None:
        self._parked: dict[str, _Parked] = {}

    @staticmethod
    def holds(state: str | None) -> bool:
        return state is not None and state.startswith(_PARKED)

    async def start(self, caller: Caller, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """The work's result, or its first question."""
        if not caller.modern or not any(map(caller.can, _CAPABILITIES.values())):
            return await work()
        caller.questions = asyncio.Queue()
        task = asyncio.create_task(work())
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await self._follow(_Parked(caller, task))

    async def resume(self, caller: Caller, state: str, answers: Answers | None) -> Any:
        parked = self._parked.get(state)
        if parked is None or (parked.caller.principal, parked.request) != (caller.principal, _request_of(caller)):
            message = "This requestState has expired, was used, or belongs to another call. Send the call again."
            raise MCPError(code=types.INVALID_PARAMS, message=message)
        assert parked.answered is not None
        if not parked.answered.done():
            if not parked.questions.keys() <= (answers or {}).keys():
                return types.InputRequiredResult(input_requests=dict(parked.questions), request_state=state)
            parked.answered.set_result(answers or {})
        del self._parked[state]
        parked.caller.context = caller.context
        return await self._follow(parked)

    async def _follow(self, parked: _Parked) -> Any:
        assert parked.caller.questions is not None
        asked = asyncio.ensure_future(parked.caller.questions.get())
        try:
            await asyncio.wait([parked.task, asked], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            parked.caller.gone = True
            parked.task.cancel()
            raise
        finally:
            asked.cancel()
        if not asked.done():
            return parked.task.result()
        parked.questions, parked.answered = asked.result()
        parked.request, state = _request_of(parked.caller), _PARKED + secrets.token_urlsafe(24)
        self._parked[state] = parked
        asyncio.get_running_loop().call_later(ANSWER_SECONDS, self._parked.pop, state, None)
        return types.InputRequiredResult(input_requests=dict(parked.questions), request_state=state)

    def close(self) -> None:
        for parked in self._parked.values():
            parked.caller.gone = True
            if parked.answered is not None and not parked.answered.done():
                parked.answered.set_exception(cannot_ask("it has left"))
        self._parked.clear()
