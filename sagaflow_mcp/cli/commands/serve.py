"""serve: run a file's flow as an MCP server."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from sagaflow_mcp.cli.common import BAD_USAGE, JournalOption, fail, user_path
from sagaflow_mcp.model.display import visible
from sagaflow_mcp.model.errors import SagaFlowError, UsageError
lazy from sagaflow_mcp.cli.loading import check_journal, load_flow
lazy from sagaflow_mcp.engine import temporal
lazy from sagaflow_mcp.flow import SagaFlow
lazy from sagaflow_mcp.journal.location import driver_for
lazy from sagaflow_mcp.journal.sqlite import SqliteDriver


def serve(
    file: Annotated[str, typer.Argument(metavar="FILE.py[:flow]", help="The file, and which flow if it has several.")],
    http: Annotated[bool, typer.Option("--http", help="Serve streamable HTTP at /mcp, not stdio.")] = False,
    host: Annotated[str | None, typer.Option(help="Implies --http. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Implies --http. Default: 8000.")] = None,
    auth: Annotated[
        Path | None, typer.Option(parser=user_path, metavar="FILE.toml", help="Who may call over HTTP.")
    ] = None,
    no_console: Annotated[bool, typer.Option("--no-console", help="Over HTTP, serve no console.")] = False,
    stateless: Annotated[bool, typer.Option("--stateless", help="Over HTTP, keep no sessions.")] = False,
    approve_in_client: Annotated[
        bool, typer.Option("--approve-in-client", help="Also ask for approval in the client.")
    ] = False,
    journal: JournalOption = None,
) -> None:
    """Run a file of decorated tools as an MCP server."""
    http = http or bool(host or port)
    if (auth or no_console or stateless) and not http:
        fail("--auth, --no-console and --stateless go with --http.", BAD_USAGE)
    if journal:
        os.environ["SAGAFLOW_JOURNAL"] = journal
    try:
        driver_for()  # a mistake in these two is not the file's
        temporal.configured_address()
        flow = load_flow(file)
        if journal:
            check_journal(flow, file, journal)
        _name_journal(flow)
        if approve_in_client:
            flow.guarded.gateway.approve_in_client = True
        if http:
            address = {"host": host or "127.0.0.1", "port": port or 8000}
            flow.run("streamable-http", **address, auth=auth, console=not no_console, stateless_http=stateless)
        else:
            flow.run()
    except (SagaFlowError, UsageError) as error:
        fail(str(error))


def _name_journal(flow: SagaFlow) -> None:
    """A mistyped path makes an empty journal, which knows no earlier call."""
    driver = flow.engine.journal.driver
    is_new = isinstance(driver, SqliteDriver) and not (driver.path and driver.path.exists())
    print(visible(f"Journal: {driver.place}{' (new)' if is_new else ''}"), file=sys.stderr)


def register(app: typer.Typer) -> None:
    app.command()(serve)
