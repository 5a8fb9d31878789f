"""A service object whose methods are steps when a saga's body calls them."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from sagaflow_mcp.engine import current, declaring, verbs
from sagaflow_mcp.engine.action import Action, Arguments, Kind
from sagaflow_mcp.engine.body import Place
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.declaring import Function
from sagaflow_mcp.engine.jsonable import TypedCodec, hints, signature_of, to_json
from sagaflow_mcp.model.errors import SagaFlowError, UsageError

# An undo; None for a write that has none; or a step's options, which must hold "undo".
WriteSpec = Function | Mapping[str, Any] | None


class Service:
    """Stands for the object. Its writes are registered by name, so any process that wraps it can undo them."""

    def __init__(self, engine: Engine, target: object, name: str | None, writes: Mapping[str, WriteSpec]) -> None:
        prefix = name or getattr(target, "__name__", type(target).__name__)
        actions = {method: _write(engine, target, prefix, method, spec) for method, spec in writes.items()}
        engine.actions.update((action.name, action) for action in actions.values())
        guarded = {method: _guard(getattr(target, method), action) for method, action in actions.items()}
        vars(self).update(guarded, _sagaflow=(target, prefix))

    def __getattr__(self, name: str) -> Any:
        target, prefix = self._sagaflow
        found, here = getattr(target, name), current.frame.get()
        if isinstance(here, Place) and here.body.durable and inspect.isroutine(found):
            # A durable body must see the same answer when it resumes.
            return _guard(found, _action(f"{prefix}.{name}", "read", found))
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sagaflow[0], name, value)


def _write(engine: Engine, target: object, prefix: str, method: str, spec: WriteSpec) -> Action:
    name = declaring.check_name(f"{prefix}.{method}", "step")
    function = getattr(target, method, None)
    if not callable(function):
        raise UsageError(f"{prefix} has no method {method!r} to list as a write.")
    if name in engine.actions:
        raise UsageError(f"There is already a step named {name}. Give this object a name of its own with name=.")
    options: Any = dict(spec) if isinstance(spec, Mapping) else {"undo": spec}
    if "undo" not in options:
        raise UsageError(
            f'{name} is listed as a write with no decision about its undo. Add "undo": the function that takes '
            'it back, or "undo": None if nothing can.'
        )
    declaring.refuse_key(name, options)
    undo = options.pop("undo")
    if undo is None:
        options.setdefault("approve", True)
    action = _action(name, "irreversible" if undo is None else "step", function)
    parameters = list(signature_of(function).parameters)
    return declaring.configure(action, parameters, undo, options, engine.config.event_types)


def _action(name: str, kind: Kind, function: Function) -> Action:
    signature, types, call = signature_of(function), hints(function), current.as_async(function)
    codecs = {
        one.name: TypedCodec(Any if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) else types.get(one.name, Any))
        for one in signature.parameters.values()
    }

    def parse(given: dict[str, Any]) -> Arguments:
        bound, secrets = signature.bind_partial(), set[str]()
        data = {}
        for parameter, value in given.items():
            try:
                bound.arguments[parameter] = codecs[parameter].load(value)
                data[parameter] = to_json(bound.arguments[parameter], secrets)
            except Exception as error:
                why = error.errors()[0]["msg"] if isinstance(error, ValidationError) else "it cannot be stored as JSON"
                raise SagaFlowError("invalid_arguments", f"{name} did not run. {parameter}: {why}.") from None
        bound.apply_defaults()
        return Arguments(bound.arguments, data, secrets=secrets)

    async def run(arguments: Arguments) -> Any:
        bound = inspect.BoundArguments(signature, arguments.values)
        return await call(*bound.args, **bound.kwargs)

    return Action(
        name=name,
        kind=kind,
        run=run,
        parse=parse,
        results=TypedCodec(types.get("return", Any)),
        own_key="idempotency_key" in codecs,
    )


def _guard(function: Function, action: Action) -> Function:
    return verbs.guard(function, action, functools.partial(_by_name, signature_of(function)))


def _by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(signature.bind(*args, **kwargs).arguments)
