"""Checking a write's arguments against the upstream's schema, before anything is recorded."""

from copy import deepcopy
from functools import cached_property
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import validator_for
from mcp.types import Tool
from referencing import Registry

from sagaflow_mcp.engine.action import Arguments
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.values import clip

_PROBLEMS_LISTED = 10


class Schema:
    def __init__(self, tool: Tool, secret_fields: frozenset[str] = frozenset()) -> None:
        self._name, self._schema, self._secret_fields = tool.name, tool.input_schema, secret_fields
        self.properties: dict[str, Any] = self._schema.get("properties", {})
        described = {name: one for name, one in self.properties.items() if isinstance(one, dict)}
        self._defaults = {name: one["default"] for name, one in described.items() if "default" in one}

    @cached_property
    def _validator(self) -> Any:
        # An empty registry, so that a schema's references never reach the network.
        return validator_for(self._schema, Draft202012Validator)(self._schema, registry=Registry())

    def _errors(self, given: dict[str, Any]) -> list[ValidationError]:
        try:
            return list(self._validator.iter_errors(given))
        except Exception:  # a schema that cannot be read here is left to its server
            return []

    def mended(self, given: dict[str, Any]) -> dict[str, Any]:
        copy = deepcopy(given)
        for error in self._errors(given):
            _mend(copy, error)
        return copy

    def parse(self, given: dict[str, Any]) -> Arguments:
        """`data` is what is sent. `values` is what the upstream makes of it, and so what a policy sees."""
        if self._errors(given) and (errors := self._errors(given := self.mended(given))):
            raise self._invalid(given, errors)
        values = self._defaults | given
        return Arguments(values, given, identity=values if self._defaults else None)

    def _invalid(self, given: dict[str, Any], errors: list[ValidationError]) -> SagaFlowError:
        problems = []
        for error in errors[:_PROBLEMS_LISTED]:
            # Most of the library's messages quote the value, which may be a secret or megabytes long.
            about_names = error.validator in ("required", "additionalProperties")
            said = error.message if about_names else f"it must fit {error.validator}: {error.validator_value}"
            problems.append(f"{'.'.join(map(str, error.absolute_path)) or 'arguments'}: {clip(said, 300)}")
        text = masking.mask_text("; ".join(problems), set(masking.find_secrets(given, self._secret_fields)))
        return SagaFlowError("invalid_arguments", f"{self._name} did not run. {text}. Correct that and call again.")


def _mend(given: dict[str, Any], error: ValidationError) -> None:
    """Clients send null for what they mean to leave out, and a flag as text."""
    if not error.absolute_path:
        return
    *route, last = error.absolute_path
    holder: Any = given
    for part in route:
        holder = holder[part]
    if error.instance is None and isinstance(holder, dict):
        holder.pop(last, None)
    elif error.instance in ("true", "false"):
        holder[last] = error.instance == "true"
