"""The JSON API for decisions. It takes a bearer token only, never a cookie, so no other site can use it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route

from sagaflow_mcp.console import requests
from sagaflow_mcp.console.access import Access, bearer
from sagaflow_mcp.console.desk import JOURNAL_AWAY, Desk
from sagaflow_mcp.engine import decisions, history, undo_requests
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.model import typed_json, views
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.identity import Identity
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.values import encode

Answer = tuple[dict[str, Any], int]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Approval(_Body):
    digest: str
    reason: str | None = None
    arguments: dict[str, Any] | None = None


class _Rejection(_Body):
    digest: str | None = None
    reason: str | None = None


class _Resolution(_Body):
    applied: bool
    status: Literal["unknown", "undo_failed", "completed"] | None = None  # as the caller saw it
    result: Any = None
    reason: str | None = None


class _Undo(_Body):
    ids: Annotated[list[str], Field(min_length=1)]
    preview: bool = False
    force: bool = False


class Api:
    def __init__(self, engine: Engine, access: Access) -> None:
        self.engine, self.desk, self.access = engine, Desk(engine), access

    def mount(self, path: str) -> Mount:
        table = [
            ("GET", "/inbox", self.inbox),
            ("GET", "/steps", self.steps),
            ("GET", "/steps/{id}", self.show),
            ("GET", "/runs/{id}", self.show),
            ("POST", "/steps/{id}/approve", self.approve),
            ("POST", "/steps/{id}/reject", self.reject),
            ("POST", "/steps/{id}/resolve", self.resolve),
            ("POST", "/runs/{id}/dismiss", self.dismiss),
            ("POST", "/undo", self.undo),
        ]
        return Mount(path, routes=[Route(at, partial(self._serve, act), methods=[verb]) for verb, at, act in table])

    async def _serve(self, act: Callable[[Request, Identity], Awaitable[Answer]], request: Request) -> Response:
        headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        try:
            self.access.check_source(request)
            data, status = await act(request, await self.access.approver(bearer(request)))
        except HTTPException as error:
            status = error.status_code
            data = {"code": "unauthorized" if status == 401 else "forbidden", "message": error.detail}
            headers |= error.headers or {}
        except SagaFlowError as error:
            data, status = {"code": error.code, "message": error.message}, requests.status_of(error)
        return Response(encode(data).encode(errors="backslashreplace"), status, headers, "application/json")

    async def _body[B: _Body](self, request: Request, model: type[B]) -> B:
        text = await requests.body_of(request, 2 * self.engine.limits.argument_bytes)
        try:
            return model.model_validate(typed_json.parse_object(text or b"{}", "the body"))
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:5])
            raise SagaFlowError("invalid_arguments", f"{problems}. Nothing was changed.") from None

    async def inbox(self, request: Request, who: Identity) -> Answer:
        steps, runs = await history.needing_a_person(self.engine, who.tenant)
        flagged = [{"run_id": run.id, "name": run.name, "status": run.status, "flag": run.flag} for run in runs]
        return {"steps": [views.listed(step) for step in steps], "runs": flagged}, 200

    async def steps(self, request: Request, who: Identity) -> Answer:
        steps, cursor = await history.page(self.engine, requests.search_of(self.engine, who, request.query_params))
        return {"steps": [views.listed(step) for step in steps], "next_cursor": cursor}, 200

    async def show(self, request: Request, who: Identity) -> Answer:
        row = await history.find(self.engine, request.path_params["id"], who.tenant)
        return await history.show(self.engine, row), 200

    async def approve(self, request: Request, who: Identity) -> Answer:
        body = await self._body(request, _Approval)
        step = await decisions.approve(
            self.engine,
            request.path_params["id"],
            by=who.actor,
            reason=body.reason,
            shown=body.digest,
            arguments=body.arguments,
            tenant=who.tenant,
        )
        return await self._outcome(step)

    async def reject(self, request: Request, who: Identity) -> Answer:
        body = await self._body(request, _Rejection)
        step = await decisions.reject(
            self.engine,
            request.path_params["id"],
            by=who.actor,
            reason=body.reason,
            shown=body.digest,
            tenant=who.tenant,
        )
        return await self._outcome(step)

    async def resolve(self, request: Request, who: Identity) -> Answer:
        body = await self._body(request, _Resolution)
        row = await history.find(self.engine, request.path_params["id"], who.tenant)
        # Of a failed undo, `applied` says that the step is undone, which a late answer about the step does not mean.
        if body.status not in (None, row.status):
            raise SagaFlowError("run_closed", f"step {row.id} is {row.status} now. Nothing was changed: look again.")
        step = await decisions.resolve(
            self.engine,
            request.path_params["id"],
            applied=body.applied,
            by=who.actor,
            result=body.result if "result" in body.model_fields_set else decisions.NO_RESULT,
            reason=body.reason,
            tenant=who.tenant,
        )
        return await self._outcome(step)

    async def _outcome(self, step: Step) -> Answer:
        waiting = await self.desk.carry_out(step)
        try:
            step = await self.engine.step(step.id)
            view = await history.show(self.engine, step)
        except JournalError:
            view, waiting = views.listed(step), JOURNAL_AWAY
        if waiting:
            return {**view, "waiting": [waiting.why]}, 202
        return view, 202 if step.status in ("approved", "started") else 200

    async def dismiss(self, request: Request, who: Identity) -> Answer:
        await decisions.dismiss(self.engine, request.path_params["id"], tenant=who.tenant)
        try:
            return await self.show(request, who)
        except JournalError:
            return {"run_id": request.path_params["id"], "waiting": [JOURNAL_AWAY.why]}, 202

    async def undo(self, request: Request, who: Identity) -> Answer:
        body = await self._body(request, _Undo)
        asked = undo_requests.Request(tenant=who.tenant, by=who.actor, **body.model_dump())
        report, waiting = await self.desk.undo(asked)
        return {**report, "waiting": [one.why for one in waiting]}, 202 if waiting else 200
