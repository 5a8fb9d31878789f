"""What every page of the console goes through: signing in, the checks on a form, headers and errors."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import quote, unquote

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from sagaflow_mcp.console import rendering, requests
from sagaflow_mcp.console.access import Access, bearer, form_secret, same
from sagaflow_mcp.console.desk import JOURNAL_AWAY, Desk
from sagaflow_mcp.engine import history, intents
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.journal import queries
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.identity import Identity

_COOKIE = "sagaflow_console"
_SIGN_IN_BYTES_MAX = 16 * 1024
_ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _base(request: Request) -> str:
    return str(request.scope["root_path"])


def _html(request: Request, template: str, status: int, /, **context: Any) -> Response:
    context = {"who": None, "version": None, "notice": None, "base": _base(request), **context}
    return HTMLResponse(rendering.environment().get_template(template).render(context), status)


@dataclass
class Visit:
    """One request by a signed-in approver."""

    desk: Desk
    request: Request
    who: Identity
    secret: str
    form: QueryParams
    recorded: bool = False  # its decision is in the journal, whatever fails afterwards

    @property
    def engine(self) -> Engine:
        return self.desk.engine

    @property
    def id(self) -> str:
        return str(self.request.path_params["id"])

    def field(self, name: str) -> str | None:
        return self.form.get(name, "").strip() or None

    def go_to(self, path: str) -> Response:
        return RedirectResponse(_base(self.request) + path, 303)

    async def page(self, template: str, *, status: int = 200, watch: object = None, **context: Any) -> Response:
        """The page asks again while it is open if it has rows to `watch`, and is sent again when they change."""
        if "needing" not in context:
            steps, runs = await history.needing_a_person(self.engine, self.who.tenant)
            context["needing"] = len(steps) + len(runs)
        paused = bool(await self.engine.journal.read(queries.setting(intents.PAUSED)))
        if watch is not None and self.request.method == "GET":
            state = ascii([watch, context["needing"], paused])
            context["version"] = hashlib.sha256(state.encode()).hexdigest()[:16]
            if self.request.headers.get("x-shown-version") == context["version"]:
                return Response(status_code=204)
        return _html(self.request, template, status, who=self.who, secret=self.secret, paused=paused, **context)


Handler = Callable[[Visit], Awaitable[Response]]
Endpoint = Callable[[Request], Awaitable[Response]]


class Site:
    def __init__(self, desk: Desk, access: Access) -> None:
        self.desk, self.access = desk, access

    def routes(self, table: list[tuple[str, str, Handler]]) -> list[Route]:
        endpoints: list[tuple[str, str, Endpoint]] = [("POST", "/sign-in", self._sign_in)]
        endpoints += [("GET", f"/static/{name}", partial(_asset, name)) for name in _ASSETS]
        for verb, at, handler in (*table, ("POST", "/sign-out", _sign_out)):
            endpoints.append((verb, at, partial(self._visit, handler)))
        return [Route(at, partial(self._serve, act), methods=[verb]) for verb, at, act in endpoints]

    async def _serve(self, act: Endpoint, request: Request) -> Response:
        try:
            self.access.check_source(request)
            response = await act(request)
        except HTTPException as error:
            if error.status_code == 401:
                tried = request.url.path.endswith("/sign-in")
                response = _html(request, "sign_in.html", 401, by_link=bool(self.access.from_link), tried=tried)
            else:
                response = _html(request, "problem.html", error.status_code, message=error.detail)
        except SagaFlowError as error:
            response = _html(request, "problem.html", requests.status_of(error), message=error.message)
        response.headers.update(_HEADERS)
        return response

    async def _visit(self, act: Handler, request: Request) -> Response:
        if self.access.from_link and request.method == "GET" and "token" in request.query_params:
            return await self._admit(request, self.access.from_link(request.query_params["token"]))
        token = bearer(request) or unquote(request.cookies.get(_COOKIE, ""))
        who, form = await self.access.approver(token), QueryParams()
        if request.method == "POST":
            form = QueryParams(await requests.body_of(request, 4 * self.desk.engine.limits.argument_bytes))
            if not same(form.get("csrf", ""), form_secret(token)):
                raise HTTPException(403, "This form did not come from this console, so nothing was done. Reload it.")
        visit = Visit(self.desk, request, who, form_secret(token), form)
        try:
            return await act(visit)
        except JournalError:
            if not visit.recorded:
                raise
            return _html(request, "recorded.html", 202, why=JOURNAL_AWAY.why)

    async def _sign_in(self, request: Request) -> Response:
        form = QueryParams(await requests.body_of(request, _SIGN_IN_BYTES_MAX))
        return await self._admit(request, form.get("token", "").strip())

    async def _admit(self, request: Request, token: str) -> Response:
        """The cookie is the token itself, so it ends when the token does and works on every replica."""
        await self.access.approver(token)
        response = RedirectResponse(f"{_base(request)}/", 303)
        secure = self.access.is_https(request)
        response.set_cookie(_COOKIE, quote(token), path=_base(request), httponly=True, samesite="lax", secure=secure)
        return response


async def _sign_out(visit: Visit) -> Response:
    response = visit.go_to("/")
    response.delete_cookie(_COOKIE, path=_base(visit.request))
    return response


async def _asset(name: str, request: Request) -> Response:
    return Response((files("sagaflow_mcp.console") / "static" / name).read_bytes(), media_type=_ASSETS[name])
