"""The desk's own database. The demo counts effects here, never in the journal."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

_SETUP = """
CREATE TABLE invoice (id INTEGER PRIMARY KEY, card TEXT NOT NULL);
CREATE TABLE payment (id INTEGER PRIMARY KEY, invoice INTEGER NOT NULL, cents INTEGER NOT NULL, reference TEXT);
CREATE TABLE email (recipient TEXT NOT NULL, body TEXT NOT NULL);
CREATE TABLE process (pid INTEGER NOT NULL);
INSERT INTO invoice VALUES (4021, 'good'), (4022, 'good'), (4023, 'expired'), (4024, 'slow');
"""


class Books:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "books.db"

    def create(self) -> None:
        with closing(sqlite3.connect(self._path)) as database:
            database.executescript(_SETUP)

    def column(self, sql: str, *values: object) -> list[Any]:
        """Run one statement, commit it, and give the first column of its rows."""
        with closing(sqlite3.connect(self._path, timeout=30)) as database, database:
            return [row[0] for row in database.execute(sql, values)]

    def payments(self, invoice: int) -> list[int]:
        return self.column("SELECT cents FROM payment WHERE invoice = ? ORDER BY id", invoice)

    def emails(self) -> list[str]:
        return self.column("SELECT body FROM email")
