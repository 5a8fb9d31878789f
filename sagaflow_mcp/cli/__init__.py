"""The command line. Each module in `commands` adds its own commands, and imports heavy things only when run."""

import pkgutil
from importlib import import_module

import typer

from sagaflow_mcp.cli import commands


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="See what an agent did, approve what it asks, and take its work back.")(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    build_app()(prog_name="sagaflow-mcp")
