"""What a history query asks for."""

import re
from dataclasses import dataclass
from datetime import datetime

from sagaflow_mcp.model.errors import SagaFlowError

_AGO = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*([smhdw])(?:ec(?:ond)?|in(?:ute)?|(?:ou)?r|ay|eek)?s?(?: ago)?")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@dataclass(frozen=True, kw_only=True)
class Search:
    words: tuple[str, ...] = ()
    tenant: str | None = None
    server: str | None = None
    actor: str | None = None
    tool: str | None = None
    status: str | None = None
    since: float | None = None
    until: float | None = None
    below: int | None = None  # a position: the page continues under it
    above: int | None = None
    reads: bool = False
    limit: int = 20


def duration(text: str) -> float | None:
    """The seconds in text such as `30m` or `2 hours`, if that is what it is."""
    match = _AGO.fullmatch(text.strip().lower())
    return float(match[1]) * _UNIT_SECONDS[match[2]] if match and not text.strip().endswith("ms") else None


def moment(text: str, now: float, *, end_of_day: bool = False) -> float:
    """A time given as ISO 8601 (local, unless it says otherwise) or as a duration before now."""
    if (ago := duration(text)) is not None:
        return max(now - ago, 0.0)
    try:
        seconds = datetime.fromisoformat(text.strip()).timestamp()
    except ValueError, OverflowError, OSError:
        raise SagaFlowError(
            "invalid_arguments",
            f"{text[:80]!r} is not a time. Use a duration such as 30m, 2h or 7d, or 2027-01-31T09:00:00Z.",
        ) from None
    if not end_of_day:
        return seconds
    return seconds + (86400 if len(text.strip()) <= 10 else 1) - 1e-6
