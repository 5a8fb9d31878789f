"""A safety layer for AI agents' tool calls: recorded, undoable, never doubled, held when irreversible."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sagaflow_mcp.engine.answers import CallResult as CallResult
    from sagaflow_mcp.engine.body import Proposed as Proposed
    from sagaflow_mcp.engine.current import current_step as current_step
    from sagaflow_mcp.engine.observing import Observer as Observer
    from sagaflow_mcp.engine.observing import SizeGuard as SizeGuard
    from sagaflow_mcp.engine.verbs import current_run as current_run
    from sagaflow_mcp.engine.verbs import sleep as sleep
    from sagaflow_mcp.engine.verbs import step as step
    from sagaflow_mcp.engine.verbs import wait_for_event as wait_for_event
    from sagaflow_mcp.engine.webhook import Webhook as Webhook
    from sagaflow_mcp.flow import SagaFlow as SagaFlow
    from sagaflow_mcp.model.errors import CannotUndo as CannotUndo
    from sagaflow_mcp.model.errors import Refused as Refused
    from sagaflow_mcp.model.errors import SagaError as SagaError
    from sagaflow_mcp.model.errors import SagaFlowError as SagaFlowError
    from sagaflow_mcp.model.errors import UsageError as UsageError
    from sagaflow_mcp.model.records import Event as Event
    from sagaflow_mcp.model.settings import Budget as Budget
    from sagaflow_mcp.model.settings import Limits as Limits
    from sagaflow_mcp.model.settings import Retry as Retry

# Imported on first use: the MCP SDK takes a second to load, and the command line mostly does without it.
_EXPORTS = {
    "engine.answers": ["CallResult"],
    "engine.body": ["Proposed"],
    "engine.current": ["current_step"],
    "engine.observing": ["Observer", "SizeGuard"],
    "engine.verbs": ["current_run", "sleep", "step", "wait_for_event"],
    "engine.webhook": ["Webhook"],
    "flow": ["SagaFlow"],
    "model.errors": ["CannotUndo", "Refused", "SagaError", "SagaFlowError", "UsageError"],
    "model.records": ["Event"],
    "model.settings": ["Budget", "Limits", "Retry"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
