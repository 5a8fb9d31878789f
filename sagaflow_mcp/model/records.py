"""The journal's rows, and the status changes that each may make."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, Unpack, get_args

from sagaflow_mcp.model.values import decode, encode

DEFAULT_TENANT = "default"

StepStatus = Literal[
    "proposed",
    "approved",
    "rejected",
    "expired",
    "withdrawn",
    "started",
    "completed",
    "failed",
    "unknown",
    "undoing",
    "undone",
    "undo_failed",
]
STEP_STATUSES: tuple[StepStatus, ...] = get_args(StepStatus)

# "saga" is a Python saga's own call, the first row of its run. "wait" is a sleep or an awaited event.
StepKind = Literal["read", "step", "irreversible", "saga", "wait"]
RunStatus = Literal["running", "completed", "compensated", "failed", "cancelled"]
# "call" is a write outside any saga. "agent" is opened by saga_begin. "undo" reverses closed work.
RunKind = Literal["call", "agent", "inline", "durable", "undo"]
Phase = Literal["open", "committed", "unwinding"]

NEXT: dict[StepStatus, tuple[StepStatus, ...]] = {
    "proposed": ("approved", "rejected", "expired", "withdrawn"),
    "approved": ("started", "proposed", "rejected", "expired", "withdrawn", "failed"),
    "started": ("completed", "failed", "unknown", "withdrawn"),
    "unknown": ("started", "completed", "failed"),
    "completed": ("undoing", "undone", "undo_failed"),
    "undoing": ("undone", "undo_failed"),
    "undo_failed": ("undoing", "undone", "completed"),
    "rejected": (),
    "expired": (),
    "withdrawn": (),
    "failed": (),
    "undone": (),
}
PENDING: tuple[StepStatus, ...] = ("proposed", "approved")
IN_FLIGHT: tuple[StepStatus, ...] = ("started", "undoing")
WITHOUT_EFFECT: tuple[StepStatus, ...] = ("failed", "rejected", "undone", "withdrawn", "expired")


class Attempt(TypedDict):
    at: float
    outcome: str
    error: str | None


class Decision(TypedDict):
    by: str
    at: float
    reason: str | None


class Proposal(TypedDict):
    why: str
    preview: str | None
    expires_at: float


class Undo(TypedDict, total=False):
    run_id: str
    at: float
    by: str | None  # the person who asked; None for an agent or an unwinding saga
    attempts: list[Attempt]
    trouble: Literal["conflict", "refused", "unknown", "interrupted"] | None
    reason: str | None
    found: str | None  # the state met before the undo, so a forced undo keeps what it overwrote


class Origin(TypedDict, total=False):
    """How another process finds the hooks of a step that is not a registered tool."""

    saga: str
    hooks: dict[str, str]
    options: dict[str, Any]


class StepDetail(TypedDict, total=False):
    error: str | None
    error_type: str
    attempts: list[Attempt]
    settles: int
    claim: int  # tells one try at settling from another
    interrupted: bool
    lease_lost: bool  # its process may be alive, and may yet send it or its undo
    note: str
    repeat_of: str
    follows: dict[str, str]  # by a key's hash: the step that held it before, and counts again if this one does not
    given: str  # the arguments as sent, kept when validating the stored ones would change them
    proposal: Proposal
    decision: Decision
    resolved: Decision
    edited_from: str
    undo: Undo
    announce: list[tuple[str, Any]]
    origin: Origin
    captured: dict[str, str]
    until: float | None
    delivered: tuple[int, int]  # a durable body had started this many steps, and had this many answers


class Standing(TypedDict):
    name: NotRequired[str]
    uncertain: NotRequired[bool]  # in a preview: undoing the later steps may clear its conflict
    step_id: str
    reason: str


class Report(TypedDict):
    undone: list[str]
    standing: list[Standing]


class RunDetail(TypedDict, total=False):
    on_failure: Literal["undo", "keep"]
    cause: str
    failed_step: str | None
    cancelled: bool
    by: str | None
    steps: list[str]
    then: list[str]  # open runs that an undo run wakes when it is done
    force: bool
    preview: bool
    report: Report
    crashes: tuple[int, int]  # takeovers in a row, and the settled steps at the last one


class Step(NamedTuple):
    """One call. `args`, `result` and the two states are stored text: see `model.stored`."""

    position: int  # the journal's order, never before `at` in microseconds
    id: str
    run_id: str
    seq: int
    server: str
    target: str
    tenant: str
    actor: str
    tool: str
    name: str  # its label in the run, such as "charge/authorise#2"
    kind: StepKind
    status: StepStatus
    at: float
    args: str
    undoable: int = 0
    resource: str | None = None
    owner: str | None = None
    began: int | None = None  # like `position`, but taken when the effect started
    ended_at: float | None = None
    told_at: float | None = None  # when a caller was first given the outcome
    result: str | None = None
    state_before: str | None = None
    state_after: str | None = None
    detail_json: str | None = None

    @property
    def detail(self) -> StepDetail:
        return decode(self.detail_json) if self.detail_json else {}

    def detail_with(self, **changes: Unpack[StepDetail]) -> str:
        return encode({**self.detail, **changes})

    @property
    def is_write(self) -> bool:
        return self.kind == "step" or self.kind == "irreversible"

    @property
    def stands(self) -> bool:
        """Whether its effect is, or may be, in place."""
        return self.is_write and self.status not in WITHOUT_EFFECT and self.status not in PENDING

    @property
    def undo_in_doubt(self) -> bool:
        return self.status == "undo_failed" and self.detail.get("undo", {}).get("trouble") in ("unknown", "interrupted")

    @property
    def start_order(self) -> tuple[int, int]:
        return (self.began or self.position, self.position)


class Run(NamedTuple):
    id: str
    server: str
    target: str
    tenant: str
    actor: str
    kind: RunKind
    name: str  # the tool's or saga's name, or an agent's goal
    at: float
    touched_at: float
    status: RunStatus = "running"
    phase: Phase = "open"
    steps: int = 0  # counted only for agent sagas, whose steps are numbered by the journal
    parent_id: str | None = None
    owner: str | None = None
    wake_at: float | None = None
    ended_at: float | None = None
    flag: str | None = None  # why a person should look at it
    detail_json: str | None = None

    @property
    def detail(self) -> RunDetail:
        return decode(self.detail_json) if self.detail_json else {}

    def detail_with(self, **changes: Unpack[RunDetail]) -> str:
        return encode({**self.detail, **changes})

    @property
    def is_open(self) -> bool:
        return self.status == "running"

    @property
    def goes_forward(self) -> bool:
        return self.status == "running" and self.phase != "unwinding"


class Closed(NamedTuple):
    """A run as the transaction that ended it left it, with its steps if it was unwound."""

    run: Run
    steps: Sequence[Step] = ()


class Event(NamedTuple):
    """A row of the outbox. Its id is the same however often it is delivered."""

    server: str
    id: str
    run_id: str
    tenant: str
    actor: str
    type: str
    at: float
    data_json: str

    @property
    def data(self) -> Any:
        return decode(self.data_json)


class Owner(NamedTuple):
    """A live process of a server. It has taken up background work, and may hold steps, runs and turns."""

    id: str
    server: str
    target: str
    host: str
    pid: int
    at: float


class Target(NamedTuple):
    """What a server acts on, and how it was last launched."""

    id: str
    server: str
    source: str
    variables_json: str
    launch: str | None
    at: float


class Key(NamedTuple):
    """A hash that leads to the latest step made under it: a call's identity, or an idempotency key."""

    hash: str
    step_id: str
    digest: str  # of the arguments, to notice the same key on another call
    lasting: int  # it has no window, so pruning keeps its step


class Turn(NamedTuple):
    """Who is writing to a resource now."""

    name: str
    owner: str
    ticket: str
    tenant: str
    holder: str


def report_of(steps: Sequence[Step], reasons: Mapping[str, str]) -> Report:
    """It is made from the rows, so that it cannot say more than they do."""
    return Report(
        undone=[step.id for step in steps if step.is_write and step.status == "undone"],
        standing=[
            Standing(step_id=step.id, reason=reasons.get(step.id, f"it is {step.status}"))
            for step in steps
            if step.stands
        ],
    )


def new_run_id(now: float, random_bits: int) -> str:
    """Ids sort by time, so that new rows land on the index pages that are already in memory."""
    return f"r{int(now * 1000):011x}{random_bits:010x}"


def step_id(run_id: str, seq: int) -> str:
    return f"{run_id}-{seq}"
