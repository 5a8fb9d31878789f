"""A PostgreSQL URL: connecting to it, and speaking of it without its password."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from sagaflow_mcp.model.errors import JournalError

_LEASE_SECONDS = 10.0
_LEASE = re.compile(r"(?<=[?&])lease=([^&]*)&?")  # the one parameter that is not libpq's
_DEFAULTS = {"connect_timeout": 5, "fallback_application_name": "sagaflow-mcp", "target_session_attrs": "read-write"}
_MALFORMED = (
    "the journal's URL cannot be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any @, /, ?, % or space in the password percent-encoded."
)


class Address:
    def __init__(self, url: str) -> None:
        # Neither libpq's message nor the parts are shown: a password that was split wrongly is in them.
        try:
            parts = {name: str(value) for name, value in conninfo_to_dict(_LEASE.sub("", url).rstrip("?&")).items()}
        except psycopg.Error, UnicodeError:
            raise JournalError(_MALFORMED) from None
        user, host, port, database = (parts.get(name, "") for name in ("user", "host", "port", "dbname"))
        if "@" in host + database or port.strip("0123456789,"):
            raise JournalError(_MALFORMED)
        lease = match[1] if (match := _LEASE.search(url)) else str(_LEASE_SECONDS)
        if not re.fullmatch(r"[1-9][0-9]{0,4}(\.[0-9]+)?", lease):
            raise JournalError("lease= in the journal's URL must be a number of seconds, from 1 to 99999.")
        self.lease = float(lease)
        self.shown = f"postgresql://{user and f'{user}@'}{host}{port and f':{port}'}/{database}"
        self._parts: dict[str, Any] = {**_DEFAULTS, **parts, "client_encoding": "utf8"}

    def connect(self, **settings: str) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self._parts, autocommit=True, prepare_threshold=None)
        try:
            connection.execute(
                "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS settings (name, value)",
                (list(settings), list(settings.values())),
            )
        except BaseException:
            connection.close()
            raise
        return connection
