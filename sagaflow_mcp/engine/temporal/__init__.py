"""Temporal as the durable engine. It supplies timers, signals and workers; the journal stays the record."""

import os
from importlib.util import find_spec

from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.model.errors import UsageError
lazy from sagaflow_mcp.engine.temporal.dispatcher import Dispatcher

ADDRESS_VARIABLE = "SAGAFLOW_TEMPORAL"


def checked_address(address: str, given_as: str) -> str:
    host, _, port = address.strip().rpartition(":")
    if not host or "@" in host or "/" in host or not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(f"{given_as} must be HOST:PORT, such as localhost:7233.")
    if find_spec("temporalio") is None:
        raise UsageError("Temporal needs an extra: pip install 'sagaflow-mcp[temporal]'")
    return address.strip()


def configured_address() -> str | None:
    address = os.environ.get(ADDRESS_VARIABLE, "").strip()
    return checked_address(address, ADDRESS_VARIABLE) if address else None


def if_configured(engine: Engine) -> Dispatcher | None:
    if (address := configured_address()) is None:
        return None
    return Dispatcher(engine, address)
