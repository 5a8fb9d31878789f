"""A Python function as the engine runs it, with its extras and its result handled as the SDK does."""

import copy
import inspect
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

from mcp.server.mcpserver import Audio, Context, Image
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.server.mcpserver.resolve import resolve_arguments
from mcp.server.mcpserver.tools import Tool
from mcp.types import CallToolResult, ContentBlock, InputRequiredResult, TextContent

from sagaflow_mcp.engine.action import Action, Arguments, Kind
from sagaflow_mcp.engine.current import as_async
from sagaflow_mcp.engine.jsonable import TypedCodec, hints
from sagaflow_mcp.model.errors import NeedsInput, Refused, UsageError
from sagaflow_mcp.model.values import SCALARS
from sagaflow_mcp.server.parameters import Parameters
from sagaflow_mcp.server.replies import sendable

_REPLY = "$sagaflow:reply"
_LITERAL = "$sagaflow:literal"
_CONTENT = (CallToolResult, InputRequiredResult, Image, Audio, *typing.get_args(ContentBlock))


class ErrorResult(Exception):
    """The tool returned isError, which does not say whether anything changed."""


class FunctionTool:
    def __init__(self, tool: Tool, kind: Kind, idle_context: Callable[[], Context]) -> None:
        self.tool, self._idle_context = tool, idle_context
        self.parameters = Parameters(tool, is_write=kind != "read", secret_fields=lambda: self.action.secret_fields)
        self.names = self.parameters.names
        self._call = as_async(tool.fn)
        self._takes_extras = bool(tool.context_kwarg or tool.resolved_params)
        if kind != "read" and (inspect.isgeneratorfunction(tool.fn) or inspect.isasyncgenfunction(tool.fn)):
            raise UsageError(f"{tool.name} is a generator, so calling it would do nothing. Use return, not yield.")
        if kind != "read" and (clash := {"saga_run_id", "saga_repeat_of"} & set(self.names.values())):
            raise UsageError(f"{tool.name} has a parameter {clash.pop()}, which sagaflow adds itself. Rename it.")
        self.action = Action(
            name=tool.name,
            kind=kind,
            run=self._run,
            parse=self.parameters.parse,
            unquote=self.parameters.unquote,
            results=_Results(tool),
            also_refusal=self._is_refusal,
            own_key="idempotency_key" in self.names.values(),
            namespace=getattr(tool.fn, "__globals__", {}),
        )

    async def injected(self, arguments: Arguments, context: Context) -> dict[str, Any] | InputRequiredResult:
        """What the tool takes besides its arguments: its Context, and whatever its resolvers give."""
        tool = self.tool
        extras: dict[str, Any] = {tool.context_kwarg: context} if tool.context_kwarg else {}
        if not tool.resolved_params:
            return extras
        by_alias = {self.names[name]: value for name, value in arguments.values.items() if name in self.names}
        resolved = await resolve_arguments(tool.resolved_params, tool.resolver_plans, by_alias, context)
        return resolved if isinstance(resolved, InputRequiredResult) else extras | resolved

    async def _injected_with_no_client(self, arguments: Arguments) -> dict[str, Any]:
        try:
            extras = await self.injected(arguments, self._idle_context())
        except Exception as error:
            raise Refused(f"its resolvers failed with no client connected ({type(error).__name__})") from error
        if isinstance(extras, InputRequiredResult):
            raise Refused("it must ask its client a question, and no client is connected")
        return extras

    async def _run(self, arguments: Arguments) -> Any:
        extras = arguments.request
        if extras is None:
            extras = await self._injected_with_no_client(arguments) if self._takes_extras else {}
        action, values = self.action, arguments.values
        if action.retry or action.retry_safe or action.state or action.check:
            values = copy.deepcopy(values)  # they are needed again, whatever the tool does to them
        result = await self._call(**values, **extras)
        if not _is_content(result.__class__):
            return result
        if isinstance(result, InputRequiredResult):
            raise NeedsInput(result)
        if isinstance(result, CallToolResult) and result.is_error and self.action.kind != "read":
            raise ErrorResult(" ".join(block.text for block in result.content if isinstance(block, TextContent)))
        return result

    def _is_refusal(self, error: BaseException) -> bool:
        return is_tool_refusal(self.action, error)

    def convert(self, value: Any) -> CallToolResult | InputRequiredResult:
        result = self.tool.fn_metadata.convert_result(value)
        return sendable(result) if isinstance(result, CallToolResult) else result

    def render(self, value: Any) -> CallToolResult | None:
        """The result as the SDK would send it; None if it does not fit the tool's schema."""
        try:
            result = self.convert(value)
        except Exception:
            return None
        return result if isinstance(result, CallToolResult) else None


def is_tool_refusal(action: Action, error: BaseException) -> bool:
    """A ToolError raised while handling, say, a timeout says no more than the timeout did."""
    if not isinstance(error, ToolError) or isinstance(error, UnexpectedToolError):
        return False
    behind = error.__cause__ or error.__context__
    return behind is None or action.is_refusal(behind)


@cache
def _is_content(kind: Any) -> bool:
    """Kept for each type, because checking against pydantic's classes is slow."""
    return issubclass(kind, _CONTENT)


class _Results(TypedCodec):
    """Content blocks are stored as the reply that they make, so that a replay is the same reply."""

    def __init__(self, tool: Tool) -> None:
        super().__init__(hints(tool.fn).get("return", Any))
        self._tool = tool

    def dump(self, value: Any, secrets: set[str]) -> Any:
        if type(value) in SCALARS:
            return value
        if any(_is_content(item.__class__) for item in (value if isinstance(value, list | tuple) else [value])):
            reply = self._tool.fn_metadata.convert_result(value)
            return {_REPLY: reply.model_dump(mode="json", by_alias=True, exclude_none=True)}
        data = super().dump(value, secrets)
        return {_LITERAL: data} if isinstance(data, dict) and (_REPLY in data or _LITERAL in data) else data

    def load(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return super().load(data)
        return CallToolResult.model_validate(data[_REPLY]) if _REPLY in data else super().load(data.get(_LITERAL, data))
