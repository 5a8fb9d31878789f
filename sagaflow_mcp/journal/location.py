"""Where the journal is."""

import os
import re
from pathlib import Path

import platformdirs

from sagaflow_mcp.journal.driver import AnyDriver, SharedDriver
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.model.errors import JournalError

Location = str | os.PathLike[str] | AnyDriver | None
# Set for a server that the command line or the console starts, to carry out a person's decision.
STARTED_FOR_WORK = "SAGAFLOW_STARTED_FOR_WORK"
_LIBPQ_KEYWORD = re.compile(
    r"(^|[\s;?&'\"])(host|hostaddr|port|dbname|database|server|user|password|passfile|service|sslmode)\s*=", re.I
)


def default_path() -> Path:
    return (platformdirs.user_data_path("sagaflow-mcp", appauthor=False) / "journal.db").resolve()


def driver_for(location: Location = None, table_prefix: str | None = None) -> AnyDriver:
    """The driver for a location, else for SAGAFLOW_JOURNAL, else for the user's own journal."""
    if location is not None and not isinstance(location, str | os.PathLike):
        return location
    place = os.fspath(location or os.environ.get("SAGAFLOW_JOURNAL") or default_path())
    prefix = table_prefix or os.environ.get("SAGAFLOW_TABLE_PREFIX") or None
    if url := re.match(r"\s*([\w+]{2,}):/", place):
        return _server_driver(url[1], place.strip(), prefix)
    if _LIBPQ_KEYWORD.search(place):  # as a file's name, it would put the password on disk and in messages
        raise JournalError(
            "a journal is a file's path or a postgresql:// URL, and this looks like PostgreSQL's keyword=value form. "
            "Write it as postgresql://USER@HOST/DATABASE."
        )
    return SqliteDriver(None if place == ":memory:" else Path(os.path.expanduser(place)).resolve(), prefix)


def _server_driver(scheme: str, url: str, prefix: str | None) -> SharedDriver:
    if not url.startswith(("postgresql://", "postgres://")):
        raise JournalError(f"a journal is a file's path or a postgresql:// URL, and this starts with {scheme}:/.")
    try:
        from sagaflow_mcp.journal.postgres.driver import PostgresDriver
    except ImportError as error:
        raise JournalError("a PostgreSQL journal needs an extra: pip install 'sagaflow-mcp[postgres]'") from error
    return PostgresDriver(url, prefix)


def location_of(driver: AnyDriver) -> str:
    """What leads another process to the same journal. Unlike `driver.place`, it may hold a password."""
    return driver.url if isinstance(driver, SharedDriver) else driver.place


def must_match_target(driver: AnyDriver) -> bool:
    """Naming a journal says that its servers are one; the shared default journal says no such thing."""
    return driver.place == str(default_path()) or bool(os.environ.get(STARTED_FOR_WORK))
