"""Values without what would make a retry look new: a made-up id, 1.50 for 1.5, or another time zone."""

import dataclasses
import decimal
import string
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[])
_EMPTY_FACTORIES = (list, dict, set, tuple, frozenset)
_DIGITS_WRITTEN_OUT = 30


def is_invented(field: FieldInfo) -> bool:
    return field.default_factory is not None and field.default_factory not in _EMPTY_FACTORIES


def one_spelling(number: decimal.Decimal) -> decimal.Decimal:
    """50 for 50.00, and not the 5E+1 that normalising alone gives."""
    number = number.normalize(_EXACT)
    return decimal.Decimal(f"{number:f}") if abs(number.adjusted()) < _DIGITS_WRITTEN_OUT else number


def comparable(value: Any) -> Any:
    if isinstance(value, decimal.Decimal):
        return one_spelling(value)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        with suppress(OverflowError):  # at the very ends of the calendar
            return value.astimezone(UTC)
    if dataclasses.is_dataclass(value):
        return {field.name: comparable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {
            name: comparable(item)
            for name, item in value
            if name in value.model_fields_set or name not in fields or not is_invented(fields[name])
        }
    if isinstance(value, dict | frozendict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return {comparable(item) if isinstance(item, decimal.Decimal | datetime) else item for item in value}
    return [comparable(item) for item in value] if isinstance(value, list | tuple) else value


class Template(string.Formatter):
    """Fills in a `key=` or a `resource=` so that equal values give equal text."""

    def format_field(self, value: Any, format_spec: str) -> Any:
        if format_spec:
            return format(value, format_spec)
        return str(int(value)) if type(value) is float and value.is_integer() else format(comparable(value))
