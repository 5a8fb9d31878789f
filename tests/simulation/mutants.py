"""The engine's guards, each with the edit that removes it. The simulation must fail without any one of them."""

from typing import NamedTuple


class Mutant(NamedTuple):
    guard: str
    file: str
    old: str
    new: str

    def apply(self, source):
        if source.count(self.old) != 1:
            raise ValueError(f"{self.file} must hold {self.old!r} exactly once. Update the mutant {self.guard!r}.")
        return source.replace(self.old, self.new)


_BY_FILE = {
    "engine/calls.py": [
        ("a call's intent is synced", 'sync=action.kind != "saga" or action.durable', "sync=False"),
        ("a call outlives its caller", "engine.spawn(serving.serve())", "await serving.serve()"),
        ("a replay says so", "has_value=has_value, replayed=True", "has_value=has_value, replayed=False"),
    ],
    "engine/claims.py": [
        ("a call's identity is stored", "        if self.identity:\n", "        if False:\n"),
        ("a key is stored", "        if self.key:\n", "        if False:\n"),
        ("a closed saga takes no step", 'if not run.is_open or run.phase != "open":', "if False:"),
        ("a failed repeat frees nothing", "if follows := self._followed(tx):", "if follows := {}:"),
    ],
    "model/repeats.py": [
        ("an unknown call is not run again", '"propose" if repeat.named else "settle"', '"run"'),
        ("an unknown key is not run again", 'None if repeat.named else "settle"', "None"),
        ("a call in flight is waited for", '"started":\n        return "wait"', '"started":\n        return "run"'),
        ("a proposal is shared", 'PENDING:\n        return "share"', 'PENDING:\n        return "run"'),
        ("a doubtful repeat is not run", '"share"\n    return "possible_duplicate"', '"share"\n    return "run"'),
    ],
    "engine/intents.py": [
        ("an unsure intent is disowned", "disown(engine, self.step)", "pass"),
        ("approval is asked for", "why = intent.why_approve or (", "why = None or ("),
    ],
    "engine/effects.py": [
        ("an error is not a refusal", "return work.action.is_refusal(error)", "return True"),
        ("a later refusal clears no doubt", "in_doubt = in_doubt or not refused", "in_doubt = not refused"),
        ("only what is safe is retried", "if not in_doubt or key_is_honoured(work, step):", "if True:"),
        ("providers forget keys", "<= work.engine.limits.provider_key_window", "<= 1e9"),
        ("a failed check settles nothing", "if work.action.is_refusal(error) and", "if True and"),
        ("an outcome is kept until written", "write(write, keep=True,", "write(write,"),
        ("an outcome is synced", "write(write, keep=True,", "write(write, keep=True, sync=False,"),
    ],
    "engine/settling.py": [
        ("settling overwrites no edit", "work.action.idempotent and unmoved", "work.action.idempotent"),
        ("settling needs a key", "return effects.key_is_honoured(work, step) or", "return True or"),
        ("settling keeps the doubt", "step, in_doubt=in_doubt)", "step)"),
        ("an unsure settling is disowned", "intents.disown(engine, claimed, earlier=step)", "pass"),
    ],
    "engine/takeover.py": [
        ("only the dead are taken over", "owners.is_gone(owner)", "owner.id != engine.owner.id"),
        ("a dead process's step is unknown", 'tx.move_step(step, "unknown",', 'tx.move_step(step, "failed",'),
        ("a dead process's undo is in doubt", '= "interrupted", f', '= "refused", f'),
        ("a dead process's runs are handed on", "        _hand_on(tx, run, attempts)", "        pass"),
    ],
    "engine/proposals.py": [
        ("an unsure approval is disowned", "intents.disown(work.engine, started)", "pass"),
        ("an approval is spent on disk", "journal.write(start)", "journal.write(start, sync=False)"),
    ],
    "engine/runs.py": [
        ("irreversible steps go last", '(run.kind == "call" or step.kind == "step")', "True"),
        ("only approved steps run", 'all(step.status == "approved" for step in steps)', "steps[0].status in PENDING"),
        ("a run has one driver", "run.owner not in (None, engine.owner.id) or not can", "not can"),
        ("a dead inline saga is unwound", 'if run.kind == "inline" and run.phase == "open":', "if False:"),
    ],
    "engine/closing.py": [
        ("an unknown call stays open", 'run.kind == "call" and step.status != "unknown"', 'run.kind == "call"'),
        ("a step being settled closes no run", " or step.status in IN_FLIGHT:", ":"),
        ("a run's ending has its event", 'add_event(tx, run, f"{run.id}:{status}", f"saga.{status}", ending)', "pass"),
        ("unwinding withdraws proposals", 'withdraw(tx, run, f"its run is being undone: {cause}")', "pass"),
        ("a saga's call mirrors what stands", "if any(step.stands for step in writes):", "if False:"),
    ],
    "engine/unwinding.py": [
        ("undos go in reverse", "step.start_order, reverse=True", "step.start_order"),
        ("what stands fails the run", '"failed" if standing else status', "status"),
    ],
    "engine/undoing.py": [
        ("an undo's intent is synced", 'self._save("undoing", sync=True)', 'self._save("undoing", sync=False)'),
        ("an undo overwrites no edit", "if action.state is None or (now is not None and", "if True or (now and"),
        ("an undo in doubt is not repeated", "if step.undo_in_doubt and not (", "if False and not ("),
        ("only a safe undo is retried", "(action.undo_retry_safe or not in_doubt) and", "True and"),
        ("an undo's error is not a refusal", "refused, said = action.is_refusal(error),", "refused, said = True,"),
        (
            "an undo takes back only its own claim",
            ' and latest.owner == owner and latest.detail["undo"]["run_id"] == run.id',
            "",
        ),
    ],
    "engine/turns.py": [
        ("processes take turns", "            await self._take(turn, patience)", "            pass"),
        ("an unsure turn is given up", "if locked:  # a commit", "if False:  # a commit"),
    ],
    "engine/body.py": [
        ("a saga step's intent is synced", "self._add, slot, intent))", "self._add, slot, intent), sync=False)"),
        ("a stopped saga takes no step", "        self.require_forward(tx)\n", ""),
    ],
    "engine/agent_sagas.py": [
        ("a commit's settling outlives its caller", "asyncio.shield(engine.spawn(", "(("),
    ],
}
MUTANTS = [Mutant(guard, file, old, new) for file, rows in _BY_FILE.items() for guard, old, new in rows]
