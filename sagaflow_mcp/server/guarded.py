"""Guarding an MCPServer: every one of its tools goes through the engine, classified or not."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Literal, cast

import anyio
from mcp import MCPError
from mcp.server import MCPServer
from mcp.server._lifespan import split_state
from mcp.server.context import ServerRequestContext
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import InvalidSignature, ToolError
from mcp.server.mcpserver.tools import Tool
from mcp.types import LATEST_PROTOCOL_VERSION, InputRequiredResult, ToolAnnotations
from mcp.types import Tool as ListedTool
from starlette.applications import Starlette

from sagaflow_mcp.engine import calls, declaring
from sagaflow_mcp.engine.action import Arguments, Kind
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.engine.worker import Worker
from sagaflow_mcp.journal.location import STARTED_FOR_WORK
from sagaflow_mcp.model.errors import NeedsInput, SagaFlowError, UsageError
from sagaflow_mcp.server import desktop, replies, stdio
from sagaflow_mcp.server.agent_tools import INSTRUCTIONS
from sagaflow_mcp.server.functions import FunctionTool
from sagaflow_mcp.server.gateway import Gateway, Reply
lazy from sagaflow_mcp.server import http  # a stdio server starts sooner without it

Server = MCPServer[Any]
# Clients start a server to check its health and kill it half a second later.
BACKGROUND_DELAY_SECONDS = 5.0


class _NoClient:
    """The session of a tool that runs after its caller has gone: what it reports goes nowhere."""

    async def report_progress(self, *_: Any, **__: Any) -> None:
        pass

    send_log_message = report_progress

    def __getattr__(self, name: str) -> Any:
        raise UsageError(f"This step is running with no client connected, so it cannot use session.{name}.")


class GuardedServer:
    def __init__(self, worker: Worker, server: Server | None, *, approve_in_client: bool = False) -> None:
        self.worker, self.engine = worker, worker.engine
        self.gateway = Gateway(worker, approve_in_client=approve_in_client)
        self.server: Server = server or MCPServer(self.engine.server, log_level=None)
        self.tools: dict[str, FunctionTool] = {}
        self.background_delay = BACKGROUND_DELAY_SECONDS
        self._lifespans = 0
        self._registry = self.server._tool_manager
        self._list_own, low = self.server.list_tools, self.server._lowlevel_server
        if "call_tool" in vars(self.server):
            raise UsageError("This MCPServer is already guarded by a SagaFlow. Use that flow.")
        self._refuse_clashes()
        # The SDK sends every listing and call through these two, inside its middleware.
        vars(self.server).update(list_tools=self._list_tools, call_tool=self._call_tool)
        low.instructions = "\n\n".join(filter(None, [low.instructions, INSTRUCTIONS]))
        low.lifespan = partial(self._lifespan, low.lifespan)

    def _refuse_clashes(self) -> None:
        for tool in self._registry.list_tools():
            if tool.name in self.gateway.agent_tools:
                raise UsageError(f"The server has a tool {tool.name}, which sagaflow adds itself. Rename it.")

    def run(self, transport: Literal["stdio", "streamable-http"], options: dict[str, Any]) -> None:
        if os.environ.get(STARTED_FOR_WORK):  # it opens no port, and ends when its starter closes stdin
            self.background_delay = 0
            stdio.run(self.server._lowlevel_server)
        elif transport == "stdio":
            if options:
                raise UsageError(f'{", ".join(options)}: these are for run("streamable-http"), not for stdio.')
            desktop.notify_of_proposals(self.engine)
            stdio.run(self.server._lowlevel_server)
        elif transport == "streamable-http":
            self.background_delay = 0
            http.serve(self.server, self.engine, **options)
        else:
            raise UsageError(f'The transport must be "stdio" or "streamable-http", not {transport!r}.')

    def http_app(self, options: dict[str, Any]) -> Starlette:
        self.background_delay = 0
        return http.http_app(self.server, self.engine, **options)

    def lifespan(self) -> Any:
        low = self.server._lowlevel_server
        return low.lifespan(low)

    @asynccontextmanager
    async def _lifespan(self, own: Callable[[Any], Any], server: Any) -> AsyncIterator[Any]:
        self.adopt_all()
        async with own(server) as state:
            if not self._lifespans:
                self.engine.lifespan = split_state(state)[0]
            self._lifespans += 1
            timer = asyncio.get_running_loop().call_later(self.background_delay, self.worker.start)
            try:
                yield state
            finally:
                timer.cancel()
                self._lifespans -= 1
                if not self._lifespans:
                    with anyio.CancelScope(shield=True):
                        await self.worker.close()

    def build(self, function: Callable[..., Any], kind: Kind, name: str | None) -> FunctionTool:
        """The tool for a function. One that the server already has under this name is classified."""
        name = declaring.check_name(name or getattr(function, "__name__", None), "tool")
        existing = self._registry.get_tool(name)
        if name in self.tools or (existing is not None and existing.fn is not function):
            raise UsageError(f"There is already a tool named {name}. Give this one another with name=.")
        hints = ToolAnnotations(read_only_hint=True) if kind == "read" else None
        if kind != "read":
            hints = ToolAnnotations(read_only_hint=False, destructive_hint=kind == "irreversible")
        try:
            tool = existing or Tool.from_function(function, name=name, annotations=hints)
        except (InvalidSignature, NameError, ValueError) as error:
            raise UsageError(f"{name} cannot be a tool: {error}") from error
        return FunctionTool(tool, kind, self._idle_context)

    def register(self, tool: FunctionTool, *, expose: bool) -> None:
        name = tool.tool.name
        self.tools[name], self.engine.actions[name] = tool, tool.action
        if expose:
            self._registry._tools[name] = tool.tool
        else:
            self._registry._tools.pop(name, None)

    def adopt_all(self) -> None:
        self._refuse_clashes()
        for tool in self._registry.list_tools():
            self.find(tool.name)

    def find(self, name: str) -> FunctionTool | None:
        """An exposed tool. One that nobody classified is a read if it says so, else irreversible."""
        tool = self._registry.get_tool(name)
        known = self.tools.get(name)
        if tool is None or (known is not None and known.tool is tool):
            return known if tool else None
        is_read = tool.annotations is not None and tool.annotations.read_only_hint is True
        adopted = FunctionTool(tool, "read" if is_read else "irreversible", self._idle_context)
        if not is_read:
            declaring.configure(adopted.action, adopted.names, None, {"approve": True})
        self.register(adopted, expose=True)
        return adopted

    def _idle_context(self) -> Context:
        request = ServerRequestContext[Any, Any](
            session=cast(Any, _NoClient()),
            lifespan_context=self.engine.lifespan,
            protocol_version=LATEST_PROTOCOL_VERSION,
            method="tools/call",
        )
        return Context(request_context=request, mcp_server=self.server, subscriptions=self.server._subscriptions)

    async def _list_tools(self) -> list[ListedTool]:
        listed = [
            tool if (found := self.find(tool.name)) and found.action.kind == "read" else Gateway.as_write(tool)
            for tool in await self._list_own()
        ]
        return listed + self.gateway.agent_tools.definitions

    async def _call_tool(self, name: str, arguments: dict[str, Any], context: Context | None = None) -> Reply:
        with self.gateway.serving():
            if name in self.gateway.agent_tools:
                return await self.gateway.agent_tool(name, arguments)
            tool = self.find(name)
            if tool is None:
                raise ToolError(f"Unknown tool: {name}")
            context = context or self._idle_context()
            if tool.action.kind == "read":
                return await self._read(tool, arguments, context)
            return await self.gateway.write(
                tool.action,
                arguments,
                context.request_context.meta,
                attach=partial(_attach, tool, context),
                render=tool.render,
                has_schema=tool.tool.output_schema is not None,
                request=context.request_context,
            )

    async def _read(self, tool: FunctionTool, given: dict[str, Any], context: Context) -> Reply:
        arguments = None
        try:
            arguments, options = calls.prepare(self.engine, tool.action, given)
            if (question := await _attach(tool, context, arguments)) is not None:
                return question
            answer = await calls.call(self.engine, tool.action, arguments, options)
            return tool.convert(answer.value)
        except NeedsInput as needed:
            return cast(InputRequiredResult, needed.request)
        except SagaFlowError as error:
            return replies.error(error)
        except Exception as error:
            if arguments is None or isinstance(error, MCPError):
                raise
            said = Work(self.engine, tool.action, arguments, *self.engine.caller()).describe(error)
            return replies.error(SagaFlowError("refused", f"{tool.action.name} failed: {said}"))


async def _attach(tool: FunctionTool, context: Context, arguments: Arguments) -> InputRequiredResult | None:
    """Hand the tool its Context, and whatever its resolvers ask the client for, before anything is recorded."""
    extras = await tool.injected(arguments, context)
    if isinstance(extras, InputRequiredResult):
        return extras
    arguments.request = extras
    return None
