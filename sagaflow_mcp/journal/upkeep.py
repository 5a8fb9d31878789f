"""Backing up and checking a journal file."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from sagaflow_mcp.journal.driver import AnyDriver
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.model.errors import UsageError


def backup(driver: AnyDriver, to: Path, *, with_key: bool = False) -> None:
    """A consistent copy in one new, owner-only file. Its key goes where a journal at that path looks for it."""
    if not isinstance(driver, SqliteDriver) or driver.path is None or driver.key_path is None:
        raise UsageError("Only a journal in a SQLite file can be backed up this way. For PostgreSQL, use pg_dump.")
    key_copy, made = Path(f"{to}.key"), []
    try:
        for path in (to, key_copy) if with_key else (to,):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            made.append(path)
        with closing(sqlite3.connect(driver.path)) as source, closing(sqlite3.connect(to)) as copy:
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
        if with_key:
            shutil.copyfile(driver.key_path, key_copy)
        made.clear()
    except FileExistsError as error:
        raise UsageError(f"{error.filename} exists already, so no backup was made. Name a new file.") from error
    except OSError as error:
        raise UsageError(f"{error.filename or to}: {error.strerror}, so no backup was made.") from error
    except sqlite3.Error as error:
        raise UsageError(f"The journal could not be copied, so no backup was made: {error}.") from error
    finally:
        for path in made:
            path.unlink(missing_ok=True)


def damage(driver: AnyDriver) -> list[str]:
    """What SQLite's own check finds wrong with a journal file."""
    if not isinstance(driver, SqliteDriver) or driver.path is None:
        return []
    try:
        with closing(sqlite3.connect(driver.path)) as connection:
            return [found for (found,) in connection.execute("PRAGMA quick_check(3)") if found != "ok"]
    except sqlite3.Error as error:
        return [str(error)]
