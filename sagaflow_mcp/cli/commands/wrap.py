"""`wrap`: guard a server that someone else wrote. `snapshot`: get back a file that the journal has kept."""

import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any
lazy import asyncio

import typer

from sagaflow_mcp.cli.common import JournalOption, fail, user_path, with_engine
from sagaflow_mcp.model.errors import SagaFlowError, UsageError
lazy from sagaflow_mcp.engine import snapshots
lazy from sagaflow_mcp.engine.core import Engine
lazy from sagaflow_mcp.journal.location import STARTED_FOR_WORK
lazy from sagaflow_mcp.proxy import serving
lazy from sagaflow_mcp.proxy.policy import SetupError
lazy from sagaflow_mcp.proxy.server import Proxy
lazy from sagaflow_mcp.proxy.setup import prepare

CommandArgument = Annotated[list[str] | None, typer.Argument(help="After --, the command that starts the server.")]
UrlOption = Annotated[str | None, typer.Option(help="An HTTP server to wrap, in place of a command.")]
HeaderOption = Annotated[
    list[str] | None, typer.Option(help="For --url, as 'Authorization: Bearer ${TOKEN}'. ${NAME} is a variable.")
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", "--policy", help="A TOML policy, which may also list the upstreams.")
]


def run_proxy[T](work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """A mistake in the setup ends the command with its message."""
    try:
        return asyncio.run(work())
    except (SetupError, UsageError, SagaFlowError) as error:
        fail(str(error))


def wrap(
    command: CommandArgument = None,
    url: UrlOption = None,
    header: HeaderOption = None,
    config: ConfigOption = None,
    name: Annotated[str | None, typer.Option(help="Its name in the journal. Default: made from the command.")] = None,
    journal: JournalOption = None,
    approve_in_client: Annotated[
        bool, typer.Option("--approve-in-client", help="Also ask for approval in the client, if it can be asked.")
    ] = False,
    http: Annotated[bool, typer.Option("--http", help="Serve over HTTP, not stdio.")] = False,
    host: Annotated[str, typer.Option(help="For --http.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="For --http.")] = 8000,
    auth: Annotated[
        Path | None,
        typer.Option(parser=user_path, metavar="FILE", help="For --http: a TOML file that says who may call."),
    ] = None,
    console: Annotated[bool, typer.Option(help="For --http: serve the approvers' console too.")] = True,
    stateless: Annotated[bool, typer.Option("--stateless", help="For --http: keep no sessions.")] = False,
) -> None:
    """Guard an existing MCP server: sagaflow-mcp wrap -- COMMAND..."""
    if not http and (auth or stateless or (host, port) != ("127.0.0.1", 8000)):
        fail("--host, --port, --auth and --stateless go with --http.")

    async def serve() -> None:
        setup = prepare(command or (), url=url, headers=header or (), policy=config, name=name)

        proxy = Proxy(setup, journal=journal, one_client=not http, approve_in_client=approve_in_client, auth_file=auth)
        # Started only to carry out a decision, it opens no port, and ends when its starter closes stdin.
        if http and not os.environ.get(STARTED_FOR_WORK):
            await serving.over_http(proxy, host=host, port=port, auth=auth, console=console, stateless_http=stateless)
        else:
            await serving.over_stdio(proxy)

    run_proxy(serve)


def snapshot(
    hash: Annotated[str, typer.Argument(help="A file's hash, as `show` prints it: file-...")],
    to: Annotated[Path, typer.Argument(parser=user_path, help="A new file to write it to.")],
    journal: JournalOption = None,
) -> None:
    """Write out a file as the journal kept it: before a step, or before an undo overwrote it."""

    async def read(engine: Engine) -> list[bytes] | None:
        await engine.unlock()
        return await snapshots.pieces_of(engine, hash)

    if (pieces := with_engine(journal, read)) is None:
        fail(f"The journal holds no file {hash!r}.")
    try:
        with open(to, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.writelines(pieces)
    except OSError as error:
        fail(f"{to} was not written: {error.strerror}.")


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(wrap)
    app.command()(snapshot)
