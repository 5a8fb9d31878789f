"""What commands share: options, output, an engine without tools, and the one way to ask a person."""

import atexit
import gc
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn
lazy import asyncio

import typer

from sagaflow_mcp.model import typed_json
from sagaflow_mcp.model.display import visible
from sagaflow_mcp.model.errors import SagaFlowError, UsageError
lazy from sagaflow_mcp.engine.core import Config, Engine
lazy from sagaflow_mcp.journal.location import driver_for
lazy from sagaflow_mcp.journal.sqlite import SqliteDriver

NOT_DONE, BAD_USAGE, QUEUED = 1, 2, 3

JournalOption = Annotated[
    str | None, typer.Option("--journal", help="The journal. Default: SAGAFLOW_JOURNAL, else your own.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SinceOption = Annotated[str | None, typer.Option(help="From this time: 30m, 2h, 7d, or a date.", metavar="TIME")]
UntilOption = Annotated[str | None, typer.Option(help="Up to this time.", metavar="TIME")]
ToolOption = Annotated[str | None, typer.Option(help="Only this tool.")]
ServerOption = Annotated[str | None, typer.Option(help="Only this server.")]
ActorOption = Annotated[str | None, typer.Option(help="Only this actor.")]
TenantOption = Annotated[str | None, typer.Option(help="Only this tenant.")]


def user_path(text: str) -> Path:
    """Not every shell expands `~`, and none does after `=`."""
    return Path(os.path.expanduser(text))


def styled(text: str, colour: str | None = None, *, bold: bool = False) -> str:
    """One line of any text, made safe for a terminal."""
    text = visible(text, keep="\t")
    plain = os.environ.get("NO_COLOR") or not (colour or bold)
    return text if plain else typer.style(text, fg=colour, bold=bold or None)


def say(line: str = "", colour: str | None = None, *, bold: bool = False) -> None:
    typer.echo(styled(line, colour, bold=bold))


def print_json(value: Any, *, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent), flush=True)


def fail(message: str, status: int = NOT_DONE) -> NoReturn:
    print(visible(message, keep="\n"), file=sys.stderr)
    raise typer.Exit(status)


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()


def need_terminal() -> None:
    if not has_terminal():
        fail("This needs a person at an interactive terminal. Nothing was changed. Scripts use the Python API.")


def confirm(question: str) -> bool:
    """No flag skips this, so that an agent with a shell cannot decide by accident."""
    need_terminal()
    # Inside asyncio.run, Ctrl-C would only be noted, and the question would stay open.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return input(f"{visible(question)} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError, KeyboardInterrupt:
        print()
        return False
    finally:
        signal.signal(signal.SIGINT, handler)


def insist(question: str) -> None:
    if not confirm(question):
        fail("Nothing was changed.")


def parse_json(text: str, what: str, parse: Callable[[str, str], Any] = typed_json.parse) -> Any:
    try:
        return parse(text, what)
    except SagaFlowError as error:
        fail(error.message, BAD_USAGE)


def with_engine[T](journal: str | None, work: Callable[[Engine], Awaitable[T]], *, create: bool = False) -> T:
    """Run `work` on an open journal. A coded error ends the command with its message."""

    async def run() -> T:
        driver = driver_for(journal)
        if journal and not create and isinstance(driver, SqliteDriver) and driver.path and not driver.path.exists():
            fail(f"There is no journal at {driver.place}.")
        engine = Engine(driver, Config())
        try:
            await engine.open()
            return await work(engine)
        finally:
            await engine.close()

    atexit.register(gc.freeze)  # or Python's last collections, of typer's and pydantic's classes, take a sixth of `log`
    try:
        return asyncio.run(run())
    except (SagaFlowError, UsageError) as error:
        fail(str(error))
