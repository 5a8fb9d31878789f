"""Python values as JSON and back, with secrets revealed to the vault rather than lost."""

import base64
import dataclasses
import inspect
import typing
from annotationlib import Format
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic_core import to_jsonable_python

from sagaflow_mcp.engine.action import Codec
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.values import SCALARS, canonical, is_flat

_BYTES = "$sagaflow:bytes"


def to_json(value: Any, secrets: set[str]) -> Any:
    if type(value) in SCALARS:
        return value
    if isinstance(value, dict | frozendict):
        return {
            key if type(key) is str else str(to_json(key, secrets)): to_json(item, secrets)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [to_json(item, secrets) for item in value]
    if isinstance(value, BaseModel):
        return to_json(value.model_dump(by_alias=True, round_trip=True, warnings=False), secrets)
    if isinstance(value, set | frozenset):
        return sorted((to_json(item, secrets) for item in value), key=canonical)
    if isinstance(value, SecretStr | SecretBytes | Secret):
        revealed = to_json(value.get_secret_value(), secrets)
        secrets.update([revealed] if isinstance(revealed, str) else masking.leaves(revealed))
        if isinstance(value, SecretBytes):
            secrets.add(value.get_secret_value().decode(errors="replace"))
        elif isinstance(revealed, int | float):
            secrets.add(str(revealed))
        secrets.discard("")
        return revealed
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: to_json(getattr(value, field.name), secrets) for field in dataclasses.fields(value)}
    if isinstance(value, Iterator):
        raise TypeError("an iterator would be used up by storing it")
    return to_jsonable_python(value)


def revive(data: Any) -> Any:
    """A copy of JSON from `to_json`, with its bytes back."""
    if isinstance(data, dict):
        if len(data) == 1 and _BYTES in data:
            return base64.b64decode(data[_BYTES])
        return dict(data) if is_flat(data) else {key: revive(item) for key, item in data.items()}
    return [revive(item) for item in data] if isinstance(data, list) else data


def has_iterators(core_schema: object) -> bool:
    return "'generator'" in str(core_schema)


def listed(value: Any) -> Any:
    """pydantic gives an `Iterable` as an iterator, which recording it would use up."""
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    if isinstance(value, BaseModel) or hasattr(type(value), "__dataclass_fields__"):
        fields = getattr(value, "__dict__", {})
        fields.update(listed(fields))
    return [listed(item) for item in value] if isinstance(value, list | Iterator) else value


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Even if an annotation names a type that is imported only for type checkers."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except NameError, TypeError:
        return {}


def first_parameter_type(function: Callable[..., Any]) -> Any:
    found = hints(function)
    return found.get(next(iter(signature_of(function).parameters), ""), Any) if found else Any


class TypedCodec(Codec):
    """Rebuilds values as an annotated type."""

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = annotation
        self._adapter: TypeAdapter[Any] | None = None
        self._has_iterators = False

    def dump(self, value: Any, secrets: set[str]) -> Any:
        return to_json(value, secrets)

    def load(self, data: Any) -> Any:
        if type(data) is self.annotation and type(data) in SCALARS:
            return data
        if self.annotation is Any:
            return revive(data)
        if self._adapter is None:
            try:
                self._adapter = TypeAdapter(self.annotation)
            except Exception:  # a type that pydantic cannot build is handed back as JSON
                self.annotation = Any
                return revive(data)
            self._has_iterators = has_iterators(self._adapter.core_schema)
        value = self._adapter.validate_python(revive(data), strict=False, by_alias=True, by_name=True)
        return listed(value) if self._has_iterators else value

    def require_alike(self, value: Any, rebuilt: Any) -> None:
        if self._adapter is not None and (kind := _distorted(value, rebuilt)):
            raise ValueError(
                f"{kind.__name__} reads its own JSON back as another value, so its undo would get the wrong one. "
                "Look for a serialization_alias, a validator that converts, or a field with init=False"
            )


def _distorted(value: Any, rebuilt: Any) -> type | None:
    """The first model or dataclass in a value that was rebuilt with other contents."""
    if type(value) is not type(rebuilt):  # plain JSON that its annotation has shaped
        return None
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return type(value) if canonical(to_json(value, set())) != canonical(to_json(rebuilt, set())) else None
    if isinstance(value, dict):
        value, rebuilt = list(value.values()), [rebuilt.get(key) for key in value]
    if not isinstance(value, list | tuple):
        return None
    return next(filter(None, map(_distorted, value, rebuilt, strict=False)), None)
