"""The transaction that decides a call: it runs, it waits for a person, or an earlier step answers it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sagaflow_mcp.engine import answers, intents, proposals, runs
from sagaflow_mcp.engine.core import not_found
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.later_steps import later_write
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import repeats
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.records import IN_FLIGHT, PENDING, WITHOUT_EFFECT, Key, Run, RunKind, Step
from sagaflow_mcp.model.repeats import Repeat, Verdict
from sagaflow_mcp.model.values import canonical


@dataclass(slots=True, kw_only=True)
class Options:
    run_id: str | None = None
    repeat_of: str | None = None
    key: str | None = None  # a model's, which does not get past the repeat table
    program_key: str | None = None  # a program's, which decides alone
    compare: bool = True  # false for a saga called from Python: only its keys make it a repeat
    parent_id: str | None = None
    replaying: bool = False  # it is meant to repeat its parent, so the saga's own key does not apply


class Claimed(NamedTuple):
    verdict: Verdict
    step: Step
    run: Run | None = None  # set when the step is new


class Claim:
    """One call's identity, and what it has seen of earlier calls while it waited."""

    def __init__(self, intent: intents.Intent, options: Options, business_key: Any) -> None:
        self.intent, self.options = intent, options
        work = self.work = intent.work
        action, vault = work.action, work.engine.vault
        scope = (work.engine.server, work.context.tenant)
        self.overlapped: set[str] = set()
        self.seen_up_to = 0  # the position of the latest identical step when it began to wait for a turn
        self.waited = False
        self._unused: set[str] = set()  # keys that this transaction has already found to lead nowhere
        given = options.program_key or options.key
        self.key = vault.hash("key", *scope, given) if given else None
        self.identity = self.digest = ""
        self.has_business_key = business_key is not None
        if given or options.compare or self.has_business_key:
            self.digest = work.digest()
        if business_key is not None:
            self.identity = vault.hash("business", *scope, action.name, canonical(business_key))
        elif options.compare:
            self.identity = work.identity(self.digest)

    def decide(self, tx: Transaction) -> Claimed:
        options, intent = self.options, self.intent
        self._unused.clear()
        run = self._saga_to_join(tx) if options.run_id is not None else None
        if options.repeat_of is not None:
            named = tx.read(queries.step(options.repeat_of))
            if named is None or named.tenant != self.work.context.tenant:
                raise not_found(options.repeat_of)
        verdict, earlier = self._by_key(tx) or self._by_identity(tx) or ("run", None)
        if earlier is not None and verdict not in ("run", "propose"):
            return Claimed(verdict, self._told(tx, verdict, earlier))
        if run is not None:  # looking at an overdue proposal expires it, which may have closed the saga
            run = self._saga_to_join(tx)
        if run is not None and (holder := tx.read(queries.held_up_by(run.id))):
            raise SagaFlowError(
                "in_progress",
                f"saga {run.id} takes no other write until a person decides {holder.tool} (step {holder.id}). "
                "This call did not run. Ask the user to decide, then send it again.",
                holder,
            )
        if earlier is not None:
            if verdict == "propose":
                intent.why_approve = f"it repeats step {earlier.id}, which is {earlier.status}"
            if options.repeat_of == earlier.id:
                intent.detail["repeat_of"] = earlier.id
        return self._add(tx, run)

    def _saga_to_join(self, tx: Transaction) -> Run:
        context, run_id = self.work.context, self.options.run_id or ""
        run = tx.read(queries.run(run_id))
        if run is None or (run.tenant, run.actor, run.server) != (
            context.tenant,
            context.actor,
            self.work.engine.server,
        ):
            raise not_found(run_id)
        if not run.is_open or run.phase != "open":
            raise runs.closed_error(run)
        if run.kind != "agent" or not self.work.engine.is_mine(run):
            why = "was not opened by saga_begin" if run.kind != "agent" else "belongs to another target"
            raise SagaFlowError("run_closed", f"run {run.id} {why}, so nothing can join it. Nothing was done.")
        return run

    def _holder(self, tx: Transaction, key_hash: str) -> tuple[Key, Step] | None:
        """The latest step under a key that counts: one that came to nothing hides no earlier one."""
        key = None if key_hash in self._unused else tx.read(queries.key(key_hash))
        step = tx.read(queries.step(key.step_id)) if key else None
        if key is None or step is None:
            self._unused.add(key_hash)
            return None
        if proposals.is_overdue(step, tx.now):
            step = proposals.expire(tx, step)
        while step.status in WITHOUT_EFFECT and (followed := step.detail.get("follows", {}).get(key_hash)):
            if key.digest == self.digest and (self._is_vetoed(tx, step) or self._shares_failure(step)):
                break
            if (earlier := tx.read(queries.step(followed))) is None:
                break
            step = earlier
        return key, step

    def _is_vetoed(self, tx: Transaction, step: Step) -> bool:
        return repeats.is_vetoed(Repeat(earlier=step, now=tx.now), self.work.engine.limits)

    def _overlaps(self, step: Step) -> bool:
        if step.status == "failed" and step.detail.get("interrupted"):
            return False  # a crash is no answer to share: this call is the retry that does it
        return step.id in self.overlapped or (self.waited and step.position > self.seen_up_to)

    def _shares_failure(self, step: Step) -> bool:
        return step.status == "failed" and self._overlaps(step)

    def _followed(self, tx: Transaction) -> dict[str, str]:
        """The steps that a new one takes its keys from, where they still count."""
        followed = {}
        for key_hash in filter(None, (self.identity, self.key)):
            if held := self._holder(tx, key_hash):
                key, step = held
                if key.digest == self.digest and (step.status not in WITHOUT_EFFECT or self._is_vetoed(tx, step)):
                    followed[key_hash] = step.id
        return followed

    def _repeat_under(self, tx: Transaction, key_hash: str | None) -> Repeat | None:
        held = self._holder(tx, key_hash) if key_hash else None
        if held is None:
            return None
        key, earlier = held
        if key.digest != self.digest:
            if earlier.status in WITHOUT_EFFECT:
                return None
            raise answers.key_conflict(earlier)
        return self._compare(tx, earlier)

    def _by_key(self, tx: Transaction) -> tuple[Verdict, Step] | None:
        if (repeat := self._repeat_under(tx, self.key)) is None:
            return None
        earlier = repeat.earlier
        # With the very same key, a program means "the same call" whatever saga is since closed.
        if repeat.other_run and self.options.run_id is None and tx.run(earlier.run_id).status == "completed":
            repeat.other_run = False
        verdict = repeats.by_key(repeat)
        if verdict is None and self.options.program_key and (earlier.status == "rejected" or repeat.named):
            verdict = repeats.by_identity(repeat, self.work.engine.limits)
        return None if verdict is None else (verdict, earlier)

    def _by_identity(self, tx: Transaction) -> tuple[Verdict, Step] | None:
        if self.options.program_key and not self.has_business_key:
            return None
        repeat = self._repeat_under(tx, self.identity)
        return None if repeat is None else (repeats.by_identity(repeat, self.work.engine.limits), repeat.earlier)

    def _compare(self, tx: Transaction, earlier: Step) -> Repeat:
        work, joined = self.work, self.options.run_id
        in_a_saga = earlier.kind != "saga" and tx.run(earlier.run_id).kind != "call"
        return Repeat(
            earlier=earlier,
            now=tx.now,
            named=self.options.repeat_of == earlier.id,
            overlapped=self._overlaps(earlier),
            other_run=joined != (earlier.run_id if in_a_saga else None),
            other_target=not work.engine.is_mine(earlier),
            business_key=self.has_business_key,
            idempotent=work.action.idempotent,
            state=self._state_against(tx, earlier) if work.action.state else None,
            written_since=work.action.state is None and _written_since(tx, earlier),
        )

    def _state_against(self, tx: Transaction, earlier: Step) -> Literal["as_left", "as_before", "moved"]:
        now = self.work.before
        if now is None or earlier.state_after is None:
            return "moved"
        if now.canonical == self._canonical(tx, earlier.state_after):
            return "as_left"
        return "as_before" if now.canonical == self._canonical(tx, earlier.state_before) else "moved"

    def _canonical(self, tx: Transaction, text: str | None) -> str | None:
        return None if text is None else canonical(self.work.engine.vault.unpack(tx.whole_text(text)))

    def _told(self, tx: Transaction, verdict: Verdict, earlier: Step) -> Step:
        if verdict == "share" and self.key:  # the new key now stands for that step too
            tx.put_key(Key(self.key, earlier.id, self.digest, 1))
            if not (run := tx.run(earlier.run_id)).is_open:  # a prune that is under way has not seen this key
                tx.update_run(run, touched_at=tx.now)
        has_outcome = earlier.status not in PENDING + IN_FLIGHT and earlier.status != "unknown"
        if earlier.told_at is None and has_outcome:
            return tx.move_step(earlier, earlier.status, told_at=tx.now)
        return earlier

    def _add(self, tx: Transaction, saga: Run | None) -> Claimed:
        work, engine, action = self.work, self.work.engine, self.work.action
        kind: RunKind = "call" if action.kind != "saga" else "durable" if action.durable else "inline"
        owner = engine.owner.id if kind == "inline" else None
        run = saga or engine.new_run(kind, action.name, work.context.tenant, work.context.actor, tx.now, owner)
        seq = 0 if action.kind == "saga" else run.steps + 1
        why = intents.why_hold(tx, self.intent, run, seq)
        if action.kind == "saga" and why:
            raise SagaFlowError(
                "rejected",
                f"{action.name} did not run, because {why}. A person must settle or undo that step first, "
                "or start the saga again from Python under a new key.",
            )
        expires_at = tx.now + engine.limits.proposal_lifetime if why else None
        if saga is not None:
            run = tx.update_run(saga, steps=seq, touched_at=tx.now)
        else:
            wake_at = tx.now if kind == "durable" else expires_at
            if wake_at or self.options.parent_id:
                run = run._replace(wake_at=wake_at, parent_id=self.options.parent_id)
            tx.add_run(run)
        self.intent.detail.pop("follows", None)
        if follows := self._followed(tx):
            self.intent.detail["follows"] = follows
        step = intents.add(tx, self.intent, run, seq, why)
        if self.identity:
            tx.put_key(Key(self.identity, step.id, self.digest, int(self.has_business_key)))
        if self.key:
            tx.put_key(Key(self.key, step.id, self.digest, 1))
        return Claimed("propose" if why else "run", step, run)


def _written_since(tx: Transaction, step: Step) -> bool:
    """A write in flight counts too: its process may have died just after the effect."""
    return tx.read(queries.last_write(step)) != step.id or bool(tx.read(later_write(step, in_flight=True)))
