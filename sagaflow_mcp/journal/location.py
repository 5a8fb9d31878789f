"""Where the journal is."""

import os
from pathlib import Path

import platformdirs

from sagaflow_mcp.journal.driver import Driver
from sagaflow_mcp.journal.sqlite import SqliteDriver

Location = str | os.PathLike[str] | Driver | None
# Set for a server that the command line or the console starts, to carry out a person's decision.
STARTED_FOR_WORK = "SAGAFLOW_STARTED_FOR_WORK"


def default_path() -> Path:
    return (platformdirs.user_data_path("sagaflow-mcp", appauthor=False) / "journal.db").resolve()


def driver_for(location: Location = None, table_prefix: str | None = None) -> Driver:
    """The driver for a location, else for SAGAFLOW_JOURNAL, else for the user's own journal."""
    if location is not None and not isinstance(location, str | os.PathLike):
        return location
    place = os.fspath(location or os.environ.get("SAGAFLOW_JOURNAL") or default_path())
    prefix = table_prefix or os.environ.get("SAGAFLOW_TABLE_PREFIX") or None
    return SqliteDriver(None if place == ":memory:" else Path(place).expanduser().resolve(), prefix)


def must_match_target(driver: Driver) -> bool:
    """Naming a journal says that its servers are one; the shared default journal says no such thing."""
    return driver.place == str(default_path()) or bool(os.environ.get(STARTED_FOR_WORK))
