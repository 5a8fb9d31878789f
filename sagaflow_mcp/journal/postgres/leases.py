"""Ownership across machines: each owner holds a lease, renewed from a thread that no tool can block."""

import threading
import time
from collections.abc import Callable

import psycopg

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.postgres.wire import Wire
from sagaflow_mcp.model.records import Owner

CHANNEL = "'saga_due_' || 'saga_format'::regclass::oid"
_STOP_SECONDS = 0.2
_RENEW = """UPDATE saga_lease SET renewed_at = clock_timestamp()
            WHERE owner = ANY (string_to_array(?, ' ')) RETURNING owner"""
# Nobody could renew while the server was down, so every lease starts afresh when it comes up.
_EXPIRED = """SELECT o.id FROM saga_owner o LEFT JOIN saga_lease l ON l.owner = o.id
              WHERE l.owner IS NULL
                 OR greatest(l.renewed_at, pg_postmaster_start_time()) + l.length < clock_timestamp()"""


class Leases:
    """Its own connection also hears of due work, and keeps the server's time."""

    def __init__(self, connect: Callable[[], Wire], seconds: float) -> None:
        self.seconds = seconds
        self.on_notice: Callable[[str], None] = lambda payload: None
        self.ever_held: set[str] = set()
        self._connect = connect
        self._renewing: set[str] = set()
        self._ended: set[str] = set()
        self._expired: set[str] = set()
        self._offset = time.time() - time.monotonic()
        self._stopping = threading.Event()

    def now(self) -> float:
        """The server's time, which all replicas agree on."""
        return time.monotonic() + self._offset

    def hold(self, owner: Owner) -> None:
        self.ever_held.add(owner.id)

    def granted(self, owner_id: str) -> None:
        self._renewing.add(owner_id)

    def end(self, owner_id: str) -> None:
        self._ended.add(owner_id)
        self._renewing.discard(owner_id)

    def is_gone(self, owner: Owner) -> bool:
        # A lease of our own that ran out can still be renewed, for as long as nobody has taken its work.
        return owner.id in (self._ended if owner.id in self.ever_held else self._expired)

    def release(self, owner: Owner) -> None:
        if owner.id in self.ever_held:
            self.end(owner.id)

    def start(self) -> None:
        wire = self._listen()
        self._renew(wire)
        self._stopping = threading.Event()
        threading.Thread(target=self._keep, args=(wire, self._stopping), name="sagaflow-lease", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _listen(self) -> Wire:
        wire = self._connect()
        wire.patience = max(self.seconds / 3, 1)  # leaves time to renew on a new connection
        wire.fetch(f"DO $$ BEGIN EXECUTE format('LISTEN %I', {CHANNEL}); END $$")
        return wire

    def _keep(self, wire: Wire, stopping: threading.Event) -> None:
        interval = min(self.seconds / 5, 1.0)
        due = time.monotonic() + interval
        while not stopping.is_set():
            try:
                if not wire.is_open:
                    wire = self._listen()
                if time.monotonic() >= due:
                    self._renew(wire)
                    due = time.monotonic() + interval
                for payload in set(wire.notified(min(due - time.monotonic(), _STOP_SECONDS))):
                    self.on_notice(payload)
            except psycopg.Error:
                wire.close()
                self._expired = set()
                stopping.wait(_STOP_SECONDS)
        wire.close()

    def _renew(self, wire: Wire) -> None:
        held = self._renewing.copy()
        wire.queue(_RENEW, (" ".join(held),))
        wire.queue(_EXPIRED)
        wire.queue("SELECT extract(epoch FROM clock_timestamp())")
        asked = time.monotonic()
        renewed, expired, [server_time] = (queries.column(wire.rows(result)) for result in wire.send())
        # The server read its clock between the question and the answer. Move only as far as that demands.
        self._offset = min(max(self._offset, server_time - time.monotonic()), server_time - asked)
        self._expired = set(expired)
        for owner_id in held.difference(renewed) & self._renewing:
            self.end(owner_id)
