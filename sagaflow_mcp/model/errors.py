"""The exceptions that users raise and catch."""

from functools import cached_property
from typing import Any, Literal, NotRequired, TypedDict

from sagaflow_mcp.model.records import Standing, Step

Code = Literal[
    "refused",
    "possible_duplicate",
    "outcome_unknown",
    "key_conflict",
    "rejected",
    "invalid_arguments",
    "not_recorded",
    "in_progress",
    "not_found",
    "run_closed",
    "paused",
    "too_large",
]


class Receipt(TypedDict):
    step_id: str | None
    run_id: str | None
    status: str
    replayed: bool
    undoable: bool
    code: NotRequired[Code]


def receipt_of(step: Step | None, *, replayed: bool = False) -> Receipt:
    if step is None:
        return Receipt(step_id=None, run_id=None, status="failed", replayed=False, undoable=False)
    undoable = bool(step.undoable) and step.status in ("completed", "undo_failed")
    return Receipt(step_id=step.id, run_id=step.run_id, status=step.status, replayed=replayed, undoable=undoable)


class Refused(Exception):
    """Raise this from a tool or a hook to say that nothing changed."""


class RefusedIfUnchanged(Exception):
    """The provider has finished with the call, so it is a refusal if `state` has not moved."""


class CannotUndo(Exception):
    """Raise this from `state` when no undo can be prepared: the call then waits for approval."""


class NeedsInput(Refused):
    """The tool asked its client a question before doing anything, and will be called again."""

    def __init__(self, request: Any) -> None:
        super().__init__("the tool asked the client for input")
        self.request = request


class UsageError(TypeError):
    """The library was used in a way that cannot work. The message names the fix."""


class SagaFlowError(Exception):
    """A coded error. Its text says what happened, what stands and what to do next."""

    def __init__(self, code: Code, message: str, step: Step | None = None, *, replayed: bool = False) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message
        self.step = step
        self.replayed = replayed

    @cached_property
    def receipt(self) -> Receipt:
        return {**receipt_of(self.step, replayed=self.replayed), "code": self.code}


class JournalError(SagaFlowError):
    """The journal could not be opened, read or written."""

    def __init__(self, message: str) -> None:
        super().__init__("not_recorded", message)


class SagaError(SagaFlowError):
    """A Python saga did not complete. `outcome` is its run's status."""

    def __init__(
        self,
        code: Code,
        message: str,
        step: Step,
        *,
        outcome: str,
        failed_step: str | None,
        undone: list[str],
        standing: list[Standing],
    ) -> None:
        super().__init__(code, message, step)
        self.run_id = step.run_id
        self.outcome = outcome
        self.failed_step = failed_step
        self.undone = undone
        self.standing = standing
