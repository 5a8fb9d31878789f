"""One connection in libpq's pipeline mode: statements are prepared once, queued, and sent in one round trip."""

import itertools
import re
import selectors
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGresult
from psycopg.types.numeric import FloatLoader

from sagaflow_mcp.journal.queries import Rows

_PREPARED_MAX = 500
_FATAL_ERROR, _SKIPPED = int(pq.ExecStatus.FATAL_ERROR), int(pq.ExecStatus.PIPELINE_ABORTED)
_ESCAPED = re.compile("\x01[\x01\x02]")


def escape(text: str) -> str:
    """PostgreSQL's text cannot hold a NUL. This is reversible, and sorts as the original does."""
    return text.replace("\x01", "\x01\x02").replace("\x00", "\x01\x01")


def _dump(value: Any) -> bytes | None:
    if isinstance(value, str):
        return (escape(value) if "\x00" in value or "\x01" in value else value).encode()
    if value is None or type(value) is bytes:
        return value
    return str(int(value) if type(value) is bool else value).encode()


def _unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(ord(match[0][1]) - 1), text)


def _numbered(sql: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"'[^']*'|\?", lambda match: f"${next(numbers)}" if match[0] == "?" else match[0], sql).encode()


class Wire:
    """Blocks, and is used by one thread at a time. A server that is silent for `patience` seconds is given up."""

    def __init__(self, connection: psycopg.Connection[Any], rename: Callable[[str], str], patience: float) -> None:
        connection.adapters.register_loader("numeric", FloatLoader)
        self._connection, self._pg = connection, connection.pgconn
        self._rename, self.patience = rename, patience
        self._loader = Transformer(connection)
        self._names: dict[str, bytes] = {}
        self._numbers = itertools.count()
        self._queued: list[str | None] = []  # one for each answer to come: the statement, if it is being prepared
        self._socket = self._pg.socket
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._pg.enter_pipeline_mode()

    @property
    def is_open(self) -> bool:
        return not self._connection.closed

    def close(self) -> None:
        self._selector.close()
        self._connection.close()

    def queue(self, sql: str, params: Sequence[Any] = ()) -> None:
        values = [_dump(value) for value in params]
        formats = [int(type(value) is bytes) for value in params] if bytes in map(type, params) else None
        name = self._names.get(sql)
        if name is None:
            name = b""  # unnamed, and so not kept
            if len(self._names) < _PREPARED_MAX:
                name = self._names[sql] = b"s%d" % next(self._numbers)
            self._pg.send_prepare(name, _numbered(self._rename(sql)))
            self._queued.append(sql)
        self._pg.send_query_prepared(name, values, formats)
        self._queued.append(None)

    def send(self) -> list[PGresult]:
        """The results of what was queued, in order. Raises the first error; the statements after it did not run."""
        queued, self._queued = self._queued, []
        results, failed = [], None
        try:
            self._pg.pipeline_sync()
            self._flush()
            for preparing in queued:
                result = self._result()
                status = result.status
                if status == _FATAL_ERROR and failed is None:
                    failed = result
                if preparing is None:
                    results.append(result)
                elif status in (_FATAL_ERROR, _SKIPPED):
                    self._names.pop(preparing, None)
            self._result()  # the end of the pipeline
        except BaseException:
            self.close()
            raise
        if failed is not None:
            raise error_from_result(failed)
        return results

    def fetch(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        self.queue(sql, params)
        return self.rows(self.send()[-1])

    def rows(self, result: PGresult) -> Rows:
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        return [
            tuple([_unescape(value) if type(value) is str and "\x01" in value else value for value in row])
            for row in self._loader.load_rows(0, result.ntuples, tuple)
        ]

    def notified(self, seconds: float) -> list[str]:
        """The payloads of notifications, waiting that long for a first one."""
        notice = self._pg.notifies()
        if notice is None and self._selector.select(seconds):
            self._pg.consume_input()
            notice = self._pg.notifies()
        return [] if notice is None else [each.extra.decode() for each in (notice, *iter(self._pg.notifies, None))]

    def _flush(self) -> None:
        if self._pg.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while self._pg.flush():
                self._wait()
            self._selector.modify(self._socket, selectors.EVENT_READ)

    def _result(self) -> PGresult:
        pg = self._pg
        for _ in range(2):  # libpq gives None between two statements' results
            while pg.is_busy():
                self._wait()
            if (result := pg.get_result()) is not None:
                return result
        raise psycopg.OperationalError("the connection was closed")

    def _wait(self) -> None:
        # The second look is for a process that was itself stopped while the time ran out.
        if not self._selector.select(self.patience) and not self._selector.select(0):
            raise psycopg.OperationalError(f"no answer within {self.patience:g} s")
        self._pg.consume_input()
