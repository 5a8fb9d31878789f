"""A Python function as the engine runs it, with its arguments and result read as the SDK reads them."""

import copy
import dataclasses
import decimal
import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from mcp.server.mcpserver import Audio, Context, Image
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.server.mcpserver.resolve import resolve_arguments
from mcp.server.mcpserver.tools import Tool
from mcp.types import CallToolResult, ContentBlock, InputRequiredResult, TextContent
from pydantic import BaseModel, ValidationError

from sagaflow_mcp.engine.action import Action, Arguments, Kind
from sagaflow_mcp.engine.current import as_async
from sagaflow_mcp.engine.jsonable import TypedCodec, hints, revive, to_json
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import NeedsInput, Refused, SagaFlowError, UsageError
from sagaflow_mcp.model.values import SCALARS, clip, is_flat

_REPLY = "$sagaflow:reply"
_LITERAL = "$sagaflow:literal"
_CONTENT = (CallToolResult, InputRequiredResult, Image, Audio, *typing.get_args(ContentBlock))
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[])
_EMPTY_FACTORIES = (list, dict, set, tuple, frozenset)


class ErrorResult(Exception):
    """The tool returned isError, which does not say whether anything changed."""


def invalid_arguments(tool: str, error: ValidationError, secrets: typing.Iterable[str] = ()) -> SagaFlowError:
    problems = [f"{'.'.join(map(str, one['loc'])) or 'arguments'}: {one['msg']}" for one in error.errors()[:10]]
    said = clip(masking.mask_text("; ".join(problems), set(secrets)), 1500)
    return SagaFlowError("invalid_arguments", f"{tool} did not run. {said}. Correct that and call again.")


class FunctionTool:
    def __init__(self, tool: Tool, kind: Kind, idle_context: Callable[[], Context]) -> None:
        self.tool, self._idle_context = tool, idle_context
        self._model = tool.fn_metadata.arg_model
        self._fields = {field.alias or name: field for name, field in self._model.model_fields.items()}
        self.parameters = list(tool._to_keywords(dict.fromkeys(self._fields)))
        self.names = dict(zip(self.parameters, self._fields, strict=True))
        self._has_aliases = list(self._model.model_fields) != list(self._fields)
        self._may_be_json_text = [name for name, field in self._fields.items() if field.annotation is not str]
        schema = repr(self._model.__pydantic_core_schema__)
        self._identity_differs = "default_factory" in schema or "'decimal'" in schema
        self._call = as_async(tool.fn)
        self._takes_extras = bool(tool.context_kwarg or tool.resolved_params)
        if kind != "read" and (inspect.isgeneratorfunction(tool.fn) or inspect.isasyncgenfunction(tool.fn)):
            raise UsageError(f"{tool.name} is a generator, so calling it would do nothing. Use return, not yield.")
        if kind != "read" and (clash := {"saga_run_id", "saga_repeat_of"} & self._fields.keys()):
            raise UsageError(f"{tool.name} has a parameter {clash.pop()}, which sagaflow adds itself. Rename it.")
        self.action = Action(
            name=tool.name,
            kind=kind,
            run=self._run,
            parse=self.parse,
            unquote=self._unquote,
            results=_Results(tool),
            also_refusal=self._is_refusal,
            own_key="idempotency_key" in self._fields,
            namespace=getattr(tool.fn, "__globals__", {}),
        )

    def _unquote(self, given: dict[str, Any]) -> dict[str, Any]:
        has_text = str in map(type, map(given.get, self._may_be_json_text))
        return self.tool.fn_metadata.pre_parse_json(given) if has_text else given

    def parse(self, given: dict[str, Any]) -> Arguments:
        # Dropping an argument in silence could turn "dry_run" misspelt into the real thing.
        if self.action.kind != "read" and not given.keys() <= self._fields.keys():
            unknown = clip(", ".join(sorted(given.keys() - self._fields.keys())), 200)
            raise SagaFlowError(
                "invalid_arguments",
                f"{self.tool.name} did not run: it has no argument {unknown}. It takes: {', '.join(self._fields)}.",
            )
        secrets: set[str] = set()
        validated = self._validate(given)
        try:
            data = dict(validated) if is_flat(validated) else to_json(validated, secrets)
        except Exception as error:
            raise SagaFlowError(
                "invalid_arguments",
                f"{self.tool.name} did not run: an argument is not JSON ({type(error).__name__}).",
            ) from None
        values = {one: validated[name] for one, name in self.names.items()} if self._has_aliases else validated
        arguments = Arguments(values, data, secrets=secrets)
        if self.action.kind == "read":
            return arguments
        if self._identity_differs:
            chosen = {
                name: value for name, value in validated.items() if name in given or not _invented(self._fields[name])
            }
            arguments.identity = to_json(_identity(chosen), secrets)
        if data != given and not self._survives_storage(data):
            arguments.given = to_json(given, secrets)
        return arguments

    def _validate(self, given: dict[str, Any]) -> dict[str, Any]:
        """As the SDK's `validate_arguments`, without looking the model's fields up again for each call."""
        try:
            model = self._model.__pydantic_validator__.validate_python(revive(given))
            return dict(model.model_dump_one_level() if self._has_aliases else vars(model))
        except ValidationError as error:
            # Some clients send null for what they mean to leave out.
            nulls = [one["loc"] for one in error.errors() if one["input"] is None and one["loc"]]
            if nulls and (cleaned := _without(given, nulls)) != given:
                with suppress(SagaFlowError):
                    return self._validate(cleaned)
            raise invalid_arguments(
                self.tool.name, error, masking.find_secrets(given, self.action.secret_fields)
            ) from None
        except Exception as error:
            message = f"{self.tool.name} did not run: checking its arguments raised {type(error).__name__}."
            raise SagaFlowError("invalid_arguments", message) from None

    def _survives_storage(self, data: dict[str, Any]) -> bool:
        """A validator that converts (dollars to cents, say) must not be applied to its own output later."""
        try:
            return bool(to_json(self._validate(data), set()) == data)
        except SagaFlowError:
            return False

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

    def render(self, value: Any) -> CallToolResult | None:
        """The result as the SDK would send it; None if it does not fit the tool's schema."""
        try:
            result = self.tool.fn_metadata.convert_result(value)
        except Exception:
            return None
        return result if isinstance(result, CallToolResult) else None


def is_tool_refusal(action: Action, error: BaseException) -> bool:
    """A ToolError raised while handling, say, a timeout says no more than the timeout did."""
    if not isinstance(error, ToolError) or isinstance(error, UnexpectedToolError):
        return False
    behind = error.__cause__ or error.__context__
    return behind is None or action.is_refusal(behind)


def _invented(field: Any) -> bool:
    return field.default_factory is not None and field.default_factory not in _EMPTY_FACTORIES


def _identity(value: Any) -> Any:
    """Without what would make a retry look new: an id or time that a default made up, or 1.50 for 1.5."""
    if isinstance(value, decimal.Decimal):
        return value.normalize(_EXACT)
    if dataclasses.is_dataclass(value):
        return {field.name: _identity(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {
            name: _identity(item)
            for name, item in value
            if name in value.model_fields_set or name not in fields or not _invented(fields[name])
        }
    if isinstance(value, dict):
        return {key: _identity(item) for key, item in value.items()}
    return [_identity(item) for item in value] if isinstance(value, list | tuple) else value


def _without(value: Any, paths: list[tuple[int | str, ...]]) -> Any:
    if not paths:
        return value
    if isinstance(value, list):
        return [_without(item, [path[1:] for path in paths if path[:1] == (at,)]) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    return {
        name: _without(item, [path[1:] for path in paths if path[:1] == (name,)])
        for name, item in value.items()
        if not (item is None and any(path[:1] == (name,) for path in paths))
    }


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
