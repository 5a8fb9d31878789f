"""Everything but tools: resources, prompts, completions, logs, roots and change notices, passed both ways."""

import asyncio
import typing
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mcp import MCPError, types
from mcp.server import Server
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ResourceUpdated, event_from_wire, event_to_notification
from pydantic import TypeAdapter

from sagaflow_mcp.proxy.callers import Caller, Context, Parking
from sagaflow_mcp.proxy.policy import SetupError
from sagaflow_mcp.proxy.upstream import NotStarted, Upstream, all_pages

_LEVELS = typing.get_args(types.LoggingLevel)
_ROOTS_SECONDS = 30.0
_LISTS: dict[str, tuple[str, Any, Any, str]] = {
    "prompts/list": ("prompts", types.ListPromptsRequest, types.ListPromptsResult, "prompts"),
    "resources/list": ("resources", types.ListResourcesRequest, types.ListResourcesResult, "resources"),
    "resources/templates/list": (
        "resources",
        types.ListResourceTemplatesRequest,
        types.ListResourceTemplatesResult,
        "resource_templates",
    ),
}
_PROMPT: TypeAdapter[Any] = TypeAdapter(types.GetPromptResult | types.InputRequiredResult)
_RESOURCE: TypeAdapter[Any] = TypeAdapter(types.ReadResourceResult | types.InputRequiredResult)


@dataclass
class _LegacyClient:
    session: ServerSession
    level: types.LoggingLevel | None = None
    uris: set[str] = field(default_factory=set)


class Relay:
    def __init__(self, upstreams: list[Upstream], principal: Callable[[], Hashable], *, one_client: bool) -> None:
        self._upstreams, self._principal, self._one_client = upstreams, principal, one_client
        self._parking, self._bus = Parking(), InMemorySubscriptionBus()
        self._listen = ListenHandler(self._bus)
        self._clients: dict[Hashable, _LegacyClient] = {}
        self._owners: dict[tuple[str, str], Upstream] = {}  # by capability, and name or URI
        self._roots_stale = one_client
        self._fetching_roots = asyncio.Lock()
        for upstream in upstreams:
            upstream.on_notification = self._pass_on

    def _offering(self, capability: str) -> list[Upstream]:
        return [one for one in self._upstreams if getattr(one.capabilities, capability) is not None]

    async def attach(self, server: Server[Any]) -> None:
        """Give the server a handler for whatever some upstream offers."""
        add = server.add_request_handler
        for method, (capability, *_) in _LISTS.items():
            if self._offering(capability):
                add(method, types.PaginatedRequestParams, self._list)
        if self._offering("prompts"):
            add("prompts/get", types.GetPromptRequestParams, self._get_prompt)
        if self._offering("resources"):
            add("resources/read", types.ReadResourceRequestParams, self._read_resource)
        if self._subscribable():
            add("resources/subscribe", types.SubscribeRequestParams, self._subscribe)
            add("resources/unsubscribe", types.UnsubscribeRequestParams, self._unsubscribe)
        if self._offering("completions"):
            add("completion/complete", types.CompleteRequestParams, self._complete)
        if self._offering("logging"):
            add("logging/setLevel", types.SetLevelRequestParams, self._set_level)
        add("subscriptions/listen", types.SubscriptionsListenRequestParams, self._on_listen)
        server.add_notification_handler("notifications/initialized", types.NotificationParams, self._on_initialized)
        server.add_notification_handler("notifications/roots/list_changed", types.NotificationParams, self._on_roots)
        if len(self._offering("prompts")) > 1:
            try:
                await self._gather("prompts/list", None)
            except MCPError as error:
                raise SetupError(error.message) from None

    def close(self) -> None:
        self._parking.close()
        self._listen.close()

    async def serve(
        self,
        context: Context,
        params: Any,
        upstream: Upstream,
        work: Callable[[Caller], Awaitable[Any]],
        *,
        stateless: bool = True,
    ) -> Any:
        """Answer a request during which the upstream may ask the client something."""
        caller = self._caller(context)
        if Parking.holds(params.request_state):
            return await self._parking.resume(caller, params.request_state, params.input_responses)
        if stateless and caller.modern and upstream.modern:
            return await work(caller)

        async def with_roots() -> Any:
            if self._roots_stale and not upstream.modern:
                await self._fetch_roots(caller)
            return await work(caller)

        return await self._parking.start(caller, with_roots)

    @staticmethod
    async def forward(upstream: Upstream, request: Any, result: TypeAdapter[Any], caller: Caller) -> Any:
        """Between two modern ends, questions and answers pass as they are."""
        try:
            if caller.modern and upstream.modern:
                return await upstream.send(request, result, caller)
            return await upstream.converse(request, result, caller)
        except NotStarted as error:
            raise MCPError(code=types.INTERNAL_ERROR, message=str(error)) from None

    def _caller(self, context: Context) -> Caller:
        caller = Caller(context, self._principal())
        if not caller.modern:
            caller.log_level = self._client(context).level
        return caller

    def _client(self, context: Context) -> _LegacyClient:
        connection = context.session._connection
        if connection not in self._clients:
            self._clients[connection] = _LegacyClient(context.session)
            connection.exit_stack.callback(self._clients.pop, connection, None)
        return self._clients[connection]

    async def _on_initialized(self, context: Context, _: Any) -> None:
        self._client(context)

    async def _on_roots(self, *_: Any) -> None:
        self._roots_stale = self._one_client

    async def _fetch_roots(self, caller: Caller) -> None:
        """A legacy upstream keeps one set of roots, so only a proxy with one client hands them on."""
        if not caller.can("roots"):
            return
        async with self._fetching_roots:
            if self._roots_stale:
                with suppress(MCPError, NotStarted, TimeoutError):
                    async with asyncio.timeout(_ROOTS_SECONDS):  # every other call waits for this
                        answer = (await caller.ask({"roots": types.ListRootsRequest()}))["roots"]
                    for upstream in self._upstreams:
                        if not upstream.modern and isinstance(answer, types.ListRootsResult):
                            await upstream.give_roots(answer.roots)
                self._roots_stale = False

    async def _list(self, context: Context, params: Any) -> Any:
        capability, request, result, _ = _LISTS[context.method]
        first, *others = self._offering(capability)
        caller = self._caller(context)
        if not caller.modern and self._roots_stale:
            await self._fetch_roots(caller)
        if others or first.spec.prefix:
            return await self._gather(context.method, caller)
        return without_stamp(await self.forward(first, request(params=params), result, caller))

    async def _gather(self, method: str, caller: Caller | None) -> Any:
        """Every upstream's whole list as one page."""
        capability, _, result, attribute = _LISTS[method]
        items, owners = [], dict[tuple[str, str], Upstream]()
        for upstream in self._offering(capability):
            for item in await _whole_list(upstream, method, caller):
                if capability == "prompts":
                    item.name = upstream.spec.prefix + item.name
                name = item.name if capability == "prompts" else getattr(item, "uri", None) or item.uri_template
                other = owners.setdefault((capability, str(name)), upstream)
                if other is upstream:
                    items.append(item)
                elif capability == "prompts":
                    message = f"{other.name} and {upstream.name} both have a prompt {name}. Give one of them a prefix."
                    raise MCPError(code=types.INTERNAL_ERROR, message=message)
        self._owners |= owners
        return result(**{attribute: items})

    async def _prompt_owner(self, name: str) -> tuple[Upstream, str]:
        first, *others = self._offering("prompts") or self._upstreams
        if others and ("prompts", name) not in self._owners:
            await self._gather("prompts/list", None)
        upstream = self._owners.get(("prompts", name), first)
        return upstream, name.removeprefix(upstream.spec.prefix)

    def _resource_owners(self, uri: str) -> list[Upstream]:
        known = self._owners.get(("resources", uri))
        return [known] if known else self._offering("resources") or self._upstreams

    async def _get_prompt(self, context: Context, params: types.GetPromptRequestParams) -> Any:
        upstream, name = await self._prompt_owner(params.name)
        request = types.GetPromptRequest(params=params.model_copy(update={"name": name}))
        return without_stamp(
            await self.serve(context, params, upstream, partial(self.forward, upstream, request, _PROMPT))
        )

    async def _read_resource(self, context: Context, params: types.ReadResourceRequestParams) -> Any:
        async def read(upstream: Upstream) -> Any:
            work = partial(self.forward, upstream, types.ReadResourceRequest(params=params.model_copy()), _RESOURCE)
            return without_stamp(await self.serve(context, params, upstream, work))

        *others, last = self._resource_owners(str(params.uri))
        for upstream in others:
            with suppress(MCPError):
                return await read(upstream)
        return await read(last)

    async def _complete(self, context: Context, params: types.CompleteRequestParams) -> Any:
        if isinstance(params.ref, types.PromptReference):
            upstream, params.ref.name = await self._prompt_owner(params.ref.name)
        else:
            upstream = self._resource_owners(params.ref.uri)[0]
        if upstream.capabilities.completions is None:
            return types.CompleteResult(completion=types.Completion(values=[]))
        request = types.CompleteRequest(params=params)
        return without_stamp(await upstream.send(request, types.CompleteResult, self._caller(context)))

    async def _set_level(self, context: Context, params: types.SetLevelRequestParams) -> types.EmptyResult:
        self._client(context).level = params.level
        lowest = min((client.level or "debug" for client in self._clients.values()), key=_LEVELS.index)
        for upstream in self._offering("logging"):
            if not upstream.modern:
                request = types.SetLevelRequest(params=types.SetLevelRequestParams(level=lowest))
                await upstream.send(request, types.EmptyResult)
        return types.EmptyResult()

    def _subscribable(self) -> list[Upstream]:
        return [one for one in self._upstreams if one.capabilities.resources and one.capabilities.resources.subscribe]

    async def _watch(self, uri: str) -> None:
        for upstream in self._resource_owners(uri):
            if upstream in self._subscribable():
                with suppress(MCPError):
                    await upstream.subscribe(uri)

    async def _subscribe(self, context: Context, params: types.SubscribeRequestParams) -> types.EmptyResult:
        self._client(context).uris.add(str(params.uri))
        await self._watch(str(params.uri))
        return types.EmptyResult()

    async def _unsubscribe(self, context: Context, params: types.UnsubscribeRequestParams) -> types.EmptyResult:
        self._client(context).uris.discard(str(params.uri))
        return types.EmptyResult()

    async def _on_listen(self, context: Context, params: types.SubscriptionsListenRequestParams) -> Any:
        for uri in params.notifications.resource_subscriptions or ():
            await self._watch(uri)
        return await self._listen(context, params)

    async def _pass_on(self, upstream: Upstream, notification: types.ServerNotification) -> None:
        params = notification.params.model_dump(mode="json") if notification.params else None
        clients = list(self._clients.values())
        if event := event_from_wire(notification.method, params):
            await self._bus.publish(event)
            notification = event_to_notification(event, {})
            clients = [one for one in clients if not isinstance(event, ResourceUpdated) or event.uri in one.uris]
        elif caller := upstream.sole_caller():
            return await caller.tell(notification) if _is_wanted(notification, caller.log_level) else None
        elif not self._one_client:
            return
        for client in clients:
            if _is_wanted(notification, client.level):
                with suppress(Exception):  # it has left
                    await client.session.send_notification(notification)


def _is_wanted(notification: types.ServerNotification, level: types.LoggingLevel | None) -> bool:
    if not isinstance(notification, types.LoggingMessageNotification):
        return True
    return _LEVELS.index(notification.params.level) >= _LEVELS.index(level or "debug")


def without_stamp(result: Any) -> Any:
    """A result names the server that the client is talking to, which is this one."""
    if result.meta and result.meta.pop(types.SERVER_INFO_META_KEY, None) and not result.meta:
        result.meta = None
    return result


async def _whole_list(upstream: Upstream, method: str, caller: Caller | None) -> list[Any]:
    _, request, result, attribute = _LISTS[method]
    try:
        return await all_pages(lambda params: upstream.send(request(params=params), result, caller), attribute)
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
        return []
