"""`policy draft` and `policy check`. Both start the upstreams to list their tools, and call none."""

from pathlib import Path

import typer

from sagaflow_mcp.cli.commands.wrap import CommandArgument, ConfigOption, HeaderOption, UrlOption, run_proxy
from sagaflow_mcp.cli.common import fail
lazy from sagaflow_mcp.proxy import checking, drafting, server, setup


def draft(command: CommandArgument = None, url: UrlOption = None, header: HeaderOption = None) -> None:
    """Print a commented starting policy: sagaflow-mcp policy draft -- COMMAND... > sagaflow.toml"""

    async def make() -> str:
        async with server.connected(setup.prepare(command or (), url=url, headers=header or ()), echo=False) as books:
            return drafting.draft(books[0])

    typer.echo(run_proxy(make).encode())  # TOML is UTF-8, whatever the terminal's encoding


def check(
    command: CommandArgument = None, url: UrlOption = None, header: HeaderOption = None, config: ConfigOption = None
) -> None:
    """Show how each tool will be treated, and check the policy against the upstream's schemas."""
    words = list(command or ())
    if config is None and words and words[0].endswith(".toml"):
        config, words = Path(words[0]), words[1:]

    async def report() -> tuple[str, list[str]]:
        prepared = setup.prepare(words, url=url, headers=header or (), policy=config)
        async with server.connected(prepared, echo=False) as books:
            return drafting.table(books), [one.text for one in checking.findings(prepared, books)]

    table, problems = run_proxy(report)
    typer.echo(table)
    if problems:
        fail("\n".join(problems))


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Write and check a wrapped server's policy.")
    group.command()(draft)
    group.command()(check)
    app.add_typer(group, name="policy")
