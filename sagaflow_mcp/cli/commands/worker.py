"""worker: do a flow's background work, and serve no client."""

import os
import signal
import sys
from contextlib import suppress
from typing import Annotated
lazy import asyncio

import typer

from sagaflow_mcp.cli.common import JournalOption, fail
from sagaflow_mcp.model.errors import SagaFlowError, UsageError
lazy from sagaflow_mcp.cli.loading import check_journal, load_flow
lazy from sagaflow_mcp.engine.temporal import ADDRESS_VARIABLE, checked_address, configured_address
lazy from sagaflow_mcp.engine.temporal.dispatcher import check_settings
lazy from sagaflow_mcp.flow import SagaFlow
lazy from sagaflow_mcp.journal.location import driver_for


def worker(
    file: Annotated[str, typer.Argument(metavar="FILE.py[:flow]", help="The file, and which flow if it has several.")],
    temporal: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use Temporal. Default: SAGAFLOW_TEMPORAL, else do not.")
    ] = None,
    journal: JournalOption = None,
) -> None:
    """Run a file's durable sagas, approved steps and undos until stopped."""
    if journal:
        os.environ["SAGAFLOW_JOURNAL"] = journal
    try:
        if temporal:
            os.environ[ADDRESS_VARIABLE] = checked_address(temporal, "--temporal")
        address = configured_address()  # a mistake in these two is not the file's
        driver_for()
        flow = load_flow(file)
        if journal:
            check_journal(flow, file, journal)
        with suppress(KeyboardInterrupt):
            asyncio.run(_work(flow, address))
    except (SagaFlowError, UsageError) as error:
        fail(str(error))


async def _work(flow: SagaFlow, temporal: str | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def stop_gently(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait
        loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop_gently)
    if temporal:
        await check_settings(temporal)
    async with flow:
        await flow.engine.ready()  # a wrong URL or key ends the command now
        through = f", through Temporal at {temporal}" if temporal else ""
        print(f"Working for {flow.name} on {flow.engine.journal.driver.place}{through}.", file=sys.stderr, flush=True)
        await stop.wait()


def register(app: typer.Typer) -> None:
    app.command()(worker)
