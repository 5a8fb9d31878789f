"""The server that gets killed. Each tool comes as `plain`, `checked` (it has `check`) and `keyed` (`retry_safe`)."""

from sagaflow_mcp import Observer, Refused, SagaFlow, current_step


class Points(Observer):
    """Makes a named point of the moment after each commit."""

    def __init__(self, ledger):
        self.ledger = ledger

    def on_step(self, step):
        if step.is_write:
            self.ledger.point(f"step-{step.status}")

    def on_run(self, run):
        if run.kind != "call" or not run.is_open:
            self.ledger.point(f"run-{run.phase if run.is_open else 'closed'}")


def build(journal, ledger):
    flow = SagaFlow("desk", journal=journal, observers=[Points(ledger)])
    for safety in ("plain", "checked", "keyed"):
        _add_tools(flow, ledger, safety)

    def take_out(step_id: str) -> None:
        ledger.apply("reversal", step_id, current_step().args["item"], honours_key=False)

    def stock() -> int:
        return len(ledger.lines("effect")) - len(ledger.lines("reversal"))

    @flow.step(undo=take_out, state=stock)
    def pay_stateful(item: str) -> str:
        return ledger.apply("effect", current_step().id, item, honours_key=False)

    return flow


def _add_tools(flow, ledger, safety):
    def act(item: str) -> str:
        return ledger.apply("effect", current_step().idempotency_key, item, honours_key=safety == "keyed")

    async def refund(step_id: str) -> None:
        ledger.apply("reversal", step_id, current_step().args["item"], honours_key=safety != "plain")

    def check() -> str:
        if not ledger.has("effect", current_step().id):
            raise Refused("the provider never saw it")
        return current_step().id

    options = {"plain": {}, "checked": {"check": check}, "keyed": {"retry_safe": True}}[safety]
    pay = flow.step(undo=refund, name=f"pay_{safety}", undo_retry_safe=safety != "plain", **options)(act)
    flow.irreversible(name=f"send_{safety}", **options)(act)

    async def order(fail: bool) -> str:
        await pay("first")
        await pay("second")
        if fail:
            raise Refused("out of stock")
        return "ordered"

    flow.saga(name=f"inline_{safety}")(order)
    flow.saga(name=f"durable_{safety}", durable=True)(order)
