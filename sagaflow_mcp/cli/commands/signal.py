"""`signal`: a person sends an event to a durable saga."""

from typing import Annotated

import typer

from sagaflow_mcp.cli.common import JournalOption, fail, insist, parse_json, say, with_engine
from sagaflow_mcp.model.display import visible
lazy from sagaflow_mcp.cli import finding
lazy from sagaflow_mcp.engine import decisions, runs
lazy from sagaflow_mcp.engine.core import Engine
lazy from sagaflow_mcp.journal import queries
lazy from sagaflow_mcp.model import masking
lazy from sagaflow_mcp.model.records import Run
lazy from sagaflow_mcp.model.values import readable


def register(app: typer.Typer) -> None:
    app.command()(signal)


def signal(
    run_id: Annotated[str, typer.Argument(help="The durable run. The start of its id is enough.")],
    name: Annotated[str, typer.Argument(help="The name that it gives to wait_for_event.")],
    payload: Annotated[str, typer.Argument(help="What wait_for_event returns, as JSON.")] = "null",
    journal: JournalOption = None,
) -> None:
    """Send an event to a durable saga. One that it is not yet waiting for is kept."""
    value = parse_json(payload, "The payload")

    async def describe(engine: Engine) -> tuple[Run, list[str]]:
        run = await finding.find(engine, run_id)
        if not isinstance(run, Run) or run.kind != "durable":
            fail(f"{run_id} is not the run of a durable saga, so it takes no events.")
        if not run.goes_forward:
            raise runs.closed_error(run)
        steps = await engine.journal.read(queries.unsettled_steps_of(run.id))
        return run, [step.name for step in steps if step.tool == "wait_for_event"]

    run, awaited = with_engine(journal, describe)
    say(f"{run.name} (run {run.id}, server {run.server}, tenant {run.tenant})", bold=True)
    say(f"  waiting for: {', '.join(awaited) or 'no event at present'}")
    say(f"  payload: {readable(masking.mask(value)[0])}")
    insist(f"Send the event {visible(name)}?")
    with_engine(journal, lambda engine: decisions.signal(engine, run.id, name, value))
    say(f"Sent. The run takes it when it waits for {name} and server {run.server} is running.")
