"""copy: move a SQLite journal to PostgreSQL."""

from typing import Annotated

import typer

from sagaflow_mcp.cli.common import BAD_USAGE, fail, insist, say, with_engine
lazy from sagaflow_mcp.engine import intents, takeover
lazy from sagaflow_mcp.engine.core import Engine
lazy from sagaflow_mcp.journal.driver import SharedDriver
lazy from sagaflow_mcp.journal.journal import Journal
lazy from sagaflow_mcp.journal.location import driver_for
lazy from sagaflow_mcp.journal.postgres import copying
lazy from sagaflow_mcp.journal.postgres.driver import PostgresDriver
lazy from sagaflow_mcp.journal.sqlite import SqliteDriver


def copy(
    source: Annotated[str, typer.Argument(help="The SQLite journal's file.")],
    target: Annotated[str, typer.Argument(help="The postgresql:// URL of an empty journal.")],
) -> None:
    """Move a SQLite journal to PostgreSQL whole, and pause the old one."""

    async def move(engine: Engine) -> None:
        old, new = engine.journal.driver, driver_for(target)
        if not (isinstance(old, SqliteDriver) and old.path and isinstance(new, SharedDriver)):
            fail("SOURCE must be a SQLite journal's file, and TARGET a postgresql:// URL.", BAD_USAGE)
        assert isinstance(new, PostgresDriver)
        insist(f"Copy {old.place} to {new.place}, and pause all writes on the old journal?")
        await takeover.reap(engine)  # only this machine can tell that a server of the old journal is dead
        journal = Journal(new)
        await journal.open()
        try:
            # Left running, the old journal would carry out the same approvals a second time.
            counts = copying.copy(old, new, mark=(intents.PAUSED, f"a copy to {new.place}"))
            say(f"Copied {counts['saga_run']:,} runs and {counts['saga_step']:,} steps to {new.place}.")
            say(f"{old.place} is now paused. Do not start a server on it again.")
            if old.key_path and old.key_path.exists():
                say(f"Give every replica the contents of {old.key_path} as SAGAFLOW_KEY.")
            await journal.index()
        finally:
            await journal.close()

    with_engine(source, move)


def register(app: typer.Typer) -> None:
    app.command()(copy)
