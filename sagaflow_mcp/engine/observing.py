"""Watching runs and steps without being able to disturb them."""

import logging
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

lazy from opentelemetry import trace
lazy from opentelemetry.trace import StatusCode

from sagaflow_mcp.model.records import Run, Step
from sagaflow_mcp.model.stored import Large

logger = logging.getLogger("sagaflow_mcp")
_NO_SPAN = nullcontext()


class Observer:
    """Told of each change of status that this process commits. What it raises is logged and ignored."""

    def on_run(self, run: Run) -> None:
        pass

    def on_step(self, step: Step) -> None:
        pass


class SizeGuard(Observer):
    """Logs a warning for a step whose result is larger than `max_bytes`."""

    def __init__(self, max_bytes: int = 1024 * 1024) -> None:
        self.max_bytes = max_bytes

    def on_step(self, step: Step) -> None:
        size = len(step.result.body if isinstance(step.result, Large) else step.result or "")
        if step.status == "completed" and size > self.max_bytes:
            logger.warning(
                "Step %s (%s) returned %d bytes, over the guard of %d. Return a reference to large data.",
                *(step.name, step.id, size, self.max_bytes),
            )


def tell(observers: Sequence[Observer], row: Step | Run) -> None:
    for observer in observers:
        try:
            observer.on_step(row) if isinstance(row, Step) else observer.on_run(row)
        except Exception:
            logger.exception("An observer failed")


def span(what: str, name: str, run_id: str, step_id: str = "") -> AbstractContextManager[Any]:
    """An OpenTelemetry span, if the program has the SDK. It never carries arguments or error text."""
    if "opentelemetry.sdk.trace" not in sys.modules:
        return _NO_SPAN
    return trace.get_tracer("sagaflow_mcp").start_as_current_span(
        f"sagaflow.{what} {name}",
        attributes={"sagaflow.run_id": run_id, **({"sagaflow.step_id": step_id} if step_id else {})},
        record_exception=False,
        set_status_on_exception=False,
    )


def note_status(active_span: Any, status: str) -> None:
    if active_span is not None:
        active_span.set_attribute("sagaflow.status", status)
        if status not in ("completed", "undone", "running"):
            active_span.set_status(StatusCode.ERROR)
