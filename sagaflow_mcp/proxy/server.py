"""The proxy: an MCP server whose tools are its upstreams', each of them guarded by the engine."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio
from mcp import types
from mcp.server import NotificationOptions, Server
from mcp.server.models import InitializationOptions

from sagaflow_mcp.engine import declaring, reads
from sagaflow_mcp.engine.action import Arguments
from sagaflow_mcp.engine.clock import Clock
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.engine.observing import logger
from sagaflow_mcp.engine.outbox import Sink
from sagaflow_mcp.engine.worker import Worker
from sagaflow_mcp.journal.location import Location, driver_for, must_match_target
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import CannotUndo, Refused, SagaFlowError, UsageError
from sagaflow_mcp.model.records import StepStatus
from sagaflow_mcp.model.settings import Budget, Limits
from sagaflow_mcp.proxy import checking
from sagaflow_mcp.proxy.callers import Caller, Context
from sagaflow_mcp.proxy.folders import Folders
from sagaflow_mcp.proxy.policy import SetupError
from sagaflow_mcp.proxy.relay import Relay, without_stamp
from sagaflow_mcp.proxy.setup import Setup, expand
from sagaflow_mcp.proxy.treatment import Rulebook, Treatment
from sagaflow_mcp.proxy.upstream import ALL_CAPABILITIES, TOOL_RESULT, NotStarted, Upstream, value_of
from sagaflow_mcp.proxy.wrapped import WrappedTool
from sagaflow_mcp.server import replies
from sagaflow_mcp.server.agent_tools import INSTRUCTIONS
from sagaflow_mcp.server.gateway import Gateway
lazy from sagaflow_mcp.engine.webhook import Webhook


@asynccontextmanager
async def connected(
    setup: Setup, *, echo: bool = True, offers: frozenset[str] = ALL_CAPABILITIES
) -> AsyncIterator[list[Rulebook]]:
    """Every upstream, started, with its rules. Raises SetupError."""
    upstreams = [Upstream(name, spec, echo=echo, offers=offers) for name, spec in setup.upstreams.items()]
    try:
        for started in await asyncio.gather(*(one.session() for one in upstreams), return_exceptions=True):
            if isinstance(started, BaseException):
                raise started
        yield [Rulebook(upstream) for upstream in upstreams]
    finally:
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(upstream.close() for upstream in upstreams))


async def inspect(setup: Setup) -> list[Treatment]:
    """Start the upstreams and say how each tool would be treated. Calls no tool. Raises SetupError."""
    async with connected(setup, echo=False) as books:
        return [treatment for book in books for treatment in book.treatments()]


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(True, True, True))


class Proxy:
    """`async with` starts the upstreams; `server` is then ready to be served."""

    def __init__(
        self,
        setup: Setup,
        *,
        journal: Location = None,
        one_client: bool = True,
        approve_in_client: bool = False,
        auth_file: Path | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.setup, policy = setup, setup.policy
        self._one_client, self._approve_in_client = one_client, approve_in_client
        self.offers = ALL_CAPABILITIES
        driver = driver_for(journal)
        limits: dict[str, Any] = policy.limits
        config = Config(
            server=declaring.check_name(setup.name, "server"),
            source=setup.source,
            environment=setup.environment,
            match_target=must_match_target(driver),
            limits=Limits(**limits),
            budgets=[Budget(**budget.model_dump()) for budget in policy.budgets],
            clock=clock or Clock(),
        )
        self.engine = Engine(driver, config)
        self.worker = Worker(self.engine, _webhook(setup))
        self.tools: dict[str, WrappedTool] = {}
        self._protected = [str(path) for path in (driver.place, driver.key_path, setup.path, auth_file) if path]
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            books = self._books = await stack.enter_async_context(connected(self.setup, offers=self.offers))
            self._refuse_mistakes()
            upstreams = [book.upstream for book in books]
            self._folders = {b.upstream: Folders(b.upstream, b.files, self._protected) for b in books if b.files}
            # Under a recipe a missed edit is routine, and no reason to take back the edits before it.
            routine = all(book.recipe_name != "none" for book in books)
            on_failure = self.setup.policy.on_failure or ("keep" if routine else "undo")
            self.gateway = Gateway(self.worker, on_failure, approve_in_client=self._approve_in_client)
            self._relay = Relay(upstreams, self.engine.caller, one_client=self._one_client)
            self._take_tools()
            for upstream in upstreams:
                upstream.on_tools = self._take_tools
            self.server = self._build_server(upstreams)
            await self._relay.attach(self.server)
            stack.push_async_callback(self.worker.close)
            stack.callback(self._relay.close)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._stack.aclose()

    def _refuse_mistakes(self) -> None:
        found = checking.findings(self.setup, self._books)
        if fatal := [finding.text for finding in found if finding.fatal]:
            raise SetupError("\n".join(fatal))
        for finding in found:
            logger.warning("%s", finding.text)

    def _take_tools(self) -> None:
        """Make an action of each tool as it is now."""
        found = [(book, treatment) for book in self._books for treatment in book.treatments()]
        serving = {(tool.treatment.upstream, tool.treatment.tool) for tool in self.tools.values()}
        oldest_first = sorted((one for _, one in found), key=lambda one: (one.upstream, one.tool) not in serving)
        problems = checking.name_problems(oldest_first)
        tools = {}
        for book, treatment in found:
            if problem := problems.get((treatment.upstream, treatment.tool)):
                logger.warning("A new tool is left out: %s", problem)
            elif treatment.kind != "hidden":
                tools[treatment.name] = WrappedTool(self.engine, book, treatment, self._folders.get(book.upstream))
        for name in self.tools.keys() - tools.keys():
            del self.engine.actions[name]
        self.engine.actions.update({name: tool.action for name, tool in tools.items()})
        self.tools = tools

    def _build_server(self, upstreams: list[Upstream]) -> Server[Any]:
        info = upstreams[0].info if len(upstreams) == 1 else types.Implementation(name=self.setup.name, version="")
        return _Server(
            info.name,
            version=info.version,
            title=info.title,
            description=info.description,
            website_url=info.website_url,
            icons=info.icons,
            instructions="\n\n".join(filter(None, [*(one.instructions for one in upstreams), INSTRUCTIONS])),
            get_tool_input_schema=lambda name: self.tools[name].listing.input_schema if name in self.tools else None,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )

    async def _list_tools(self, *_: Any) -> types.ListToolsResult:
        await asyncio.gather(*(book.upstream.refresh_tools() for book in self._books))
        listed = [tool.listing for tool in self.tools.values()]
        return types.ListToolsResult(tools=listed + self.gateway.agent_tools.definitions)

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> Any:
        arguments = params.arguments or {}
        with self.gateway.serving():
            if params.name in self.gateway.agent_tools:
                return await self.gateway.agent_tool(params.name, arguments)
            if params.name not in self.tools:
                await self._list_tools()
            if (tool := self.tools.get(params.name)) is None:
                unknown = types.TextContent(type="text", text=f"Unknown tool: {params.name}")
                return types.CallToolResult(content=[unknown], is_error=True)
            reading = tool.as_read(arguments)
            work = partial(self._write, tool, params) if reading is None else partial(self._read, tool, params, reading)
            return await self._relay.serve(context, params, tool.upstream, work, stateless=reading is not None)

    async def _read(
        self, tool: WrappedTool, params: types.CallToolRequestParams, arguments: dict[str, Any], caller: Caller
    ) -> Any:
        params.name, params.task = tool.tool.name, None
        if params.arguments:
            params.arguments = arguments
        status: StepStatus = "failed"
        secrets: set[str] = set()
        try:
            await tool.guard(arguments, writing=False)
            result = await self._relay.forward(tool.upstream, types.CallToolRequest(params=params), TOOL_RESULT, caller)
            status = "failed" if getattr(result, "is_error", False) else "completed"
            if tool.treatment.kind != "read" and isinstance(result, types.CallToolResult):
                secrets.update(masking.find_secrets(value_of(result)))  # a dry run shows them as its write would
            return without_stamp(result)
        except (Refused, CannotUndo, NotStarted) as error:
            return replies.error(SagaFlowError("refused", f"{tool.action.name} did not run: {error}."))
        finally:
            if tool.secret_fields or secrets:
                arguments = masking.mask(arguments, tool.secret_fields, secrets)[0]
            reads.note(self.engine, tool.action.name, arguments, status)

    async def _write(self, tool: WrappedTool, params: types.CallToolRequestParams, caller: Caller) -> Any:
        async def attach(arguments: Arguments) -> None:
            arguments.request = caller

        try:
            return await self.gateway.write(
                tool.action,
                params.arguments or {},
                caller.context.meta,
                attach=attach,
                render=without_stamp,
                has_schema=tool.tool.output_schema is not None,
                request=caller.context,
            )
        finally:
            caller.gone = True

    def remember_launch(self) -> None:
        """So that the command line can start this server again, to carry out a person's decision."""
        self.engine.config.launch = {"command": [sys.executable, *sys.orig_argv[1:]], "cwd": os.getcwd()}


def _webhook(setup: Setup) -> Sink | None:
    if (spec := setup.policy.webhook) is None:
        return None
    where = f"{setup.path}: webhook"
    try:
        return Webhook(expand(spec.url, where), [expand(secret, where) for secret in spec.secret])
    except UsageError as error:
        raise SetupError(f"{where}: {error}") from None
