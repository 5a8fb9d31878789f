"""What a function's own text names, without its source."""

from collections.abc import Iterator
from types import CodeType
from typing import Any


def words_in(code: CodeType) -> Iterator[Any]:
    """Its globals, captured variables, attributes and literals, and those of the functions inside it."""
    yield from code.co_names + code.co_freevars
    for constant in code.co_consts:
        yield from (constant.co_name, *words_in(constant)) if isinstance(constant, CodeType) else [constant]
