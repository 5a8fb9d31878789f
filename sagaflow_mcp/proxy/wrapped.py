"""An upstream's tool as the engine runs it: a rule turned into an Action's hooks."""

import asyncio
from contextlib import suppress
from typing import Any

from mcp import MCPError
from mcp.types import CallToolResult, TextContent

from sagaflow_mcp.engine.action import Action, Arguments, Codec, Hook
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.current import current_step
from sagaflow_mcp.engine.file_states import FILES
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import CannotUndo, Refused, RefusedIfUnchanged, SagaFlowError
from sagaflow_mcp.model.values import canonical
from sagaflow_mcp.proxy import expressions, keeper, readings
from sagaflow_mcp.proxy.arguments import Schema
from sagaflow_mcp.proxy.callers import Caller
from sagaflow_mcp.proxy.expressions import evaluate, evaluate_strictly, is_true
from sagaflow_mcp.proxy.file_undo import FileUndo
from sagaflow_mcp.proxy.folders import Folders, named_paths
from sagaflow_mcp.proxy.policy import UndoCall
from sagaflow_mcp.proxy.treatment import Rulebook, Treatment
from sagaflow_mcp.proxy.upstream import NotStarted, Unanswered, text_of, value_of
from sagaflow_mcp.server.gateway import Gateway
from sagaflow_mcp.server.schemas import ADDED_ARGUMENTS

_LOST_ANSWER = "The upstream's answer was lost, but its state shows that the call took effect."
_ORPHAN_SECONDS = 2 * (keeper.POLL_SECONDS + keeper.GRACE_SECONDS)


class UpstreamError(Exception):
    """The upstream failed, in a way that does not say whether anything changed."""


class UpstreamFailed(RefusedIfUnchanged):
    """A local upstream has answered or died, so nothing more can come of the call."""


class _Results(Codec):
    def dump(self, value: Any, secrets: set[str]) -> Any:
        if value.structured_content is None and masking.may_hold_secret(text_of(value)):
            secrets.update(masking.find_secrets(value_of(value), ()))  # JSON inside text has fields too
        return value.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"result_type", "is_error"})

    def load(self, data: Any) -> Any:
        # A person who resolves a step gives the result as the policy's expressions see it.
        if isinstance(data, dict) and isinstance(data.get("content"), list):
            return CallToolResult.model_validate(data)
        text = TextContent(type="text", text=data if isinstance(data, str) else canonical(data))
        return CallToolResult(content=[text], structured_content=data if isinstance(data, dict) else None)


class WrappedTool:
    def __init__(self, engine: Engine, book: Rulebook, treatment: Treatment, folders: Folders | None) -> None:
        self.treatment, self.upstream, self.rule = treatment, book.upstream, treatment.rule
        self._engine, self._folders, rule = engine, folders, treatment.rule
        self.tool = self.upstream.tools[treatment.tool]
        self.secret_fields = frozenset(rule.secrets)
        self.schema = Schema(self.tool, self.secret_fields)
        renamed = self.tool.model_copy(update={"name": treatment.name})
        self.listing = renamed if treatment.kind == "read" else Gateway.as_write(renamed)
        is_step = treatment.kind == "step"
        self._files = FileUndo(engine, folders, rule) if is_step and folders and rule.path_arguments else None
        self._answered: set[str] = set()  # the steps whose next reading of `state` is the one after their write
        has_state = bool(self._files or rule.state)
        self.action = Action(
            name=treatment.name,
            kind="step" if is_step else "irreversible",
            run=self._run,
            parse=self._parse,
            results=_Results(),
            undo=self._files.undo if self._files else self._undo if is_step else None,
            state=self._state if has_state else None,
            state_source=FILES if self._files else (self.upstream.name, rule.state),
            check=self._check if has_state else None,
            check_proves_state=True,
            approve=self._approve,
            resource=self._resource if rule.resource or self._files else None,
            key=_hook(rule.key),
            idempotent=rule.idempotent,
            undo_retry_safe=rule.undo_retry_safe,
            turn=f"upstream {self.upstream.name}" if book.one_write_at_a_time or self._files else None,
            timeout=rule.timeout,
            secret_fields=self.secret_fields,
            own_key="idempotency_key" in self.schema.properties,
        )

    def _parse(self, given: dict[str, Any]) -> Arguments:
        arguments = self.schema.parse(given)
        arguments.secrets |= self.upstream.credentials
        return arguments

    def as_read(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments to pass on if this call changes nothing. None if it may."""
        if self.treatment.kind == "read":
            own = self._own(given) if "saga_run_id" in given else given
            return self.schema.mended(own) if None in own.values() else own
        if self.rule.read_when is not None:
            with suppress(SagaFlowError, TypeError, ValueError):  # what cannot be judged is a write
                arguments = self.schema.parse(self._own(given))
                if evaluate(self.rule.read_when, {"args": arguments.values}) is True:
                    return arguments.data
        return None

    def _own(self, given: dict[str, Any]) -> dict[str, Any]:
        added = ADDED_ARGUMENTS.keys() - self.schema.properties.keys()
        return {name: value for name, value in given.items() if name not in added}

    async def guard(self, arguments: dict[str, Any], *, writing: bool) -> None:
        """Raises Refused."""
        if self._folders is not None and (paths := named_paths(arguments, self.rule.path_arguments)):
            await self._folders.guard(paths, with_contents=writing and not self.rule.makes_folder)

    async def _resource(self, arguments: Arguments) -> Any:
        """It also makes calls identical that only spell their paths differently."""
        paths: list[str] = []
        if self._files is not None:
            assert self._folders is not None
            full = self._folders.in_full(arguments.values, self.rule.path_arguments, await self._folders.served())
            arguments.identity = arguments.values | full
            paths = [path for named in full.values() for path in named]
        if self.rule.resource:
            return evaluate(self.rule.resource, {"args": arguments.values})
        return paths[0] if len(paths) == len(self.rule.path_arguments) == 1 else None

    async def _approve(self, arguments: Arguments) -> bool | str:
        await self.guard(arguments.values, writing=True)
        approve, treatment = self.rule.approve, self.treatment
        if isinstance(approve, str):
            # A comparison with something missing, or of the wrong type, is null: that is no reason to go ahead.
            try:
                answer = evaluate(approve, {"args": arguments.values})
            except TypeError, ValueError:
                return f"the policy's {approve} cannot be worked out for these arguments"
            compares = expressions.compiled(approve).parsed["type"] == "comparator"
            if is_true(answer) or (answer is None and compares):
                return f"the policy asks for approval when {approve}"
        elif treatment.held:
            plain = treatment.kind == "step" or self.rule.kind == "irreversible" or approve
            return True if plain else f"it cannot be undone: {treatment.why}"
        if treatment.kind == "step" and self.action.state is None:
            try:
                await self._require_conditions(arguments)
                self._rehearse_undo(arguments, None)
            except CannotUndo as error:
                return f"it could not be undone: {error}"
        return False

    async def _require_conditions(self, arguments: Arguments) -> None:
        for condition in self.rule.undo_needs:
            if not is_true(await readings.read(self.upstream, condition, arguments.values, self.schema.properties)):
                raise CannotUndo(condition.otherwise)

    def _rehearse_undo(self, arguments: Arguments, before: Any) -> None:
        """Raises CannotUndo if the undo names a missing path, as far as that shows without the result."""
        scope = {"args": arguments.values, "before": before}
        for call in self.rule.undo:
            if not _reads(call.when, "result") and self._applies(call, scope):
                self._evaluate([one for one in call.args.values() if not _reads(one, "result")], scope)

    def _evaluate(self, template: Any, scope: dict[str, Any]) -> Any:
        return evaluate_strictly(template, scope, self.schema.properties)

    def _applies(self, call: UndoCall, scope: dict[str, Any]) -> bool:
        return call.when is None or is_true(self._evaluate(call.when, scope))

    async def _state(self, arguments: Arguments) -> Any:
        step = current_step()
        first = not step.id or (step.before is None and self._files is not None)
        if self._files is not None:
            if first:
                return await self._files.before(arguments)
            just_written = step.id in self._answered
            self._answered.discard(step.id)
            now = await self._files.now(arguments, step.before)
            return self._files.as_written(arguments.values, now) if just_written else now
        if ahead := first or (step.approved and not await self._has_started()):
            await self._require_conditions(arguments)
        found = [
            await readings.read(self.upstream, reading, arguments.values, self.schema.properties)
            for reading in self.rule.state
        ]
        state = found[0] if len(found) == 1 else found
        if ahead:
            self._rehearse_undo(arguments, state)
        return state

    async def _has_started(self) -> bool:
        return (await self._engine.step(current_step().id)).status != "approved"

    async def _run(self, arguments: Arguments) -> CallToolResult:
        step, outgoing = current_step(), arguments.data
        try:
            if step.approved:
                await self.guard(arguments.values, writing=True)
            if self._files is not None and step.before is not None:
                outgoing = await self._files.outgoing(arguments, step.before)
        except (NotStarted, MCPError, CannotUndo) as error:
            raise Refused(str(error)) from None
        result = await self._write(self.tool.name, outgoing, arguments.request)
        if self._files is not None and step.before is not None:
            self._answered.add(step.id)
        return result

    async def _write(self, tool: str, arguments: dict[str, Any], caller: Caller | None) -> CallToolResult:
        """Send a write once. Whatever goes wrong is raised as what it proves."""
        upstream = self.upstream
        try:
            result = await upstream.call(tool, arguments, caller)
        except (NotStarted, Unanswered) as error:
            raise Refused(str(error)) from None
        except MCPError as error:
            said = error.message
        else:
            if not result.is_error:
                return result
            said = text_of(result)
        bare = said.removeprefix(f"Error executing tool {tool}: ").removeprefix("Error: ")
        if any(text.startswith(refusal) for refusal in self.rule.refusals for text in (said, bare)):
            raise Refused(said)
        raise (UpstreamFailed if upstream.local else UpstreamError)(said)

    async def _check(self, arguments: Arguments) -> CallToolResult:
        step = current_step()
        row = await self._engine.step(step.id)
        if row.state_before is None:
            raise UpstreamError("its state was not recorded")
        # Its proxy died, which ends a local upstream within moments. After a timeout it may still be working.
        ended = self.upstream.local and row.detail.get("interrupted", False) and "attempts" not in row.detail
        if ended:
            await asyncio.sleep(_ORPHAN_SECONDS)
        now = await self._state(arguments)
        if canonical(now) == canonical(step.before):
            raise (Refused if ended else UpstreamError)("its state is unchanged")
        if self._files is not None:
            happened = self._files.happened(arguments.values, step.before, now)
        else:
            scope = {"args": arguments.values, "before": step.before, "now": now}
            happened = is_true(self._evaluate(self.rule.happened, scope))
        if not happened:
            raise UpstreamError("its state does not show whether it happened")
        structured: dict[str, Any] | None = None if self.tool.output_schema is None else {}
        return CallToolResult(content=[TextContent(type="text", text=_LOST_ANSWER)], structured_content=structured)

    async def _undo(self, result: CallToolResult) -> None:
        step = current_step()
        scope = {"args": step.args, "before": step.before, "result": value_of(result)}
        try:
            calls = [(call.tool, self._filled_in(call, scope)) for call in self.rule.undo if self._applies(call, scope)]
        except Exception as error:
            said = error.message if isinstance(error, SagaFlowError) else str(error)
            raise Refused(f"the policy's undo could not be filled in: {said}") from None
        for number, (tool, arguments) in enumerate(calls):
            try:
                await self._write(tool, arguments, None)
            except Refused as error:
                if number:
                    raise UpstreamError(f"{tool} was refused after an earlier part of the undo ran: {error}") from None
                raise

    def _filled_in(self, call: UndoCall, scope: dict[str, Any]) -> dict[str, Any]:
        arguments = self._evaluate(call.args, scope)
        for name in call.args.keys() - arguments.keys():
            # Sent without it, an undo could reach much more than the step did.
            if _reads(call.args[name], "result"):
                raise Refused(f"the step's result has no {call.args[name]}")
            if _reads(call.args[name], "before"):
                arguments[name] = None  # it was null, and leaving it out may mean "keep it"
        return Schema(self.upstream.tools[call.tool]).parse(arguments).data


def _reads(template: Any, name: str) -> bool:
    return any(root == name for root, *_ in expressions.references(template))


def _hook(expression: str | None) -> Hook[Any] | None:
    async def hook(arguments: Arguments) -> Any:
        return evaluate(expression, {"args": arguments.values})

    return hook if expression else None
