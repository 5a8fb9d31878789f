"""The numbered migrations, and the prefix of the tables that they make."""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from sagaflow_mcp.model.errors import UsageError

DEFAULT_PREFIX = "saga_"
_FOLDERS = {"sqlite": "migrations", "postgres": "postgres/migrations"}


def renamer(prefix: str) -> Callable[[str], str]:
    """A function that gives a statement's tables the prefix."""
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,39}", prefix):
        raise UsageError(f"The table prefix {prefix!r} must be 1 to 40 lower-case letters, digits or _.")
    return lru_cache(maxsize=512)(lambda sql: re.sub(rf"\b{DEFAULT_PREFIX}", prefix, sql))


def migrations(prefix: str = DEFAULT_PREFIX, dialect: str = "sqlite") -> list[str]:
    """Script number N takes the journal from version N - 1 to N, and records that it did."""
    rename, folder = renamer(prefix), Path(__file__).parent / _FOLDERS[dialect]
    return [
        rename(
            f"{path.read_text(encoding='utf-8')}\n"
            f"DELETE FROM saga_format;\nINSERT INTO saga_format VALUES ({version});\n"
        )
        for version, path in enumerate(sorted(folder.glob("*.sql")), 1)
    ]
