"""What the engine knows about a tool, however it was declared."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from sagaflow_mcp.model.errors import Refused
from sagaflow_mcp.model.settings import Retry

Kind = Literal["read", "step", "irreversible", "saga"]


@dataclass(slots=True)
class Arguments:
    values: dict[str, Any]  # validated, as the tool takes them
    data: dict[str, Any]  # the same as JSON, secrets included
    identity: dict[str, Any] | None = None  # what makes two calls identical, if not all of `data`
    given: dict[str, Any] | None = None  # as sent, if validating `data` would not give `values` again
    secrets: set[str] = field(default_factory=set)
    snapshots: dict[str, bytes] | None = None  # files' bytes by hash, as `state` last read them
    request: Any = None  # whatever the way in wants to hand to the tool; None when no client is waiting


class Codec:
    """Turns a result or a state into JSON and back. This one is for values that are JSON already."""

    def dump(self, value: Any, secrets: set[str]) -> Any:
        """Adds the secrets that it meets to `secrets`. Raises if the value cannot be stored."""
        return value

    def load(self, data: Any) -> Any:
        return data

    def require_alike(self, value: Any, rebuilt: Any) -> None:
        """Raises if what `load` gave back for a value says something else than the value did."""


type Hook[T] = Callable[[Arguments], Awaitable[T]]
Announcement = tuple[str, Any]


def _as_given(given: dict[str, Any]) -> Arguments:
    return Arguments(given, given)


@dataclass(kw_only=True, eq=False)
class Action:
    name: str
    kind: Kind
    run: Hook[Any]
    parse: Callable[[dict[str, Any]], Arguments] = _as_given
    # Some clients send a list or an object as its JSON text. Python callers and the journal never do.
    unquote: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    results: Codec = field(default_factory=Codec)
    states: Codec = field(default_factory=Codec)

    undo: Callable[[Any], Awaitable[Any]] | None = None
    state: Hook[Any] | None = None
    state_source: object = None  # equal for tools whose `state` reads the same thing
    state_arguments: tuple[str, ...] = ()  # those that say which such thing
    check: Hook[Any] | None = None
    preview: Hook[Any] | None = None
    resource: Hook[Any] | None = None
    key: Hook[Any] | None = None
    approve: Hook[bool | str] | None = None  # text says why
    announce: Callable[[Any], Awaitable[list[Announcement]]] | None = None

    idempotent: bool = False
    retry_safe: bool = False
    undo_retry_safe: bool = False
    check_proves_state: bool = False  # what `check` confirms is all of `state`, so undo may rely on it
    turn: str | None = None  # what its writes queue for, if wider than `resource`
    refusals: tuple[type[BaseException], ...] = ()
    also_refusal: Callable[[BaseException], bool] | None = None
    retry: Retry | None = None
    undo_retry: Retry | None = None
    timeout: float | None = None
    secret_fields: frozenset[str] = frozenset()
    own_key: bool = False  # it has a parameter named idempotency_key

    durable: bool = False
    vet: Callable[[], None] = lambda: None  # raises if a saga's code must not run
    namespace: dict[str, Any] = field(default_factory=dict)  # a saga's globals, where its steps' hooks live
    has_imported: bool = False  # whether the lazy imports among them were carried out
    captured: dict[str, str] | None = None  # of a durable body's `step()`: hashes of what its closures hold
    origin: Callable[[dict[str, Any]], dict[str, Any]] | None = None  # how to find it in such a namespace

    def is_refusal(self, error: BaseException) -> bool:
        if type(error) is TimeoutError:  # it is an OSError, which a tool may well list
            return False
        if isinstance(error, (Refused, *self.refusals)):
            return True
        return self.also_refusal is not None and self.also_refusal(error)

    def identity_of(self, arguments: Arguments) -> dict[str, Any]:
        """What makes two of its calls identical."""
        data = arguments.data if arguments.identity is None else arguments.identity
        if self.own_key:  # models invent a fresh key on each retry
            return {name: value for name, value in data.items() if name != "idempotency_key"}
        return data

    def turn_for(self, resource: str | None) -> str | None:
        return self.turn or resource or (f"tool {self.name}" if self.state else None)
