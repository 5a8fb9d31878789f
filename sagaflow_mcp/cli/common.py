"""What commands share: the journal option, an engine without tools, and the one way to ask a person."""

import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, NoReturn, TypeVar

import typer

if TYPE_CHECKING:
    from sagaflow_mcp.engine.core import Engine

T = TypeVar("T")
JournalOption = Annotated[
    str | None, typer.Option("--journal", help="The journal. Default: SAGAFLOW_JOURNAL, else your own.")
]


def fail(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)


def confirm(question: str) -> bool:
    """No flag skips this, so that an agent with a shell cannot decide by accident."""
    if not sys.stdin.isatty():
        fail("This needs a person at an interactive terminal. Scripts use the Python API.")
    return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")


def with_engine(journal: str | None, work: Callable[["Engine"], Awaitable[T]]) -> T:
    """Run `work` on an open journal. A coded error ends the command with its message."""
    import asyncio

    from sagaflow_mcp.engine.core import Config, Engine
    from sagaflow_mcp.journal.location import driver_for
    from sagaflow_mcp.model.errors import SagaFlowError

    async def run() -> T:
        engine = Engine(driver_for(journal), Config())
        try:
            await engine.open()
            return await work(engine)
        finally:
            await engine.close()

    try:
        return asyncio.run(run())
    except SagaFlowError as error:
        fail(str(error))
