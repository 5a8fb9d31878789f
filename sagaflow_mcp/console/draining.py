"""Stopping a web server without dropping the requests that it has taken."""

import time
from types import FrameType

import anyio
import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_CUT_OFF = "The server stopped before it could answer. The request may have been carried out: check the history."


def _only_listens(scope: Scope) -> bool:
    """An MCP client's stream of notifications, which never ends by itself."""
    headers = Headers(scope=scope)
    if scope["method"] == "GET":
        return "text/event-stream" in headers.get("accept", "")
    return headers.get("mcp-method") == "subscriptions/listen"


class Requests:
    """An ASGI app that knows its open requests, and can end them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open: dict[anyio.CancelScope, bool] = {}  # whether each is owed an answer

    @property
    def owes_answers(self) -> bool:
        return any(self._open.values())

    def end_all(self) -> None:
        for request in self._open:
            request.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = ended = False

        async def noting(message: Message) -> None:
            nonlocal started, ended
            await send(message)
            started, ended = True, message["type"] == "http.response.body" and not message.get("more_body")

        with anyio.CancelScope() as request:
            self._open[request] = not _only_listens(scope)
            try:
                await self._app(scope, receive, noting)
            finally:
                del self._open[request]
        if request.cancel_called and not started:
            await PlainTextResponse(_CUT_OFF, 504)(scope, receive, send)
        elif request.cancel_called and not ended:
            await send({"type": "http.response.body"})


class DrainingServer(uvicorn.Server):
    """Holds a signal back until requests are answered: the SDK's event streams end as soon as uvicorn sees it."""

    def __init__(self, config: uvicorn.Config, requests: Requests, seconds: float) -> None:
        super().__init__(config)
        self._requests, self._seconds = requests, seconds
        self._held_signal: int | None = None
        self._deadline = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            super().handle_exit(sig, frame)
        elif self._held_signal is None:
            self._held_signal, self._deadline = sig, time.monotonic() + self._seconds
        else:
            self._deadline = 0.0  # a second signal does not wait

    async def on_tick(self, counter: int) -> bool:
        if self._held_signal is not None:
            for server in self.servers:
                server.close()
            for connection in list(self.server_state.connections):
                connection.shutdown()  # a busy one closes after its answer
            if not self._requests.owes_answers or time.monotonic() > self._deadline:
                self._requests.end_all()
                super().handle_exit(self._held_signal, None)
        return await super().on_tick(counter)
