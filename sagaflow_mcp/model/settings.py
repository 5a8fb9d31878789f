"""The numbers that an operator or a tool's author can set. Durations are in seconds."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from sagaflow_mcp.model.errors import UsageError

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
MIB = 1024 * 1024


@dataclass(frozen=True, kw_only=True)
class Limits:
    replay_window: float = 10 * MINUTE
    duplicate_window: float = 12 * HOUR
    provider_key_window: float = 23 * HOUR
    agent_undo_window: float = DAY
    proposal_lifetime: float = 7 * DAY
    saga_idle: float = HOUR
    wait: float = 30.0
    argument_bytes: int = 16 * MIB
    nesting: int = 64
    snapshot_bytes: int = 256 * MIB
    steps_per_run: int = 10_000
    pending_proposals: int = 1_000
    recovery_attempts: int = 5


@dataclass(frozen=True)
class Retry:
    """Exponential backoff. `attempts` counts the first try; None tries until it works."""

    attempts: int | None = 3
    delay: float = 0.1
    factor: float = 2.0
    cap: float = 30.0
    jitter: float = 0.25

    def __post_init__(self) -> None:
        if self.attempts is not None and self.attempts < 1:
            raise UsageError("Retry(attempts=) counts the first try, so it must be 1 or more, or None.")
        if min(self.delay, self.cap) < 0 or self.factor < 1 or not 0 <= self.jitter <= 1:
            raise UsageError("Retry needs delay and cap of 0 or more, factor of 1 or more, jitter of 0 to 1.")

    def allows_another(self, made: int) -> bool:
        return self.attempts is None or made < self.attempts

    def pause(self, made: int, chance: float) -> float:
        """How long to wait after attempt number `made`, given a random number from 0 to 1."""
        return min(self.cap, self.delay * self.factor ** min(made - 1, 64)) * (1 - self.jitter * chance)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Past `limit` calls (or that sum of the argument `sum_of`) in `period`, calls become proposals."""

    limit: float
    period: float
    tools: str = "*"
    sum_of: str | None = None

    def __post_init__(self) -> None:
        if self.limit < 0 or self.period <= 0:
            raise UsageError("A Budget needs a limit of 0 or more and a period of more than 0 seconds.")

    @property
    def name(self) -> str:
        return f"{self.sum_of or 'calls'} of {self.tools}"

    def cost(self, tool: str, arguments: dict[str, Any]) -> float | None:
        """What a call spends; None if it is outside this budget. An unreadable amount is never within it."""
        if not fnmatchcase(tool, self.tools):
            return None
        if self.sum_of is None:
            return 1.0
        amount: Any = arguments
        for part in self.sum_of.split("."):
            amount = amount.get(part) if isinstance(amount, dict) else None
        if amount is None:
            return None
        try:
            size = abs(float(amount))
        except TypeError, ValueError, OverflowError:
            return float("inf")
        return size if size == size else float("inf")
