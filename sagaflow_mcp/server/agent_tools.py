"""The five tools that every guarded server gives its agent."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from mcp.types import Tool, ToolAnnotations
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from sagaflow_mcp.engine import agent_sagas, history, undo_requests
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.model import views
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.records import STEP_STATUSES, Run
from sagaflow_mcp.model.values import encode, excess, shorten
from sagaflow_mcp.server.parameters import invalid_arguments

OnFailure = Literal["undo", "keep"]
_ANSWER_CHARACTERS_MAX = 30_000
_PAGE_STEPS_MAX = 100

INSTRUCTIONS = """\
This server's write tools are recorded and guarded. Each answer ends with a receipt: read its status.
- If you get no answer, send the same call again: it is never done twice by accident. replayed=true means it \
was done earlier. To do the same thing again on purpose, add saga_repeat_of=<earlier step_id>.
- status "proposed" means NOT done: a person must approve it. Tell the user; never try to approve it yourself.
- outcome_unknown means it may have happened. Do not work around it; tell the user.
- When several writes belong together, call saga_begin, pass its run_id as saga_run_id to each, then saga_commit.
- Take work back with saga_undo, and report whatever it lists as standing.
- Answer "what did you do?" from saga_history and saga_show, not from memory. They cover only guarded \
servers: your client's built-in tools (shell, file edits) are not recorded here."""


def _tool(name: str, description: str, required: list[str], read_only: bool, **properties: Any) -> Tool:
    schema = {"type": "object", "properties": properties, **({"required": required} if required else {})}
    hints = ToolAnnotations(read_only_hint=True) if read_only else ToolAnnotations(destructive_hint=name == "saga_undo")
    return Tool(name=name, description=description, input_schema=schema, annotations=hints)


def definitions(on_failure: OnFailure) -> list[Tool]:
    text = {"type": "string"}
    when = {**text, "description": "ISO time, or ago: 30m, 2h, 7d"}
    return [
        _tool(
            "saga_begin",
            "Open a saga for writes that belong together. Pass the run_id as saga_run_id to each write, then call "
            "saga_commit. If a write fails, on_failure=undo undoes the earlier ones; keep leaves the saga open.",
            ["goal"],
            False,
            goal={**text, "description": "What the user wants, in a sentence"},
            on_failure={**text, "enum": ["undo", "keep"], "default": on_failure},
        ),
        _tool(
            "saga_commit",
            "Finish a saga. Its irreversible steps run after this, once a person has approved them all.",
            ["run_id"],
            False,
            run_id=text,
        ),
        _tool(
            "saga_undo",
            "Undo steps or whole runs, latest first, and withdraw their proposals. Never overwrites a later edit. "
            "Anything listed as standing was NOT undone: tell the user. preview=true changes nothing.",
            ["ids"],
            False,
            ids={"type": "array", "items": text, "description": "Step or run ids"},
            preview={"type": "boolean", "default": False},
        ),
        _tool(
            "saga_history",
            "Search the record of writes, newest first, across restarts and actors. Use it for 'what did you do?' "
            "or 'what happened to invoice 4021?'. Your client's built-in tools are not recorded here.",
            [],
            True,
            query={
                **text,
                "description": "A few words, all of which must be in the arguments, result, error or goal",
            },
            tool={**text, "description": "Exact name; name a read tool to see reads"},
            status={**text, "enum": list(STEP_STATUSES)},
            since=when,
            until=when,
            limit={"type": "integer", "default": 20},
            cursor={**text, "description": "next_cursor of the previous page"},
        ),
        _tool(
            "saga_show",
            "Show a run's steps, or a step's arguments, result, before and after, attempts and approver.",
            ["id"],
            True,
            id={**text, "description": "Step or run id"},
        ),
    ]


class _Input(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True)


class _Begin(_Input):
    goal: str = Field(min_length=1)
    on_failure: OnFailure | None = None


class _Commit(_Input):
    run_id: str


class _Undo(_Input):
    ids: list[str] = Field(min_length=1, max_length=10_000)
    preview: bool = False

    @field_validator("ids", mode="before")
    @classmethod
    def _as_list(cls, ids: Any) -> Any:
        """Some clients send a list as its JSON text, and some models send one id alone."""
        return re.findall(r"[^\s,\[\]\"']+", ids) if isinstance(ids, str) else ids


class _History(_Input):
    query: str | None = None
    tool: str | None = None
    status: str | None = None
    since: str | None = None
    until: str | None = None
    limit: int = 20
    cursor: str | None = None


class _Show(_Input):
    id: str


class AgentTools:
    def __init__(self, engine: Engine, on_failure: OnFailure = "undo") -> None:
        self.engine, self.on_failure = engine, on_failure
        self.definitions = definitions(on_failure)
        self._handlers: dict[str, tuple[type[_Input], Callable[[Any], Awaitable[dict[str, Any]]]]] = {
            "saga_begin": (_Begin, self._begin),
            "saga_commit": (_Commit, lambda given: agent_sagas.commit(engine, given.run_id)),
            "saga_undo": (_Undo, self._undo),
            "saga_history": (_History, self._history),
            "saga_show": (_Show, self._show),
        }

    def __contains__(self, name: str) -> bool:
        return name in self._handlers

    async def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if problem := excess(arguments, max_bytes=1024 * 1024, max_depth=4):
            raise SagaFlowError("too_large", f"the arguments of {name} are {problem}.")
        model, handler = self._handlers[name]
        try:
            given = model.model_validate({key: value for key, value in arguments.items() if value is not None})
        except ValidationError as error:
            raise invalid_arguments(name, error) from None
        return _within_budget(await handler(given))

    async def _begin(self, given: _Begin) -> dict[str, Any]:
        return {"run_id": await agent_sagas.begin(self.engine, given.goal, given.on_failure or self.on_failure)}

    async def _undo(self, given: _Undo) -> dict[str, Any]:
        tenant, actor = self.engine.caller()
        request = undo_requests.Request(ids=given.ids, tenant=tenant, actor=actor, preview=given.preview)
        return dict(await undo_requests.undo(self.engine, request))

    async def _history(self, given: _History) -> dict[str, Any]:
        fields: dict[str, Any] = given.model_dump() | {"limit": min(given.limit, _PAGE_STEPS_MAX)}
        search = history.search_for(self.engine, tenant=self.engine.caller()[0], **fields)
        steps, cursor = await history.page(self.engine, search)
        words = f" for the words {' '.join(search.words)}" if search.words else ""
        scope = (
            f"Searched{words}: {'calls of ' + search.tool[:64] if search.tool else 'writes'} by every actor and every "
            "guarded server in this tenant's journal. Your client's built-in tools are not recorded."
        )
        rows: list[dict[str, Any]] = []
        size = len(encode(scope))
        for step in steps:
            mine = step.server == self.engine.server
            row = views.listed(step) if mine else {**views.outline(step), "summary": "(another server's step)"}
            size += len(encode(row))
            if rows and size > _ANSWER_CHARACTERS_MAX - 1000:
                cursor = str(steps[len(rows) - 1].position)
                break
            rows.append(row)
        return {"steps": rows, "next_cursor": cursor, "scope": scope}

    async def _show(self, given: _Show) -> dict[str, Any]:
        row = await history.find(self.engine, given.id, self.engine.caller()[0])
        if row.server != self.engine.server and not isinstance(row, Run):
            return views.outline(row)
        view = await history.show(self.engine, row)
        view.pop("digest", None)
        if row.server == self.engine.server:
            return view
        steps = [{name: step[name] for name in ("step_id", "tool", "status", "at")} for step in view["steps"]]
        return {"run_id": row.id, "status": row.status, "at": view["at"], "steps": steps}


def _within_budget(answer: dict[str, Any]) -> dict[str, Any]:
    """Cut the largest fields until the answer fits. A list keeps its shape and says how much is left out."""
    fitted = dict(answer)
    while (size := len(encode(fitted))) > _ANSWER_CHARACTERS_MAX:
        name = max(fitted, key=lambda one: len(encode(fitted[one])))
        value, length = fitted[name], len(encode(fitted[name]))
        budget = max(min(length - (size - _ANSWER_CHARACTERS_MAX) - 200, length // 2), min(length // 2, 4000))
        if name in ("steps", "undone", "standing", "already_undone", "withdrawn", "proposals"):
            fitted[name] = value[: len(value) * budget // length]
            fitted[f"{name}_not_listed"] = len(answer[name]) - len(fitted[name])
        else:
            cut = shorten(value, budget)
            fitted[name] = cut if len(encode(cut)) < length * 0.9 else shorten(encode(value), budget // 8)
    return fitted
