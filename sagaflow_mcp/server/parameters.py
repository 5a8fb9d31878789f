"""A function's arguments: validated as the SDK does it, and kept so that they can be compared and read again."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from mcp.server.mcpserver.tools import Tool
from pydantic import BaseModel, ValidationError

from sagaflow_mcp.engine.action import Arguments
from sagaflow_mcp.engine.identity import comparable, is_invented
from sagaflow_mcp.engine.jsonable import has_iterators, listed, revive, to_json
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.values import clip, is_flat


def invalid_arguments(tool: str, error: ValidationError, secrets: Iterable[str] = ()) -> SagaFlowError:
    problems = [f"{'.'.join(map(str, one['loc'])) or 'arguments'}: {one['msg']}" for one in error.errors()[:10]]
    said = clip(masking.mask_text("; ".join(problems), set(secrets)), 1500)
    return SagaFlowError("invalid_arguments", f"{tool} did not run. {said}. Correct that and call again.")


class Parameters:
    def __init__(self, tool: Tool, *, is_write: bool, secret_fields: Callable[[], Collection[str]]) -> None:
        self._tool, self._is_write, self._secret_fields = tool, is_write, secret_fields
        self._model = tool.fn_metadata.arg_model
        self._fields = {field.alias or name: field for name, field in self._model.model_fields.items()}
        # The name of each argument, by the name of its Python parameter.
        self.names = dict(zip(tool._to_keywords(dict.fromkeys(self._fields)), self._fields, strict=True))
        self._has_aliases = list(self._model.model_fields) != list(self._fields)
        self._may_be_json_text = [name for name, field in self._fields.items() if field.annotation is not str]
        schema = repr(self._model.__pydantic_core_schema__)
        self._identity_differs = any(sign in schema for sign in ("default_factory", "'decimal'", "'datetime'"))
        self._has_iterators = has_iterators(schema)

    def unquote(self, given: dict[str, Any]) -> dict[str, Any]:
        has_text = str in map(type, map(given.get, self._may_be_json_text))
        return self._tool.fn_metadata.pre_parse_json(given) if has_text else given

    def parse(self, given: dict[str, Any]) -> Arguments:
        # Dropping an argument in silence could turn "dry_run" misspelt into the real thing.
        if self._is_write and not given.keys() <= self._fields.keys():
            unknown = clip(", ".join(sorted(given.keys() - self._fields.keys())), 200)
            raise SagaFlowError(
                "invalid_arguments",
                f"{self._tool.name} did not run: it has no argument {unknown}. It takes: {', '.join(self._fields)}.",
            )
        secrets: set[str] = set()
        validated = self._validate(given)
        try:
            data = dict(validated) if is_flat(validated) else to_json(_without_sentinels(validated, given), secrets)
        except Exception as error:
            raise SagaFlowError(
                "invalid_arguments",
                f"{self._tool.name} did not run: an argument is not JSON ({type(error).__name__}).",
            ) from None
        values = {one: validated[name] for one, name in self.names.items()} if self._has_aliases else validated
        arguments = Arguments(values, data, secrets=secrets)
        if not self._is_write:
            return arguments
        if self._identity_differs:
            chosen = {
                name: value for name, value in validated.items() if name in given or not is_invented(self._fields[name])
            }
            arguments.identity = to_json(comparable(_without_sentinels(chosen, given)), secrets)
        if data != given:
            self._keep_what_storage_loses(arguments, given, validated)
        return arguments

    def _validate(self, given: dict[str, Any]) -> dict[str, Any]:
        """As the SDK's `validate_arguments`, without looking the model's fields up again for each call."""
        try:
            model = self._model.__pydantic_validator__.validate_python(revive(given))
            validated = dict(model.model_dump_one_level() if self._has_aliases else vars(model))
            return listed(validated) if self._has_iterators else validated
        except ValidationError as error:
            # Some clients send null for what they mean to leave out.
            nulls = [one["loc"] for one in error.errors() if one["input"] is None and one["loc"]]
            if nulls and (cleaned := _without(given, nulls)) != given:
                with suppress(SagaFlowError):
                    return self._validate(cleaned)
            raise invalid_arguments(
                self._tool.name, error, masking.find_secrets(given, self._secret_fields())
            ) from None
        except Exception as error:
            message = f"{self._tool.name} did not run: checking its arguments raised {type(error).__name__}."
            raise SagaFlowError("invalid_arguments", message) from None

    def _read_back(self, data: dict[str, Any]) -> dict[str, Any] | None:
        try:
            return self._validate(data)
        except SagaFlowError:
            return None

    def _keep_what_storage_loses(self, arguments: Arguments, given: dict[str, Any], validated: dict[str, Any]) -> None:
        """A validator may convert its own output again (dollars to cents, say), and a dump may leave things out."""
        data, read_back = arguments.data, self._read_back(arguments.data)
        with suppress(Exception):  # a user's type may refuse to be compared, or to be read field by field
            if read_back == validated:
                return
            sent = to_json(_by_field(given), arguments.secrets)
            tries = (_filled_in(sent, data), sent)
            arguments.given = next((one for one in tries if self._read_back(one) == validated), None)
        is_stable = read_back is not None and to_json(_without_sentinels(read_back, data), set()) == data
        if arguments.given is None and not is_stable:
            arguments.given = to_json(given, arguments.secrets)
        if arguments.identity is None and (is_stable or read_back is None):  # other calls may have the same `data`
            arguments.identity = arguments.given


def _without_sentinels(arguments: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A sentinel default stands for an argument that was left out, and so it is stored."""
    return {name: value for name, value in arguments.items() if name in given or type(value) is not sentinel}


def _by_field(value: Any) -> Any:
    """Models from a Python caller as a client would have sent them, whatever their dumps would hide."""
    if isinstance(value, BaseModel):
        aliases = {name: field.alias for name, field in type(value).model_fields.items()}
        value = {aliases.get(name) or name: item for name, item in value}
    if isinstance(value, dict):
        return {key: _by_field(item) for key, item in value.items()}
    return [_by_field(item) for item in value] if isinstance(value, list | tuple) else value


def _filled_in(sent: Any, data: Any) -> Any:
    """What was sent, with the defaults in `data`, so that none of them is invented anew."""
    if isinstance(sent, dict) and isinstance(data, dict):
        return data | {name: _filled_in(item, data.get(name)) for name, item in sent.items()}
    if isinstance(sent, list) and isinstance(data, list) and len(sent) == len(data):
        return list(map(_filled_in, sent, data, strict=True))
    return sent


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
