"""SagaFlow: the decorators, and the wiring between the server, the engine and the journal."""

import inspect
import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, Self, Unpack, cast, overload

from starlette.applications import Starlette

from sagaflow_mcp.engine import (
    calls,
    current,
    decisions,
    declaring,
    handoffs,
    history,
    outbox,
    saga_calls,
    undo_requests,
    verbs,
)
from sagaflow_mcp.engine.action import Kind
from sagaflow_mcp.engine.answers import CallResult
from sagaflow_mcp.engine.body import Place
from sagaflow_mcp.engine.clock import Clock
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.engine.declaring import EventTypes, Function, StepOptions, WriteOptions
from sagaflow_mcp.engine.jsonable import to_json
from sagaflow_mcp.engine.observing import Observer
from sagaflow_mcp.engine.outbox import Sink
from sagaflow_mcp.engine.saga_calls import Handle, Saga
from sagaflow_mcp.engine.services import Service, WriteSpec
from sagaflow_mcp.engine.undo_requests import UndoReport
from sagaflow_mcp.engine.worker import Worker
from sagaflow_mcp.journal.location import Location, driver_for, must_match_target
from sagaflow_mcp.model import explain, views
from sagaflow_mcp.model.errors import SagaFlowError, UsageError, receipt_of
from sagaflow_mcp.model.records import DEFAULT_TENANT, Run
from sagaflow_mcp.model.settings import Budget, Limits
from sagaflow_mcp.server.functions import FunctionTool
from sagaflow_mcp.server.guarded import GuardedServer, Server


class SagaFlow:
    """An MCP server whose writes are recorded, undoable, never doubled, and held when irreversible."""

    def __init__(
        self,
        name: str,
        *,
        server: Server | None = None,
        journal: Location = None,
        table_prefix: str | None = None,
        tenant: str = DEFAULT_TENANT,
        actor: str | None = None,
        limits: Limits | None = None,
        budgets: Sequence[Budget] = (),
        sink: Sink | None = None,
        events: EventTypes = None,
        observers: Sequence[Observer] = (),
        clock: Clock | None = None,
        approve_in_client: bool = False,
    ) -> None:
        self.name = declaring.check_name(name, "server")
        current.Scope().within(tenant, actor, {})
        driver = driver_for(journal, table_prefix)
        defined_in = sys._getframe(1).f_globals.get("__file__")
        config = Config(
            server=name,
            source=str(Path(defined_in).resolve()) if defined_in else name,
            match_target=must_match_target(driver),
            tenant=tenant,
            actor=actor,
            limits=limits or Limits(),
            budgets=budgets,
            event_types=events,
            observers=observers,
            clock=clock or Clock(),
        )
        self.engine = Engine(driver, config)
        self.worker = Worker(self.engine, sink)
        self.guarded = GuardedServer(self.worker, server, approve_in_client=approve_in_client)
        self.server = self.guarded.server
        self._entered: list[AsyncExitStack] = []

    def _tool(
        self,
        function: Function,
        kind: Kind,
        name: str | None,
        undo: Function | None,
        options: Any,
        expose: bool,
    ) -> FunctionTool:
        tool = self.guarded.build(function, kind, name)
        declaring.configure(tool.action, tool.names, undo, options, self.engine.config.event_types)
        self.guarded.register(tool, expose=expose)
        return tool

    def _decorate[F: Function](
        self, kind: Kind, name: str | None, undo: Function | None, options: Any, expose: bool, function: F
    ) -> F:
        if undo is not None:
            declaring.check_undo(name or getattr(function, "__name__", "this tool"), function, undo, options)
        tool = self._tool(function, kind, name, undo, options, expose)
        guarded = verbs.guard(function, tool.action, verbs.by_name(function, tool.names))
        vars(guarded)["is_def_write"] = kind != "read" and not inspect.iscoroutinefunction(function)
        vars(guarded)["is_irreversible"] = kind == "irreversible" and options["approve"] is True
        return cast(F, guarded)

    @overload
    def read[F: Function](self, function: F, /) -> F: ...
    @overload
    def read[F: Function](
        self,
        /,
        *,
        name: str | None = ...,
        expose: bool = ...,
        secrets: Sequence[str] = ...,
        timeout: float | None = ...,
    ) -> Callable[[F], F]: ...
    def read(
        self,
        function: Function | None = None,
        /,
        *,
        name: str | None = None,
        expose: bool = True,
        secrets: Sequence[str] = (),
        timeout: float | None = None,
    ) -> Any:
        """A tool that changes nothing."""
        decorate = partial(self._decorate, "read", name, None, {"secrets": secrets, "timeout": timeout}, expose)
        return decorate if function is None else decorate(function)

    def step[F: Function](
        self,
        function: None = None,
        /,
        *,
        undo: Function | None = None,
        name: str | None = None,
        expose: bool = True,
        **options: Unpack[StepOptions],
    ) -> Callable[[F], F]:
        """A write that `undo` can take back."""
        if undo is None or function is not None:
            raise UsageError(
                "A step needs an undo: write @flow.step(undo=function_that_takes_it_back). "
                "If it cannot be taken back, use @flow.irreversible."
            )
        return partial(self._decorate, "step", name, undo, options, expose)

    @overload
    def irreversible[F: Function](self, function: F, /) -> F: ...
    @overload
    def irreversible[F: Function](
        self, /, *, name: str | None = ..., expose: bool = ..., **options: Unpack[WriteOptions]
    ) -> Callable[[F], F]: ...
    def irreversible(
        self,
        function: Function | None = None,
        /,
        *,
        name: str | None = None,
        expose: bool = True,
        **options: Any,
    ) -> Any:
        """A write that cannot be taken back, so a person approves it first."""
        decorate = partial(self._decorate, "irreversible", name, None, {"approve": True, **options}, expose)
        return decorate if function is None else decorate(function)

    @overload
    def saga[**P, T](self, function: Callable[P, Awaitable[T]], /) -> Saga[P, T]: ...
    @overload
    def saga[**P, T](
        self,
        /,
        *,
        name: str | None = ...,
        expose: bool = ...,
        durable: bool = ...,
        idempotent: bool | Function = ...,
        key: str | Function | None = ...,
        announce: Function | None = ...,
        secrets: Sequence[str] = ...,
    ) -> Callable[[Callable[P, Awaitable[T]]], Saga[P, T]]: ...
    def saga(
        self,
        function: Function | None = None,
        /,
        *,
        name: str | None = None,
        expose: bool = True,
        durable: bool = False,
        idempotent: bool | Function = False,
        key: str | Function | None = None,
        announce: Function | None = None,
        secrets: Sequence[str] = (),
    ) -> Any:
        """An async function whose steps either all complete or are undone. It is also one tool."""

        def decorate(body: Function) -> Saga[Any, Any]:
            if not inspect.iscoroutinefunction(body):
                raise UsageError(f"The saga {body.__name__} must be `async def`, so that it can await its steps.")
            if not isinstance(durable, bool) or not (isinstance(idempotent, bool) or callable(idempotent)):
                raise UsageError(f"durable= of {body.__name__} is True or False; idempotent= may also be a function.")
            options = {"key": key or (idempotent if callable(idempotent) else None), "announce": announce}
            tool = self._tool(body, "saga", name, None, {**options, "secrets": secrets}, expose)
            tool.action.durable, tool.action.vet = durable, cache(partial(handoffs.refuse, body))
            if idempotent is True and key is None:
                tool.action.key = partial(declaring.key_of_input, tool.action)
            return Saga(self.engine, tool.action, body, verbs.by_name(body, tool.names))

        return decorate if function is None else decorate(function)

    def actions[T](
        self,
        service: T,
        writes: Mapping[str, WriteSpec] | None = None,
        /,
        *,
        name: str | None = None,
        **more: WriteSpec,
    ) -> T:
        """The service, with each listed method a step in a saga. Give each its undo, its options, or None."""
        return cast(T, Service(self.engine, service, name, {**(writes or {}), **more}))

    def http_app(self, **options: Any) -> Starlette:
        """What `run("streamable-http")` serves, for an ASGI server of your own."""
        return self.guarded.http_app(options)

    def run(self, transport: Literal["stdio", "streamable-http"] = "stdio", **options: Any) -> None:
        """Serve until the client leaves. Over HTTP, `options` are `host`, `port`, `auth`, `console` and the SDK's."""
        self.engine.config.launch = {"command": [sys.executable, *sys.orig_argv[1:]], "cwd": os.getcwd()}
        self.guarded.run(transport, options)

    async def __aenter__(self) -> Self:
        """Run the server's lifespan, and take up background work at once."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.guarded.lifespan())
            await self.worker.begin()
            self._entered.append(stack.pop_all())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._entered.pop().aclose()

    @contextmanager
    def scope(self, *, tenant: str | None = None, actor: str | None = None, **bindings: Any) -> Iterator[None]:
        """Calls inside act as this tenant and actor. It adds to the scope around it."""
        token = current.scope.set(current.scope.get().within(tenant, actor, bindings))
        try:
            yield
        finally:
            current.scope.reset(token)

    @property
    def _tenant(self) -> str:
        return self.engine.caller()[0]

    async def call(
        self, name: str, args: Mapping[str, Any] | None = None, *, idempotency_key: str | None = None
    ) -> CallResult:
        """The guarded call of a tool, the agent's five included. Raises SagaFlowError."""
        given, agent_tools = dict(args or {}), self.guarded.gateway.agent_tools
        if name in agent_tools:
            return CallResult({**receipt_of(None), "status": "completed"}, await agent_tools.call(name, given), True)
        tool = self.guarded.find(name)
        if tool is None:
            raise SagaFlowError("not_found", f"there is no tool {name!r}. Nothing was done.")
        if isinstance(current.frame.get(), Place):
            raise UsageError(f"In a saga's body, call {name} directly: it is then a step of the saga.")
        arguments, options = calls.prepare(self.engine, tool.action, given)
        options.program_key = calls.option("idempotency_key", idempotency_key)
        return await calls.call(self.engine, tool.action, arguments, options)

    async def approve(
        self,
        step_id: str,
        *,
        by: str,
        reason: str | None = None,
        digest: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Approve a proposal, with other `arguments` if given. Returns the step after it has run, if it can."""
        secrets: set[str] = set()
        edited = None if arguments is None else to_json(dict(arguments), secrets)
        step = await decisions.approve(
            self.engine,
            step_id,
            by=by,
            reason=reason,
            shown=digest,
            arguments=edited,
            tenant=self._tenant,
            secrets=secrets,
        )
        return await history.show(self.engine, await decisions.carried_out(self.engine, step))

    async def reject(
        self, step_id: str, *, by: str, reason: str | None = None, digest: str | None = None
    ) -> dict[str, Any]:
        """Reject a proposal. In a saga, that unwinds the saga."""
        step = await decisions.reject(self.engine, step_id, by=by, reason=reason, shown=digest, tenant=self._tenant)
        return await history.show(self.engine, await decisions.carried_out(self.engine, step))

    async def resolve(
        self, step_id: str, *, applied: bool, by: str, result: Any = decisions.NO_RESULT
    ) -> dict[str, Any]:
        """Say whether a step with an unknown outcome, or its failed undo, happened."""
        secrets: set[str] = set()
        data = result if result is decisions.NO_RESULT else to_json(result, secrets)
        step = await decisions.resolve(
            self.engine, step_id, applied=applied, by=by, result=data, tenant=self._tenant, secrets=secrets
        )
        return await history.show(self.engine, await decisions.carried_out(self.engine, step))

    async def undo(
        self, ids: str | Sequence[str], *, by: str | None = None, preview: bool = False, force: bool = False
    ) -> UndoReport:
        """Undo steps or runs as a person, by default the current actor. `force` overwrites later edits."""
        tenant, actor = self.engine.caller()
        named = [ids] if isinstance(ids, str) else list(ids)
        request = undo_requests.Request(ids=named, tenant=tenant, by=by or actor, preview=preview, force=force)
        return await undo_requests.undo(self.engine, request)

    async def cancel(self, run_id: str) -> bool:
        """Stop a run at its next step and undo it. False if there is no such run still going forward."""
        return await decisions.cancel(self.engine, run_id, tenant=self._tenant)

    async def signal(self, run_id: str, name: str, payload: Any = None) -> None:
        """Answer a durable run's `wait_for_event(name)`, now or when it gets there."""
        secrets: set[str] = set()
        data = to_json(payload, secrets)
        await decisions.signal(self.engine, run_id, name, data, tenant=self._tenant, secrets=secrets)

    async def replay(self, run_id: str) -> Handle[Any]:
        """Run a closed durable saga again, as a new run linked to it."""
        return await saga_calls.replay(self.engine, run_id)

    async def deliver(self) -> int:
        """Send queued events to the sink now, and say how many went. A running flow also does this by itself."""
        if self.worker.sink is None:
            raise UsageError("This flow has no sink to deliver to. Give it one with SagaFlow(sink=...).")
        await self.engine.open()
        return (await outbox.deliver(self.engine, self.worker.sink))[0]

    async def pause(self, *, by: str) -> None:
        """Stop new writes in every process on this journal. Reads and undo go on."""
        await decisions.set_paused(self.engine, by)

    async def resume(self) -> None:
        await decisions.set_paused(self.engine, None)

    async def history(self, query: str | None = None, **filters: Any) -> dict[str, Any]:
        """Steps, newest first. Filters: tool, status, since, until, actor, server, reads, limit, cursor."""
        search = history.search_for(self.engine, query, tenant=self._tenant, **filters)
        steps, cursor = await history.page(self.engine, search)
        return {"steps": [views.listed(step) for step in steps], "next_cursor": cursor}

    async def inspect(self, id: str) -> dict[str, Any]:
        """A run's trail, or everything about a step."""
        return await history.show(self.engine, await history.find(self.engine, id, self._tenant))

    async def explain(self, run_id: str, format: Literal["text", "mermaid"] = "text") -> str:
        """A run's trail, as text or as a Mermaid flowchart."""
        if format not in ("text", "mermaid"):
            raise UsageError(f'A run is explained as "text" or "mermaid", not {format!r:.80}.')
        row = await history.find(self.engine, run_id, self._tenant)
        view = await history.show(self.engine, row if isinstance(row, Run) else await self.engine.run(row.run_id))
        return explain.as_mermaid(view) if format == "mermaid" else explain.as_text(view)
