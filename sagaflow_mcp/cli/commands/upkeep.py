"""pause, resume, accept-key, prune and backup: looking after the journal."""

import os
from pathlib import Path
from typing import Annotated

import typer

from sagaflow_mcp.cli.common import BAD_USAGE, JournalOption, fail, insist, need_terminal, say, user_path, with_engine
from sagaflow_mcp.model.errors import JournalError
lazy from sagaflow_mcp.cli.printing import count
lazy from sagaflow_mcp.engine import decisions, intents
lazy from sagaflow_mcp.engine.core import Engine, os_user
lazy from sagaflow_mcp.engine.history import bring_up_to_date
lazy from sagaflow_mcp.engine.vault import KEY_VARIABLE
lazy from sagaflow_mcp.journal import pruning, queries, upkeep
lazy from sagaflow_mcp.model.search import moment


def pause(journal: JournalOption = None) -> None:
    """Stop new writes in every server on the journal."""
    with_engine(journal, lambda engine: decisions.set_paused(engine, os_user()))
    say("Paused. Reads and undo go on. sagaflow-mcp resume lets writes go on too.")


def resume(journal: JournalOption = None) -> None:
    """Let writes go on after a pause."""
    need_terminal()

    async def work(engine: Engine) -> None:
        by = await engine.journal.read(queries.setting(intents.PAUSED))
        if by is None:
            return say("Writes are not paused.")
        insist(f"{by} paused all writes. Let them go on, approved ones included?")
        await decisions.set_paused(engine, None)
        say("Resumed.")

    with_engine(journal, work)


def accept_key(journal: JournalOption = None) -> None:
    """Go on with a new key after the journal's key was lost."""
    need_terminal()

    async def work(engine: Engine) -> None:
        try:
            await engine.unlock()
        except JournalError:
            say(f"The key in SAGAFLOW_KEY, else in {engine.journal.driver.key_path}, is not this journal's.")
        else:
            return say("The journal has its key. There is nothing to accept.")
        say("Restore the old key if you can. With a new one:")
        say("  a retry of an earlier call is not recognised, and runs again")
        say("  steps that hold a secret can no longer be run or undone")
        say("  earlier steps count as another target's, and take --force")
        insist("Go on with a new key?")
        await engine.unlock(accept_new_key=True)
        say("Accepted. Restart any server that is running.")

    with_engine(journal, work)


def prune(
    older_than: Annotated[
        str, typer.Option("--older-than", "--before", metavar="TIME", help="An age such as 90d, or a date.")
    ] = "90d",
    preview: Annotated[bool, typer.Option("--preview", help="Only count.")] = False,
    journal: JournalOption = None,
) -> None:
    """Delete old, settled runs from the journal."""
    if not preview:
        need_terminal()

    async def work(engine: Engine) -> None:
        now = engine.clock.now()
        before = moment(older_than, now)
        if before > now:
            fail(f"{older_than} is in the future.", BAD_USAGE)
        await bring_up_to_date(engine)
        found = await pruning.prunable(engine.journal, before)
        what = f"{count(found.runs, 'run')} and {count(found.steps, 'step')}"
        say(f"{what} can be deleted. What is unsettled, or holds a lasting key, is kept.")
        if preview or not (found.runs or found.steps):
            return
        if now - before < engine.limits.duplicate_window:
            say("Some may be recent enough to be retried, and a retry of a deleted step runs again.", "yellow")
        insist("Delete them for good? They can then be neither found nor undone.")
        gone = await pruning.prune(engine.journal, before)
        say(f"Deleted {count(gone.runs, 'run')} and {count(gone.steps, 'step')}.")

    with_engine(journal, work)


def backup(
    file: Annotated[Path, typer.Argument(parser=user_path, help="A new file.")],
    with_key: Annotated[bool, typer.Option("--with-key", help="Also copy the key, to FILE.key.")] = False,
    journal: JournalOption = None,
) -> None:
    """Copy the journal to a file, while servers keep running."""

    async def work(engine: Engine) -> None:
        driver = engine.journal.driver
        in_variable = bool(os.environ.get(KEY_VARIABLE))
        if with_key and in_variable:
            fail(f"The key is in {KEY_VARIABLE}, not in a file. Keep its value, and leave out --with-key.", BAD_USAGE)
        upkeep.backup(driver, file, with_key=with_key)
        say(f"Backed up {driver.place} to {file}.")
        if with_key:
            say(f"Its key is in {file}.key. Whoever has both files can read the journal's secrets.")
        else:
            where = KEY_VARIABLE if in_variable else driver.key_path
            say(f"The key is not in the backup. Keep a copy of {where} somewhere safe: a restored journal needs it.")

    with_engine(journal, work)


def register(app: typer.Typer) -> None:
    for command in (pause, resume, accept_key, prune, backup):
        app.command()(command)
