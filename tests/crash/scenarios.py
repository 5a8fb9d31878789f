"""What a client does while its server is killed. After the restart it does the same again, as agents do."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple


class Scenario(NamedTuple):
    script: Callable  # given the trial; `trial.arm()` marks where the kill may begin to land
    goal: list[str]  # the items that stand once it has finished
    safe: bool  # its tools let the work finish with no person
    server: str = "desk"


def call(tool, trial):
    trial.arm()
    trial.call(tool, item="one")


def approval(tool, trial):
    trial.arm()
    receipt = trial.call(tool, item="one")
    if receipt["status"] == "proposed":
        trial.approve(receipt["step_id"])


def undo(tool, trial):
    receipt = trial.call(tool, item="one")
    trial.arm()
    trial.call("saga_undo", ids=[receipt["step_id"]])


def saga(tool, fail, trial):
    trial.arm()
    trial.call(tool, fail=fail)


SCENARIOS = {"undo/stateful": Scenario(partial(undo, "pay_stateful"), [], True)}
for safety in ("plain", "checked", "keyed"):
    safe = safety != "plain"
    SCENARIOS[f"call/{safety}"] = Scenario(partial(call, f"pay_{safety}"), ["one"], safe)
    SCENARIOS[f"approval/{safety}"] = Scenario(partial(approval, f"send_{safety}"), ["one"], safe)
    for kind in ("inline", "durable"):
        tool = f"{kind}_{safety}"
        SCENARIOS[f"{kind}/{safety}"] = Scenario(partial(saga, tool, False), ["first", "second"], safe)
        if safety != "checked":  # an undo has no `check`
            SCENARIOS[f"{kind}-unwinding/{safety}"] = Scenario(partial(saga, tool, True), [], safe)
    if safety != "checked":
        SCENARIOS[f"undo/{safety}"] = Scenario(partial(undo, f"pay_{safety}"), [], safe)

# Through the proxy, a write is `checked` by its rule's `state` and `happened`.
SCENARIOS |= {
    "proxy-call/plain": Scenario(partial(call, "pay_plain"), ["one"], False, "proxy"),
    "proxy-call/checked": Scenario(partial(call, "pay_checked"), ["one"], True, "proxy"),
    "proxy-approval/plain": Scenario(partial(approval, "send_plain"), ["one"], False, "proxy"),
    "proxy-undo/plain": Scenario(partial(undo, "pay_plain"), [], False, "proxy"),
    "proxy-undo/stateful": Scenario(partial(undo, "pay_checked"), [], True, "proxy"),
}
