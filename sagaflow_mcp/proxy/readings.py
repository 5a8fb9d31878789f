"""The calls that a policy makes to look at an upstream's state."""

from collections.abc import Collection
from typing import Any

from sagaflow_mcp.model.errors import CannotUndo
from sagaflow_mcp.model.values import clip
from sagaflow_mcp.proxy.expressions import evaluate_strictly, unordered
from sagaflow_mcp.proxy.policy import Reading
from sagaflow_mcp.proxy.upstream import Upstream, text_of, value_of


async def read(upstream: Upstream, reading: Reading, arguments: dict[str, Any], optional: Collection[str] = ()) -> Any:
    """Raises CannotUndo if the upstream answers with an error, or without what the reading selects."""
    scope = {"args": arguments}
    result = await upstream.call(reading.tool, evaluate_strictly(reading.args, scope, optional))
    if result.is_error:
        raise CannotUndo(f"{reading.tool} failed: {clip(text_of(result), 300)}")
    selected = evaluate_strictly(reading.select, {**scope, "result": value_of(result)}, optional)
    return unordered(selected) if reading.unordered else selected
