"""Making the journal's tables, or bringing them up to date, however many replicas start at once."""

from typing import Any

import psycopg

from sagaflow_mcp.journal import schema
from sagaflow_mcp.model.errors import JournalError


def migrate(connection: psycopg.Connection[Any], prefix: str, place: str) -> None:
    scripts = schema.migrations(prefix, "postgres")
    encoding = connection.info.parameter_status("server_encoding")
    if encoding != "UTF8":
        raise JournalError(f"the database at {place} has the encoding {encoding}. Create one with ENCODING 'UTF8'.")
    version = _version(connection, prefix)
    if version > len(scripts):
        raise JournalError(
            f"the journal at {place} has format {version}, and this sagaflow-mcp knows only up to "
            f"{len(scripts)}. Upgrade sagaflow-mcp."
        )
    if version < len(scripts):
        with connection.transaction():
            connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            connection.execute("SELECT pg_advisory_xact_lock(hashtext(current_schema()), hashtext(%s))", (prefix,))
            for script in scripts[_version(connection, prefix) :]:
                connection.execute(script)
    connection.execute(
        f"DELETE FROM {prefix}commit WHERE at < now() - interval '30 days'"  # those of writers long gone
    )


def _version(connection: psycopg.Connection[Any], prefix: str) -> int:
    exists = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = %s"
    if not connection.execute(exists, (f"{prefix}format",)).fetchall():
        return 0
    [(version,)] = connection.execute(f"SELECT max(version) FROM {prefix}format").fetchall()
    return int(version)
