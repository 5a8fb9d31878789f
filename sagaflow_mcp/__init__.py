"""A safety layer for AI agents' tool calls: recorded, undoable, never doubled, held when irreversible."""

# The MCP SDK takes a second to load, and the command line mostly does without it.
lazy from sagaflow_mcp.engine.answers import CallResult
lazy from sagaflow_mcp.engine.body import Proposed
lazy from sagaflow_mcp.engine.current import current_step
lazy from sagaflow_mcp.engine.observing import Observer, SizeGuard
lazy from sagaflow_mcp.engine.verbs import current_run, sleep, step, wait_for_event
lazy from sagaflow_mcp.engine.webhook import Webhook
lazy from sagaflow_mcp.flow import SagaFlow
lazy from sagaflow_mcp.model.errors import CannotUndo, Refused, SagaError, SagaFlowError, UsageError
lazy from sagaflow_mcp.model.records import Event
lazy from sagaflow_mcp.model.settings import Budget, Limits, Retry

__all__ = [
    "Budget",
    "CallResult",
    "CannotUndo",
    "Event",
    "Limits",
    "Observer",
    "Proposed",
    "Refused",
    "Retry",
    "SagaError",
    "SagaFlow",
    "SagaFlowError",
    "SizeGuard",
    "UsageError",
    "Webhook",
    "current_run",
    "current_step",
    "sleep",
    "step",
    "wait_for_event",
]
