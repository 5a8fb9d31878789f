"""The calls that a policy makes to look at an upstream's state."""

from typing import Any

from sagaflow_mcp.model.errors import CannotUndo
from sagaflow_mcp.model.values import clip
from sagaflow_mcp.proxy.expressions import evaluate, unordered
from sagaflow_mcp.proxy.policy import Reading
from sagaflow_mcp.proxy.upstream import Upstream, text_of, value_of


async def read(upstream: Upstream, reading: Reading, arguments: dict[str, Any]) -> Any:
    """Raises CannotUndo if the upstream answers with an error."""
    scope = {"args": arguments}
    result = await upstream.call(reading.tool, evaluate(reading.args, scope))
    if result.is_error:
        raise CannotUndo(f"{reading.tool} failed: {clip(text_of(result), 300)}")
    selected = evaluate(reading.select, {**scope, "result": value_of(result)})
    return unordered(selected) if reading.unordered else selected
