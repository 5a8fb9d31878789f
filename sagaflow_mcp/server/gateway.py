"""What every guarded MCP server does with a call, whether its tools are functions or an upstream's."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.types import CallToolResult, InputRequiredResult, Tool

from sagaflow_mcp.engine import calls, current
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.worker import Worker
from sagaflow_mcp.model.errors import NeedsInput, SagaFlowError
from sagaflow_mcp.server import replies, schemas
from sagaflow_mcp.server.agent_tools import AgentTools, OnFailure
from sagaflow_mcp.server.callers import identity_of
from sagaflow_mcp.server.client_approval import ClientApproval, Request

Reply = CallToolResult | InputRequiredResult


class Gateway:
    def __init__(self, worker: Worker, on_failure: OnFailure = "undo", *, approve_in_client: bool = False) -> None:
        self.worker, self.engine = worker, worker.engine
        self.agent_tools = AgentTools(self.engine, on_failure)
        self.approve_in_client = approve_in_client
        self.client_approval = ClientApproval(self.engine)

    @staticmethod
    def as_write(tool: Tool) -> Tool:
        """A write tool's listing: its own, with room for the added arguments and the receipt."""
        update: dict[str, Any] = {"input_schema": schemas.with_added_arguments(tool.input_schema)}
        if tool.output_schema is not None:
            update["output_schema"] = schemas.with_receipt(tool.output_schema)
        return tool.model_copy(update=update)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Around each tool call: it acts as its bearer token's tenant and actor, if it has one."""
        self.worker.start()
        token = get_access_token()
        if token is None:
            yield
            return
        who = identity_of(token, self.engine.config.tenant)
        reset = current.scope.set(current.scope.get().within(who.tenant, who.actor, {}))
        try:
            yield
        finally:
            current.scope.reset(reset)

    async def agent_tool(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        try:
            return replies.record(await self.agent_tools.call(name, arguments))
        except SagaFlowError as error:
            return replies.error(error)

    async def write(
        self,
        action: Action,
        given: dict[str, Any],
        meta: Mapping[str, Any] | None,
        *,
        attach: Callable[[Arguments], Awaitable[InputRequiredResult | None]],
        render: Callable[[Any], CallToolResult | None],
        has_schema: bool,
        request: Request | None = None,
    ) -> Reply:
        """`attach` gives the arguments what they need of the request; `render` makes the tool's own result.

        With `approve_in_client`, a proposal is put to the client that sent `request`.
        """
        client = request if self.approve_in_client else None
        try:
            answer = await self.client_approval.answered(action, client) if client else None
            if answer is None:
                arguments, options = calls.prepare(self.engine, action, given)
                options.program_key = calls.option(replies.KEY_META, meta.get(replies.KEY_META)) if meta else None
                if (question := await attach(arguments)) is not None:
                    return question
                answer = await calls.call(self.engine, action, arguments, options)
                if client and answer.status == "proposed":
                    outcome = await self.client_approval.ask(action, answer, client)
                    if isinstance(outcome, InputRequiredResult):
                        return outcome
                    answer = outcome
        except NeedsInput as needed:
            asked: InputRequiredResult = needed.request
            return asked
        except SagaFlowError as error:
            return replies.error(error)
        own = render(answer.value) if answer.has_value else None
        if own is None and answer.has_value and answer.status == "completed" and "It happened" not in answer.message:
            answer.message += " It happened, but its result does not fit the tool's schema. Do not repeat it."
        return replies.with_receipt(own, answer, has_schema=has_schema)
