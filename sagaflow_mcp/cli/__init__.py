"""The command line. Each module in `commands` adds its own commands, and imports heavy things only when run."""

import io
import pkgutil
import sys
from importlib import import_module
from typing import Annotated
lazy from importlib.metadata import version

import typer

from sagaflow_mcp.cli import commands


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sagaflow-mcp {version('sagaflow-mcp')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """See what an agent did, approve what it asks, and take its work back."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_root)
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # records hold text that not every terminal can encode
    build_app()(prog_name="sagaflow-mcp")
