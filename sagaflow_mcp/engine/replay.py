"""Reading a durable run's record: whether its body still matches it, and what the body was told."""

from typing import Any

from sagaflow_mcp.engine.action import Action
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.model.errors import Refused, SagaFlowError
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.values import canonical


async def has_same_arguments(work: Work, step: Step) -> bool:
    """Whether the body asks for what it asked for when the step was recorded, before any person's edit."""
    arguments, detail = work.arguments, step.detail
    recorded = await work.engine.value(detail.get("edited_from", step.args))
    if canonical(recorded) == canonical(arguments.data):
        return True
    if arguments.identity is None:
        return False
    # What a default invents differs each time, and an identity spells fields and numbers in its own way.
    if _holds(recorded, arguments.identity):
        return True
    try:
        earlier = work.action.parse(await work.engine.value(detail["given"]) if "given" in detail else recorded)
    except SagaFlowError as error:
        if error.code != "invalid_arguments":
            raise
        return False
    return _holds(earlier.identity, arguments.identity)


def changed_capture(action: Action, step: Step) -> str:
    """A variable of a `step()`'s closures that held something else when the step was recorded."""
    if not action.captured:
        return ""
    recorded = step.detail.get("captured", {})
    changed = (place for place, mark in action.captured.items() if recorded.get(place, mark) != mark)
    return next(changed, "").rpartition(":")[0]


def _holds(whole: Any, part: Any) -> bool:
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(name in whole and _holds(whole[name], item) for name, item in part.items())
    if isinstance(whole, list) and isinstance(part, list):
        return len(whole) == len(part) and all(map(_holds, whole, part, strict=True))
    return canonical(whole) == canonical(part)


def refusal_of(action: Action | None, step: Step) -> Exception:
    """A failed step's error, by its type and text, so that the body's `except` clauses always choose alike."""
    name, text = step.detail.get("error_type", ""), step.detail.get("error") or ""
    kinds: list[type[BaseException]] = [Refused, TimeoutError, *(action.refusals if action else ()), Exception]
    for kind in kinds:  # grows as it goes
        if kind.__qualname__ == name and issubclass(kind, Exception):
            return _made(kind, text.removeprefix(kind.__name__).removeprefix(": "))
        kinds += type.__subclasses__(kind)
    return Refused(text)


def _made(kind: type[Exception], text: str) -> Exception:
    if kind.__str__ is not Exception.__str__:  # its own would need attributes that were not recorded
        try:
            kind = type(kind.__name__, (kind,), {"__str__": Exception.__str__, "__repr__": Exception.__repr__})
        except TypeError:
            kind = Refused
    try:
        error = kind.__new__(kind)
    except TypeError:
        return Refused(text)
    error.args = (text,)
    return error
