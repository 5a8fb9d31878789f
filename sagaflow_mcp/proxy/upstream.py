"""One wrapped server: its connection, made again when it is lost, and the requests sent to it."""

import asyncio
import contextvars
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp import Client, MCPError, types
from mcp.client.session import ClientSession
from mcp.shared.subscriptions import event_to_notification
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, TypeAdapter

from sagaflow_mcp.engine.observing import logger
from sagaflow_mcp.model import masking
from sagaflow_mcp.proxy import naming, transports
from sagaflow_mcp.proxy.callers import Caller, cannot_ask
from sagaflow_mcp.proxy.policy import SetupError, UpstreamSpec

TOOL_RESULT: TypeAdapter[Any] = TypeAdapter(types.CallToolResult | types.InputRequiredResult)
ALL_CAPABILITIES = frozenset({"elicitation", "sampling", "roots"})
_ROUNDS_MAX = 50
_PAGES_MAX = 1000
_LISTEN_SECONDS = 5.0


class NotStarted(SetupError):
    """The upstream could not be reached, so nothing was sent to it."""


class Unanswered(MCPError):
    """A modern upstream asked a question in place of acting, and the client could not answer it."""


class Upstream:
    def __init__(self, name: str, spec: UpstreamSpec, *, echo: bool, offers: frozenset[str]) -> None:
        self.name, self.spec, self._echo = name, spec, echo
        self.local = naming.is_local(spec)
        self.offers = offers  # what a legacy upstream is told that its client can do
        self.credentials = transports.credentials_of(spec)
        self.info = types.Implementation(name=name, version="")
        self.capabilities = types.ServerCapabilities()
        self.instructions: str | None = None
        self.modern = False
        self.tools: dict[str, types.Tool] = {}
        self.roots: list[types.Root] | None = None  # None until the one client of a stdio proxy gives them
        self.callers: list[Caller] = []
        self.on_tools: Callable[[], None] = lambda: None
        self.on_notification: Callable[[Upstream, types.ServerNotification], Awaitable[None]] | None = None
        self.starts = 0
        self._subscribed: set[str] = set()
        self._session: ClientSession | None = None
        self._task: asyncio.Task[None] | None = None
        self._listening: asyncio.Task[None] | None = None
        self._client: Client | None = None
        self._lost = asyncio.Event()
        self._starting = asyncio.Lock()
        self._closed = False

    async def session(self) -> ClientSession:
        """Raises NotStarted."""
        if self._session is None or self._lost.is_set():
            async with self._starting:
                if self._session is None or self._lost.is_set():
                    await self._start()
        assert self._session is not None
        return self._session

    async def _start(self) -> None:
        if self._task is not None and self._lost.is_set():
            await asyncio.wait([self._task])  # the old process is gone before there is a new one
        if self._closed:
            raise NotStarted(f"The upstream {self.name} has been stopped.")
        if self._task is None or self._task.done():
            self._lost, self._started = asyncio.Event(), asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._hold(), context=contextvars.Context())
        if failure := await asyncio.shield(self._started):
            raise NotStarted(failure)

    async def _hold(self) -> None:
        """The connection's whole life, in one task, as the SDK requires."""
        stderr, cause = transports.Stderr(echo=self._echo), "it was stopped"
        try:
            with anyio.fail_after(self.spec.start_timeout) as starting:
                async with self._connect(stderr) as client:
                    await self._adopt(client)
                    starting.deadline = float("inf")
                    self._started.set_result(None)
                    await self._lost.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            cause = f"no answer in {self.spec.start_timeout:g} s" if isinstance(error, TimeoutError) else str(error)
        finally:
            self._lost.set()
            if self._listening is not None:
                self._listening.cancel()
            if not self._started.done():
                tail = f"\nIts stderr ended:\n{said}" if (said := stderr.tail()) else ""
                hidden = set(filter(None, [*self.credentials, *self.spec.headers.values(), self.spec.url]))
                why = masking.mask_text(f"{cause.rstrip('.')}.{tail}", hidden)
                self._started.set_result(
                    f"The upstream {self.name} ({naming.describe(self.spec)}) did not start: {why}"
                )

    def _connect(self, stderr: transports.Stderr) -> Client:
        async def sample(_: Any, params: Any) -> Any:
            return await self._ask(types.CreateMessageRequest(params=params))

        async def elicit(_: Any, params: Any) -> Any:
            return await self._ask(types.ElicitRequest(params=params))

        async def list_roots(context: Any) -> Any:
            if self.roots is None and any(caller.can("roots") for caller in self.callers):
                return await self._ask(types.ListRootsRequest())
            return types.ListRootsResult(roots=self.roots or [])

        return Client(
            self._watched(transports.remote(self.spec) if self.spec.url else transports.child(self.spec, stderr)),
            cache=None,
            validate_tool_results=False,
            message_handler=self._on_message,
            sampling_callback=sample if "sampling" in self.offers else None,  # type: ignore[arg-type]
            elicitation_callback=elicit if "elicitation" in self.offers else None,  # type: ignore[arg-type]
            list_roots_callback=list_roots if "roots" in self.offers else None,
        )

    @asynccontextmanager
    async def _watched(self, transport: Any) -> AsyncIterator[Any]:
        async with transport as (incoming, outgoing):
            yield _Watched(incoming, self._lost), outgoing

    async def _adopt(self, client: Client) -> None:
        session = client.session
        self.modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
        self.info, self.capabilities = client.server_info or self.info, client.server_capabilities
        self.instructions = client.instructions
        if self.modern:
            _declare_per_request(session)
        self._client, self.starts = client, self.starts + 1
        await self._list_tools(session)
        if self.modern:
            await self._listen()
        for uri in () if self.modern else self._subscribed:
            with suppress(MCPError):
                await session.send_request(_subscription(uri), types.EmptyResult)
        self._session = session

    async def close(self) -> None:
        self._closed = True
        self._lost.set()
        if self._task is not None:
            if not self._started.done():
                self._task.cancel()
            await asyncio.wait([self._task])

    async def refresh_tools(self) -> None:
        """If it cannot be asked, its tools are taken to be what they were."""
        with suppress(MCPError, NotStarted):
            await self._list_tools(await self.session())

    async def _list_tools(self, session: ClientSession) -> None:
        listed = (
            await all_pages(lambda params: session.list_tools(params=params), "tools")
            if self.capabilities.tools
            else []
        )
        tools = {tool.name: tool for tool in listed}
        if tools != self.tools:
            self.tools = tools
            self.on_tools()

    async def send[T: BaseModel](
        self, request: Any, result: type[T] | TypeAdapter[T], caller: Caller | None = None
    ) -> T:
        """One round of a request. It is never sent twice."""
        session, lost = await self.session(), self._lost
        progress = None
        if caller is not None:
            self.callers.append(caller)
            progress = caller.progress if caller.wants_progress else None
            if request.params is not None:
                request.params.meta = caller.meta(modern=self.modern) or None
        try:
            return await session.send_request(request, result, progress_callback=progress)
        except MCPError as error:
            # A legacy HTTP server that restarts forgets its sessions.
            if self.spec.url and error.code == types.INVALID_REQUEST and "session" in error.message.lower():
                lost.set()
            raise
        finally:
            if caller is not None:
                self.callers.remove(caller)

    async def converse(self, request: Any, result: TypeAdapter[Any], caller: Caller | None) -> Any:
        """The final result, with the client answering whatever a modern upstream asks on the way."""
        for _ in range(_ROUNDS_MAX):
            answer = await self.send(request, result, caller)
            if not isinstance(answer, types.InputRequiredResult):
                return answer
            responses = None
            try:
                if not answer.input_requests:
                    await asyncio.sleep(0.1)
                elif caller is None:
                    raise cannot_ask("none is waiting for this call")
                else:
                    responses = await caller.ask(answer.input_requests)
            except MCPError as error:
                raise Unanswered(code=error.code, message=f"{self.name} asked for input. {error.message}") from None
            request.params.input_responses, request.params.request_state = responses, answer.request_state
        raise MCPError(code=types.INTERNAL_ERROR, message=f"{self.name} asked for input {_ROUNDS_MAX} times over.")

    async def call(self, tool: str, arguments: dict[str, Any], caller: Caller | None = None) -> types.CallToolResult:
        request = types.CallToolRequest(params=types.CallToolRequestParams(name=tool, arguments=arguments))
        result: types.CallToolResult = await self.converse(request, TOOL_RESULT, caller)
        return result

    def sole_caller(self) -> Caller | None:
        """A log or a legacy question does not say which request it belongs to. It never goes to a guess."""
        return self.callers[-1] if len({caller.client for caller in self.callers}) == 1 else None

    async def _ask(self, question: types.InputRequest) -> Any:
        if (caller := self.sole_caller()) is None:
            return cannot_ask("several are waiting" if self.callers else "none is waiting").error
        try:
            return (await caller.ask({"question": question}))["question"]
        except MCPError as error:
            return error.error

    async def give_roots(self, roots: list[types.Root]) -> None:
        changed, self.roots = roots != (self.roots or []), roots
        if changed:
            await (await self.session()).send_notification(types.RootsListChangedNotification())

    async def subscribe(self, uri: str) -> None:
        if not self.modern:
            await self.send(_subscription(uri), types.EmptyResult)
        known = uri in self._subscribed
        self._subscribed.add(uri)
        if self.modern and not known:
            await self.session()
            await self._listen()

    async def _listen(self) -> None:
        """A modern upstream reports changes only on a stream that names them all."""
        assert self._client is not None
        client, opened = self._client, asyncio.Event()
        lists = (self.capabilities.tools, self.capabilities.prompts, self.capabilities.resources)
        if not (self._subscribed or any(one and one.list_changed for one in lists)):
            return

        async def listen() -> None:
            try:
                async with client.listen(
                    tools_list_changed=True,
                    prompts_list_changed=True,
                    resources_list_changed=True,
                    resource_subscriptions=sorted(self._subscribed),
                ) as events:
                    opened.set()
                    async for event in events:
                        await self._announce(event_to_notification(event, {}))
            except Exception as error:
                logger.debug("No more change notices from %s: %s", self.name, error)
            finally:
                opened.set()

        earlier, self._listening = self._listening, asyncio.create_task(listen())
        with anyio.move_on_after(_LISTEN_SECONDS):
            await opened.wait()
        if earlier is not None:
            earlier.cancel()

    async def _on_message(self, message: Any) -> None:
        if isinstance(message, Exception | types.ProgressNotification):
            return
        if not self.modern or isinstance(message, types.LoggingMessageNotification):
            await self._announce(message)

    async def _announce(self, notification: types.ServerNotification) -> None:
        if isinstance(notification, types.ToolListChangedNotification):
            await self.refresh_tools()
        if self.on_notification is not None:
            await self.on_notification(self, notification)


class _Watched:
    """A stream of messages that says when it ends, so that a death while idle is noticed before the next call."""

    def __init__(self, stream: Any, ended: asyncio.Event) -> None:
        self._stream, self._ended = stream, ended

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> _Watched:
        return self

    async def __anext__(self) -> Any:
        return await self._stream.__anext__()

    async def __aenter__(self) -> _Watched:
        await self._stream.__aenter__()
        return self

    async def __aexit__(self, *details: object) -> None:
        self._ended.set()
        await self._stream.__aexit__(*details)


async def all_pages(fetch: Callable[[types.PaginatedRequestParams], Awaitable[Any]], attribute: str) -> list[Any]:
    items, cursor = [], None
    for _ in range(_PAGES_MAX):
        page = await fetch(types.PaginatedRequestParams(cursor=cursor))
        items += getattr(page, attribute)
        if not (cursor := page.next_cursor):
            break
    return items


def _subscription(uri: str) -> types.SubscribeRequest:
    return types.SubscribeRequest(params=types.SubscribeRequestParams(uri=uri))


def _declare_per_request(session: ClientSession) -> None:
    """The SDK stamps its own capabilities on every request, and they must be those of the request's client."""
    stamp, key = session._stamp, types.CLIENT_CAPABILITIES_META_KEY

    def restamp(data: dict[str, Any], options: Any) -> None:
        declared = data.get("params", {}).get("_meta", {}).get(key, {})
        stamp(data, options)
        data["params"]["_meta"][key] = declared

    session._stamp = restamp


def text_of(result: types.CallToolResult) -> str:
    return "\n".join(block.text for block in result.content if isinstance(block, types.TextContent))


def value_of(result: types.CallToolResult) -> Any:
    """What a policy's expressions see as `result`: the structured content, else the text as JSON, else the text."""
    if result.structured_content is not None:
        return result.structured_content
    text = text_of(result)
    with suppress(ValueError):
        return json.loads(text)
    return text
