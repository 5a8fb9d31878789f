"""Making an action out of a function and its options, and naming the mistakes in them."""

import asyncio
import concurrent.futures
import inspect
import re
import string
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from types import GeneratorType
from typing import Any, TypedDict

from pydantic import BaseModel

from sagaflow_mcp.engine import unawaited
from sagaflow_mcp.engine.action import Action, Announcement, Arguments, Hook
from sagaflow_mcp.engine.code_uses import words_in
from sagaflow_mcp.engine.current import as_async
from sagaflow_mcp.engine.identity import Template, comparable, one_spelling
from sagaflow_mcp.engine.jsonable import TypedCodec, hints, signature_of, to_json
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import UsageError
from sagaflow_mcp.model.settings import Retry

Function = Callable[..., Any]
EventTypes = Mapping[str, type[BaseModel]] | None
_SEVERAL = (list, tuple, GeneratorType, map)
_RESERVED_EVENTS = "saga."
_RESERVED_NAMES = re.compile(r"saga_|undo:|compensate:|.*[/#]")


class WriteOptions(TypedDict, total=False):
    """The options of a write. docs/tools.md says what each means."""

    state: Function
    resource: str | Function
    idempotent: bool
    retry_safe: bool
    check: Function
    refusals: type[BaseException] | tuple[type[BaseException], ...]
    key: str | Function
    approve: bool | Function
    retry: int | Retry
    timeout: float
    preview: Function
    announce: Function
    secrets: Sequence[str]


class StepOptions(WriteOptions, total=False):
    undo_retry_safe: bool
    undo_retry: int | Retry


def check_name(name: Any, what: str) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > 200:
        raise UsageError(f"A {what} needs a name of 1 to 200 printable characters, not {name!r:.80}.")
    if _RESERVED_NAMES.match(name):
        raise UsageError(
            f"The {what} name {name!r} is reserved: a name cannot start with saga_, undo: or compensate:, "
            "or hold / or #. Choose another."
        )
    return name


def configure(
    action: Action,
    parameters: Collection[str],
    undo: Function | None,
    options: StepOptions,
    event_types: EventTypes = None,
) -> Action:
    """Give an action its hooks and options. `parameters` are the argument names that hooks may ask for."""
    name = action.name
    unawaited.listen()
    if unknown := options.keys() - (StepOptions if undo else WriteOptions).__annotations__.keys():
        known = ", ".join(sorted(StepOptions.__annotations__ if undo else WriteOptions.__annotations__))
        raise UsageError(f"{name} cannot take the option {min(unknown)}=. Its options are: {known}.")
    if undo is not None:
        action.undo = _to_the_end(name, undo)
    if not options:
        return action
    _check_kinds(name, options)
    if state := options.get("state"):
        action.state = _in_thread(state, _picker(name, "state", state, parameters))
        action.states, code = TypedCodec(hints(state).get("return", Any)), getattr(state, "__code__", None)
        action.state_source = (code.co_code, code.co_names, code.co_consts, code.co_freevars) if code else state
        asked = _signature(name, "state", state) or ()
        action.state_arguments = tuple(one.name for one in asked if one.name in parameters)
    if check := options.get("check"):
        action.check = _in_thread(check, _picker(name, "check", check, parameters))
    if preview := options.get("preview"):
        action.preview = _as_json(_in_thread(preview, _picker(name, "preview", preview, parameters)))
    if resource := options.get("resource"):
        action.resource = _computed(name, "resource", resource, parameters)
    if key := options.get("key"):
        action.key = _as_json(_computed(name, "key", key, parameters), comparable)
    if approve := options.get("approve"):
        action.approve = _predicate(name, approve, parameters)
    if announce := options.get("announce"):
        action.announce = _announcer(_of_result(name, "announce", announce, thread=False), event_types)
    action.idempotent = options.get("idempotent", False)
    action.retry_safe = options.get("retry_safe", False)
    action.undo_retry_safe = options.get("undo_retry_safe", False)
    action.retry, action.undo_retry = _retry(options.get("retry")), _retry(options.get("undo_retry"))
    action.refusals = _refusals(name, options.get("refusals", ()))
    fields = options.get("secrets", ())
    action.secret_fields = frozenset([fields] if isinstance(fields, str) else fields)
    action.timeout = options.get("timeout")
    if action.timeout is not None and not (isinstance(action.timeout, int | float) and action.timeout > 0):
        raise UsageError(f"The timeout of {name} must be a number of seconds above 0.")
    return action


async def key_of_input(action: Action, arguments: Arguments) -> Any:
    return action.identity_of(arguments)


def refuse_key(name: str, options: Mapping[str, Any]) -> None:
    """For a step that only ever runs in a saga's body, where a key would guard nothing."""
    if options.get("key"):
        raise UsageError(
            f"key= of {name} would not stop a repeat, because a saga's steps are never compared with earlier "
            "calls. Give the key to the saga: @flow.saga(key=...)."
        )


def _check_kinds(name: str, options: Mapping[str, Any]) -> None:
    """A value that is merely truthy or falsy would weaken a guard in silence."""
    for option, value in options.items():
        if option in ("idempotent", "retry_safe", "undo_retry_safe") and not isinstance(value, bool):
            raise UsageError(f"{option}= of {name} must be True or False, not {type(value).__name__}.")
        if option == "approve" and not (isinstance(value, bool) or callable(value)):
            raise UsageError(f"approve= of {name} must be True, False or a function of its arguments.")
        if option in ("retry", "undo_retry") and not (value is None or type(value) is int or isinstance(value, Retry)):
            raise UsageError(f"{option}= of {name} must be a number of attempts or a Retry.")


def _retry(retry: int | Retry | None) -> Retry | None:
    return Retry(attempts=retry) if isinstance(retry, int) else retry


def _refusals(name: str, given: Any) -> tuple[type[BaseException], ...]:
    kinds = tuple(given) if isinstance(given, tuple | list | set) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise UsageError(f"refusals= of {name} takes exception types, such as refusals=(SoldOut,).")
    return kinds


def _signature(name: str, option: str, hook: Any) -> list[inspect.Parameter] | None:
    if not callable(hook):
        raise UsageError(f"{option}= of {name} must be a function, not {type(hook).__name__}.")
    if inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook):
        raise UsageError(f"{option}= of {name} is a generator, so calling it would do nothing. Take out its `yield`.")
    try:
        return list(signature_of(hook).parameters.values())
    except ValueError:  # a built-in that does not tell
        return None


def _picker(
    name: str, option: str, hook: Function, parameters: Collection[str]
) -> Callable[[Arguments], dict[str, Any]]:
    """A hook gets those of the tool's arguments that it names."""
    asked = _signature(name, option, hook) or []
    named = [one for one in asked if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    for one in named:
        if one.name not in parameters and one.default is one.empty:
            has = ", ".join(parameters) or "none"
            raise UsageError(
                f"The {option} hook of {name} asks for {one.name!r}, which is not one of its arguments ({has}). "
                "Rename the hook's parameter."
            )
    everything = any(one.kind is one.VAR_KEYWORD for one in asked)
    names = list(parameters) if everything else [one.name for one in named if one.name in parameters]
    return lambda arguments: {one: arguments.values[one] for one in names}


def _in_thread(hook: Function, pick: Callable[[Arguments], dict[str, Any]]) -> Hook[Any]:
    call = as_async(hook)
    return lambda arguments: call(**pick(arguments))


def _as_json(hook: Hook[Any], shape: Callable[[Any], Any] = lambda value: value) -> Hook[Any]:
    async def call(arguments: Arguments) -> Any:
        return to_json(shape(await hook(arguments)), arguments.secrets)

    return call


async def _resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _computed(name: str, option: str, given: str | Function, parameters: Collection[str]) -> Hook[Any]:
    """A template such as "customer:{customer}", or a function of the arguments."""
    if not isinstance(given, str):
        pick = _picker(name, option, given, parameters)
        return lambda arguments: _resolved(given(**_spelt_alike(pick(arguments))))
    fields = [field for _, field, _, _ in string.Formatter().parse(given) if field is not None]
    names_argument = option == "key" and not fields and bool(parameters)
    for field in [given] if names_argument else fields:
        if re.split(r"[.\[]", field)[0] not in parameters:
            has = ", ".join(parameters) or "none"
            raise UsageError(f"{option}={given!r} names {field!r}, which is not an argument of {name} ({has}).")
    if names_argument:
        if given not in parameters:
            raise UsageError(f"key={given!r} of {name} would be the same for every call. Write it as {{{given}}}.")
        return lambda arguments: _resolved(arguments.values[given])
    return lambda arguments: _resolved(Template().vformat(given, (), _revealed(arguments)))


def _spelt_alike(values: dict[str, Any]) -> dict[str, Any]:
    """A function may well make text of an amount."""
    return {name: one_spelling(value) if isinstance(value, Decimal) else value for name, value in values.items()}


def _revealed(arguments: Arguments) -> dict[str, Any]:
    """Every SecretStr prints alike, which would make different calls look like one."""
    return {
        name: value.get_secret_value() if hasattr(type(value), "get_secret_value") else value
        for name, value in arguments.values.items()
    }


def _predicate(name: str, approve: bool | Function, parameters: Collection[str]) -> Hook[bool | str]:
    if isinstance(approve, bool):
        return lambda arguments: _resolved(approve)
    return _computed(name, "approve", approve, parameters)


def _of_result(name: str, option: str, hook: Function, *, thread: bool = True) -> Callable[[Any], Awaitable[Any]]:
    asked = _signature(name, option, hook)
    call = as_async(hook) if thread else lambda *result: _resolved(hook(*result))
    if asked is None:
        return call
    required = [
        one for one in asked if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]
    if len(required) > 1 or any(one.kind is one.KEYWORD_ONLY for one in required):
        raise UsageError(
            f"The {option} hook of {name} gets only the step's result, but asks for "
            f"{', '.join(one.name for one in required)}. Take one parameter, and read current_step().args."
        )
    return call if _takes_result(asked) else lambda result: call()


def undo_takes_result(undo: Function) -> bool:
    asked = _signature("a step", "undo", undo)
    return asked is None or _takes_result(asked)


def _takes_result(asked: Iterable[inspect.Parameter]) -> bool:
    first = next((one for one in asked if one.kind not in (one.KEYWORD_ONLY, one.VAR_KEYWORD)), None)
    # `lambda seat=seat: ...` binds a loop's variable, which the result must not replace.
    return first is not None and (first.default is first.empty or first.default is None)


def _to_the_end(name: str, hook: Function) -> Callable[[Any], Awaitable[None]]:
    """`lambda seats: [release(seat) for seat in seats]` has released nothing yet, if `release` is async."""
    undo = _of_result(name, "undo", hook)

    async def finished(result: Any) -> None:
        left = await undo(result)
        if isinstance(left, dict):
            left = list(left.values())
        for one in left if isinstance(left, _SEVERAL) else [left]:
            if _is_left_uncalled(one, hook):
                raise UsageError(f"it returned {getattr(one, '__name__', 'a partial')} without calling it")
            await _resolved(asyncio.wrap_future(one) if isinstance(one, concurrent.futures.Future) else one)

    return lambda result: unawaited.with_strays(finished(result))


def _is_left_uncalled(returned: Any, undo: Function) -> bool:
    """As in `lambda: refund`. A function that the undo does not name may be what it has just removed from somewhere."""
    if not (inspect.isfunction(undo) and (inspect.isroutine(returned) or isinstance(returned, partial))):
        return False
    return getattr(returned, "__name__", "partial") in words_in(undo.__code__)


def check_undo(name: str, function: Function, undo: Function, options: StepOptions) -> None:
    """Mistakes that would let an undo return without having undone anything."""
    if getattr(undo, "is_irreversible", False) and options.get("approve") is not True:
        raise UsageError(
            f"The undo of {name} is a tool that needs approval, and an undo cannot wait for it. "
            "Give undo= a plain function."
        )
    first = next(iter(_signature(name, "undo", undo) or ()), None)
    if first is None or first.name not in signature_of(function).parameters:
        return
    declared = hints(function)
    if declared.get("return", Any) not in (Any, hints(undo).get(first.name, declared.get(first.name, Any))):
        raise UsageError(
            f"The undo of {name} gets the step's result, but its parameter {first.name!r} is named after an "
            f"argument. Rename the parameter, and read the argument from current_step().args[{first.name!r}]."
        )


def _announcer(
    hook: Callable[[Any], Awaitable[Any]], event_types: EventTypes
) -> Callable[[Any], Awaitable[list[Announcement]]]:
    async def announce(result: Any) -> list[Announcement]:
        said = await hook(result)
        return [_event(one, event_types) for one in (said if isinstance(said, list) else [said]) if one is not None]

    return announce


def _event(said: Any, event_types: EventTypes) -> Announcement:
    if not (isinstance(said, tuple) and len(said) == 2 and isinstance(said[0], str) and said[0].isprintable()):
        raise UsageError("announce must return (type, data), a list of those, or None")
    event_type, data = said
    if event_type.startswith(_RESERVED_EVENTS):
        raise UsageError(f"event types starting with {_RESERVED_EVENTS!r} are reserved")
    if event_types is not None:
        if event_type not in event_types:
            raise UsageError(f"{event_type!r} is not one of the flow's events= types")
        data = event_types[event_type].model_validate(data)
    secrets: set[str] = set()
    data = to_json(data, secrets)
    return event_type, masking.mask(data, known=secrets)[0] if secrets else data
