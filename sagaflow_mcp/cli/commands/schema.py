"""`schema`: the journal's DDL, for people who run their own migration tool."""

from enum import StrEnum
from typing import Annotated

import typer

from sagaflow_mcp.cli.common import BAD_USAGE, fail
from sagaflow_mcp.model.errors import UsageError
lazy from sagaflow_mcp.journal.schema import migrations


class Dialect(StrEnum):
    SQLITE = "sqlite"
    POSTGRES = "postgres"


def register(app: typer.Typer) -> None:
    app.command()(schema)


def schema(
    table_prefix: Annotated[
        str,
        typer.Option("--table-prefix", "--prefix", envvar="SAGAFLOW_TABLE_PREFIX", help="What table names start with."),
    ] = "saga_",
    dialect: Annotated[Dialect, typer.Option(help="The database that it is for.")] = Dialect.SQLITE,
    since: Annotated[int, typer.Option(min=0, help="The version that the database has. Only later ones print.")] = 0,
) -> None:
    """Print the SQL that makes the journal's tables."""
    try:
        scripts = migrations(table_prefix, dialect)
    except UsageError as error:
        fail(str(error), BAD_USAGE)
    if since > len(scripts):
        fail(f"There is no version {since}: the latest is {len(scripts)}.", BAD_USAGE)
    for version, script in enumerate(scripts[since:], since + 1):
        print(f"-- sagaflow-mcp journal, version {version}\n{script}")
