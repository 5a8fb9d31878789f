"""One step's dealings with user code: its hooks, its deadline, and what is stored of their answers."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from types import CoroutineType
from typing import Any

from sagaflow_mcp.engine import current
from sagaflow_mcp.engine.action import Action, Arguments, Hook
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.vault import whole_text
from sagaflow_mcp.model import masking, stored
from sagaflow_mcp.model.echoes import Secrets
from sagaflow_mcp.model.errors import CannotUndo, JournalError, Refused, SagaFlowError, UsageError
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.values import canonical, clip, encode, readable, storable

_ERROR_CHARACTERS_MAX = 2000
_PREVIEW_CHARACTERS_MAX = 200_000


class State:
    """One reading of `state`."""

    __slots__ = ("canonical", "data", "text")

    def __init__(self, data: Any, text: str) -> None:
        self.data, self.text, self.canonical = data, text, canonical(data)

    def same(self, other: State | None) -> bool:
        return other is not None and self.canonical == other.canonical


class Work:
    def __init__(self, engine: Engine, action: Action, arguments: Arguments, tenant: str, actor: str) -> None:
        self.engine, self.action, self.arguments = engine, action, arguments
        self.context = current.StepContext(arguments.values, tenant, actor, engine.context())
        self.secrets = arguments.secrets = Secrets.of(arguments.secrets)
        self._harmless = self.note_secrets(arguments.data)
        self.secrets_known = len(self.secrets)  # when the arguments were recorded
        self.before: State | None = None
        self.cannot_undo: str | None = None
        self.on_overdue: Callable[[], None] | None = None

    @classmethod
    async def of(cls, engine: Engine, action: Action, step: Step) -> Work:
        """The work of a recorded step, with exactly the arguments that were recorded."""
        data, detail = await engine.value(step.args), step.detail
        arguments = action.parse(await engine.value(detail["given"]) if "given" in detail else data)
        edited = "edited_from" in detail and step.status == "approved"
        if step.status != "completed" and not edited and not _covers(arguments.data, data):
            raise SagaFlowError("invalid_arguments", f"{step.tool} no longer reads its arguments as it did.")
        work = cls(engine, action, arguments, step.tenant, step.actor)
        work.bind(step)
        work.secrets |= await secrets_in(engine, step.args)
        work.secrets |= await secrets_in(engine, step.result)
        work.set_before(await work.stored_state(step.state_before))
        work.secrets_known = len(work.secrets)
        return work

    def bind(self, step: Step) -> None:
        context = self.context
        context.id = context.idempotency_key = step.id
        context.run_id = step.run_id
        context.approved = step.detail_json is not None and "decision" in step.detail

    def note_secrets(self, data: Any) -> str | None:
        """Returns its `harmless_json`, unless the tool has secret fields."""
        if not self.action.secret_fields and (text := harmless_json(data)):
            return text
        self.secrets.update(masking.find_secrets(data, self.action.secret_fields))
        return None

    @property
    def unmasked_arguments(self) -> str | None:
        """The arguments' JSON, if they are known to need no masking."""
        return None if self.secrets else self._harmless

    def set_before(self, state: State | None) -> None:
        self.before = state
        self.context.before = None if state is None else self.action.states.load(state.data)

    def digest(self) -> str:
        """Equal for calls of one tool with the same arguments."""
        return self.engine.vault.hash(self.action.name, canonical(self.action.identity_of(self.arguments)))

    def identity(self, digest: str) -> str:
        """Equal for identical calls."""
        return self.engine.vault.hash("call", self.engine.server, self.context.tenant, self.context.actor, digest)

    def pack(self, data: Any) -> str:
        return self.engine.vault.pack(data, self.action.secret_fields, self.secrets)

    def pack_arguments(self) -> str:
        text, data = self.unmasked_arguments, self.arguments.data
        text = self.pack(data) if text is None else self.engine.vault.fit(text, data)
        self.secrets_known = len(self.secrets)
        return text

    def hide(self, text: str, length: int = _ERROR_CHARACTERS_MAX) -> str:
        return storable(clip(masking.mask_text(text, self.secrets), length))

    def describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        plain = type(error) is Refused or isinstance(error, SagaFlowError | CannotUndo)
        return self.hide(str(error) if plain else f"{type(error).__name__}: {error}".removesuffix(": "))

    async def call[T](self, hook: Callable[[Any], Awaitable[T]], argument: Any) -> T:
        """Run user code as this step, within the tool's deadline."""
        context, seconds = self.context, self.action.timeout
        token, context.dropped = current.frame.set(context), None
        try:
            value: Any = hook(argument)
            while True:  # `return api()`, with its `await` forgotten, means the same
                value = await (value if seconds is None else self._within_deadline(value, seconds))
                if type(value) is not CoroutineType:
                    break
            if type(value) in (list, tuple) and CoroutineType in map(type, value):
                context.dropped = _close_coroutines(value)
            if context.dropped is not None and self.action.kind != "read":
                raise UsageError(f"it called {context.dropped}() and never awaited it")
            return value  # type: ignore[no-any-return]
        except BaseException as error:
            in_callers_task = self.action.kind == "read" and not self.context.id
            if isinstance(error, Exception) or self.engine.is_interruption(error, cancellable=in_callers_task):
                self.engine.threads += self.context.in_thread
                raise
            raise RuntimeError(f"the tool raised {type(error).__name__}") from error
        finally:
            current.frame.reset(token)

    async def _within_deadline[T](self, work: Awaitable[T], seconds: float) -> T:
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task], timeout=seconds)
            if task.done():
                return task.result()
            if self.context.in_thread:  # a thread cannot be stopped, so its step stays in flight
                if self.on_overdue is not None:
                    self.on_overdue()
                return await task
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled() and task.exception() is None:
                return task.result()
            raise TimeoutError(f"no answer within {seconds:g} s")
        finally:
            task.cancel()

    async def read_state(self) -> State | None:
        if self.action.state is None:
            return None
        data = self.action.states.dump(await self.call(self.action.state, self.arguments), self.secrets)
        return State(data, self.pack(data))

    async def try_state(self) -> State | None:
        try:
            return await self.read_state()
        except Exception:
            return None

    async def stored_state(self, text: str | None) -> State | None:
        if text is None:
            return None
        self.secrets |= await secrets_in(self.engine, text)
        return State(await self.engine.value(text), text)

    async def take_before(self) -> None:
        """Read `state` ahead of the write. Without it no undo could be trusted, so nothing runs."""
        self.cannot_undo = None
        try:
            self.set_before(await self.read_state())
        except CannotUndo as error:
            self.set_before(None)
            self.cannot_undo = self.describe(error)
        except Exception as error:
            raise self.hook_failed("state", error) from error

    async def ask[T](self, option: str, hook: Hook[T] | None) -> T | None:
        """The answer of a hook that runs before the step does. If it fails, the step does not run."""
        try:
            return None if hook is None else await self.call(hook, self.arguments)
        except Exception as error:
            raise self.hook_failed(option, error) from error

    async def resource(self) -> str | None:
        found = await self.ask("resource", self.action.resource)
        if found is None:
            return None
        shown = self.hide(name := str(found), 200)
        return name if shown == name else f"{shown}#{self.engine.vault.hash(name)[:12]}"

    async def approval_needed(self) -> str | None:
        """Why a person must approve this call, if one must."""
        answer = await self.ask("approve", self.action.approve)
        if isinstance(answer, str) and answer:
            return self.hide(answer)
        if not answer:
            return None
        return "it cannot be undone" if self.action.kind == "irreversible" else "its tool asks for approval"

    async def preview(self) -> str | None:
        shown = await self.ask("preview", self.action.preview)
        if shown is not None and not isinstance(shown, str):
            shown = readable(masking.find_and_mask(shown, self.action.secret_fields, self.secrets)[0])
        return None if shown is None else self.hide(shown, _PREVIEW_CHARACTERS_MAX)

    def hook_failed(self, hook: str, error: Exception) -> SagaFlowError:
        if isinstance(error, SagaFlowError):
            return error
        why = self.describe(error)
        cause = why if self.action.is_refusal(error) else f"its `{hook}` hook failed ({why})"
        return SagaFlowError("refused", f"{self.action.name} did not run: {cause}. Nothing was changed.")


def _close_coroutines(values: Iterable[Any]) -> str:
    """Returns the name of one. Left open, they would be blamed on whichever step was running when they were freed."""
    coroutines = [one for one in values if type(one) is CoroutineType]
    for coroutine in coroutines:
        coroutine.close()
    return coroutines[0].__qualname__


def harmless_json(data: Any) -> str | None:
    """A value's JSON, if nothing in it even looks like a secret."""
    return None if masking.may_hold_secret(text := encode(data)) else text


async def secrets_in(engine: Engine, text: str | None) -> set[str]:
    """What was hidden when a value was stored, in this process or another, so that it stays hidden."""
    if text is None or stored.is_plain(text):
        return set()
    whole = await whole_text(engine.journal, text)
    if stored.is_plain(whole):
        return set()
    return set(masking.hidden_texts(stored.excerpt(whole), engine.vault.unpack(whole)))


async def pack_for(engine: Engine, step: Step, value: Any, secrets: Collection[str] = ()) -> str:
    """Pack what a person supplies for a step as its tool would, in a process that may not have the tool."""
    action = engine.actions.get(step.tool) if step.server == engine.server else None
    fields, known = set(action.secret_fields if action else ()), set(secrets)
    try:
        shown, whole = await engine.masked_value(step.args), await engine.value(step.args)
    except JournalError:
        raise
    except SagaFlowError:  # its key is lost, and a person must still be able to settle the step
        shown = whole = None
    fields.update(masking.hidden_fields(shown, whole))
    known.update(masking.hidden_texts(shown, whole))
    return engine.vault.pack(value, fields, known)


def _covers(now: dict[str, Any], recorded: dict[str, Any]) -> bool:
    """A later version of a tool may add a parameter with a default; it may not change what was recorded."""
    return canonical({name: now[name] for name in recorded if name in now}) == canonical(recorded)
