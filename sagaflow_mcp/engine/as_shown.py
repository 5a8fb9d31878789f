"""An answer is about a step as a person saw it. "It happened", said of a step, must never land on its undo."""

import hashlib

from sagaflow_mcp.engine import history
from sagaflow_mcp.engine.core import Engine, not_found
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.values import encode


def version(step: Step) -> str:
    """It changes with each try at the step or at its undo, and with each decision about it."""
    return hashlib.sha256(encode([step.id, step.status, step.detail_json]).encode()).hexdigest()[:32]


async def require(engine: Engine, step_id: str, shown: str, tenant: str | None = None) -> None:
    step = await history.find(engine, step_id, tenant)
    if not isinstance(step, Step):
        raise not_found(step_id)
    if version(step) != shown:
        raise SagaFlowError("key_conflict", f"step {step.id} changed after it was shown. Look again.", step)
