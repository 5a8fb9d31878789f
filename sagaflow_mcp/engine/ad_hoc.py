"""The action of a `step()` in a saga's body, and what another process can make of it again."""

import dataclasses
from typing import Any

from sagaflow_mcp.engine import hooks
from sagaflow_mcp.engine.action import Action, Arguments, Kind
from sagaflow_mcp.engine.current import as_async
from sagaflow_mcp.engine.declaring import EventTypes, Function, StepOptions, configure, refuse_key
from sagaflow_mcp.engine.jsonable import TypedCodec, first_parameter_type, hints
from sagaflow_mcp.model.errors import Refused
from sagaflow_mcp.model.settings import Retry


def declare(
    name: str,
    run: Function,
    undo: Function | None,
    options: StepOptions,
    *,
    read: bool = False,
    returns: Any = None,
    event_types: EventTypes = None,
) -> Action:
    """The action of `step(name, run, undo=...)`, which takes no arguments."""
    kind: Kind = "read" if read else "step" if undo else "irreversible"
    refuse_key(name, options)
    call = as_async(run)
    action = Action(name=name, kind=kind, run=lambda _: call(), results=_LazyCodec(returns, run, undo))
    needed = {"undo": undo, "state": options.get("state"), "check": options.get("check")}

    def origin(namespace: dict[str, Any]) -> dict[str, Any]:
        paths = {option: hooks.path_to(hook, namespace) for option, hook in needed.items() if hook}
        if not paths.get("check", True):
            del paths["check"]
        if paths and isinstance(returns, type) and (path := hooks.path_to(returns, namespace)):
            paths["returns"] = path
        kept: dict[str, Any] = {"undo_retry_safe": True} if action.undo_retry_safe else {}
        if action.undo_retry is not None:
            kept["undo_retry"] = dataclasses.asdict(action.undo_retry)
        return {"hooks": paths, "options": kept} if paths and all(paths.values()) else {}

    action.origin = origin
    return configure(action, (), undo, options, event_types)


def recovered(name: str, found: dict[str, Function], options: Any) -> Action:
    """As much of an ad hoc step as another process can find again: it can check and undo, never run."""

    async def lost(_: Arguments) -> None:
        raise Refused(f"{name} can be run only by the process that ran its saga's body")

    undo = found.pop("undo", None)
    if "undo_retry" in options:
        options = {**options, "undo_retry": Retry(**options["undo_retry"])}
    action = Action(name=name, kind="step", run=lost, results=_LazyCodec(found.pop("returns", None), None, undo))
    return configure(action, (), undo, StepOptions(**found, **options))  # type: ignore[typeddict-item]


class _LazyCodec(TypedCodec):
    """An ad hoc step's type: `returns=`, else what its function returns, else what its undo takes."""

    def __init__(self, returns: Any, run: Function | None, undo: Function | None) -> None:
        super().__init__(returns)
        self._run, self._undo = run, undo

    def load(self, data: Any) -> Any:
        if self.annotation is None:
            if data is None:
                return None
            found = hints(self._run).get("return", Any) if self._run else Any
            self.annotation = first_parameter_type(self._undo) if found is Any and self._undo else found
        return super().load(data)
