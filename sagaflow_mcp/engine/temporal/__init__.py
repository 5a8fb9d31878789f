"""Temporal as the durable engine. It supplies timers, signals and workers; the journal stays the record."""

import os
from typing import TYPE_CHECKING

from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.model.errors import UsageError

if TYPE_CHECKING:
    from sagaflow_mcp.engine.temporal.dispatcher import Dispatcher

ADDRESS_VARIABLE = "SAGAFLOW_TEMPORAL"


def if_configured(engine: Engine) -> "Dispatcher | None":
    address = os.environ.get(ADDRESS_VARIABLE, "").strip()
    if not address:
        return None
    if "@" in address or "/" in address or not address.rpartition(":")[2].isdigit():
        raise UsageError(f"{ADDRESS_VARIABLE} must be HOST:PORT, such as localhost:7233.")
    try:
        from sagaflow_mcp.engine.temporal.dispatcher import Dispatcher
    except ImportError as error:
        raise UsageError("Temporal needs an extra: pip install 'sagaflow-mcp[temporal]'") from error
    return Dispatcher(engine, address)
