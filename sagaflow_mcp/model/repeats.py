"""The repeat table: what to do with a call, given the latest call like it."""

from dataclasses import dataclass
from typing import Literal

from sagaflow_mcp.model.records import PENDING, WITHOUT_EFFECT, Decision, Step
from sagaflow_mcp.model.settings import Limits

Verdict = Literal["run", "propose", "wait", "share", "settle", "rejected", "possible_duplicate"]


@dataclass(slots=True, kw_only=True)
class Repeat:
    """What is known about a new call and the earlier one that it resembles."""

    earlier: Step
    now: float
    named: bool = False  # the new call's saga_repeat_of is the earlier step
    overlapped: bool = False  # the earlier call was in flight while the new one waited
    other_run: bool = False
    other_target: bool = False
    business_key: bool = False
    idempotent: bool = False
    # How `state` compares with the earlier step's records; None when the tool has no `state`.
    state: Literal["as_left", "as_before", "moved"] | None = None
    written_since: bool = False

    @property
    def age(self) -> float:
        told_at = self.earlier.told_at
        return 0.0 if told_at is None else self.now - told_at


def veto(step: Step) -> Decision | None:
    """The decision of the person who rejected or undid a step."""
    if step.status == "rejected":
        return step.detail["decision"]
    undo = step.detail.get("undo", {})
    if step.status == "undone" and (person := undo.get("by")):
        return Decision(by=person, at=undo["at"], reason=undo.get("reason"))
    return None


def is_vetoed(repeat: Repeat, limits: Limits) -> bool:
    return veto(repeat.earlier) is not None and repeat.age <= limits.duplicate_window


def by_identity(repeat: Repeat, limits: Limits) -> Verdict:
    """For an identical call. The first rule that fits decides."""
    earlier, status = repeat.earlier, repeat.earlier.status
    if status == "unknown" or earlier.undo_in_doubt:
        return "propose" if repeat.named else "settle"
    if status == "undoing":
        return "wait"
    if is_vetoed(repeat, limits):
        return "propose" if repeat.named else "rejected"
    apart = repeat.other_run or repeat.other_target
    if status in WITHOUT_EFFECT:
        return "share" if status == "failed" and repeat.overlapped and not apart else "run"
    done = status in ("completed", "undo_failed")
    if done and repeat.named:
        # The tool's author said "once for each key", so only a person may say otherwise.
        return "propose" if repeat.business_key else "run"
    if done and not repeat.overlapped:
        forgotten = not repeat.business_key and repeat.age > limits.duplicate_window
        if forgotten or _is_displaced(repeat, limits):
            return "run"
    if apart:
        return "possible_duplicate"
    if status == "started":
        return "wait"
    if status in PENDING:
        return "share"
    if status == "completed" and (repeat.overlapped or repeat.business_key or _is_fresh(repeat, limits)):
        return "share"
    return "possible_duplicate"


def by_key(repeat: Repeat) -> Verdict | None:
    """For a call under an idempotency key that an earlier step used. None: that step let the key go."""
    earlier, status = repeat.earlier, repeat.earlier.status
    if status == "unknown" or earlier.undo_in_doubt:
        return None if repeat.named else "settle"
    if status == "undoing":
        return "wait"
    apart = repeat.other_run or repeat.other_target
    if status in WITHOUT_EFFECT:
        return "share" if status == "failed" and repeat.overlapped and not apart else None
    if apart or status == "undo_failed":
        return "possible_duplicate"
    return "wait" if status == "started" else "share"


def _is_fresh(repeat: Repeat, limits: Limits) -> bool:
    in_place = not repeat.written_since if repeat.state is None else repeat.state == "as_left"
    return in_place and repeat.age <= limits.replay_window


def _is_displaced(repeat: Repeat, limits: Limits) -> bool:
    if repeat.state is None:
        return repeat.idempotent and not repeat.business_key and not _is_fresh(repeat, limits)
    return repeat.state == "as_before" or (repeat.idempotent and repeat.state == "moved")
