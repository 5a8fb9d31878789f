"""What `doctor` looks at: the journal, the clients' files, and each guarded server in them."""

import asyncio
import os
import shutil
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from sagaflow_mcp.cli import loading
from sagaflow_mcp.cli.clients import guarding
from sagaflow_mcp.cli.clients.files import ConfigError, ConfigFile, Entry
from sagaflow_mcp.cli.clients.probing import probe
from sagaflow_mcp.cli.printing import count
from sagaflow_mcp.engine import history, intents, vault
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.journal import queries, upkeep
from sagaflow_mcp.journal.location import driver_for
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.model.errors import SagaFlowError, UsageError

_FREE_BYTES_MIN = 100 * 1024 * 1024
_COUNTED_MAX = 1000


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    what: str
    mend: str = ""


def of_journal(location: str | None) -> list[Finding]:
    found: list[Finding] = []

    async def look() -> None:
        driver = driver_for(location)
        path = driver.path if isinstance(driver, SqliteDriver) else None
        if path is not None and not path.exists():
            folder = next(parent for parent in path.parents if parent.exists())
            if folder.is_dir() and os.access(folder, os.W_OK):
                return found.append(Finding("ok", f"There is no journal at {path} yet. The first server makes it."))
            return found.append(Finding("problem", f"No journal can be made at {path}.", "Choose another path."))
        engine = Engine(driver, Config())
        try:
            await engine.open()
            found.extend(_of_file(path, driver.key_path, upkeep.damage(driver)) if path else ())
            if await engine.journal.read(queries.setting(vault.KEY_CHECK)):
                await engine.unlock()
            await engine.journal.write(lambda tx: tx.put_setting("checked", None))
            found.append(Finding("ok", f"The journal at {driver.place} can be read and written, and has its key."))
            found.extend(await _of_work(engine))
        finally:
            await engine.close()

    try:
        asyncio.run(look())
    except (SagaFlowError, UsageError) as error:
        found.append(Finding("problem", error.message if isinstance(error, SagaFlowError) else str(error)))
    return found


def _of_file(path: Path, key_path: Path | None, damage: list[str]) -> Iterator[Finding]:
    if damage:
        mend = "Restore a backup, or move it aside to start a new one."
        yield Finding("problem", f"The journal at {path} is damaged: {' '.join(damage)}", mend)
    for file in filter(None, (path, key_path)):
        if os.name == "posix" and file.exists() and file.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            yield Finding("note", f"Other users can open {file}.", f"Run chmod 600 {file}")
    if shutil.disk_usage(path.parent).free < _FREE_BYTES_MIN:
        yield Finding("problem", "The journal's disk is nearly full.", "Free some space: a full disk stops all writes.")


async def _of_work(engine: Engine) -> list[Finding]:
    found, read = [], engine.journal.read
    if by := await read(queries.setting(intents.PAUSED)):
        found.append(Finding("note", f"{by} paused all writes.", "Run sagaflow-mcp resume"))
    steps, runs = await history.needing_a_person(engine)
    if steps or runs:
        waiting = count(len(steps) + len(runs), "item")
        found.append(Finding("note", f"A person is needed for {waiting}.", "Run sagaflow-mcp pending"))
    live = Counter(owner.server for owner in await read(queries.owners()))
    for server in dict.fromkeys(row.server for row in await read(queries.targets())):
        due = await read(queries.due_runs(server, None, engine.clock.now(), _COUNTED_MAX))
        if live[server]:
            found.append(Finding("ok", f"Server {server} is running."))
        elif due:
            what = f"Server {server} is not running, and has {count(len(due), 'run')} waiting."
            found.append(Finding("note", what, "Start it, or open its client."))
    return found


def of_config(file: ConfigFile, journal: str) -> Iterator[Finding]:
    try:
        entries = file.entries()
    except ConfigError as error:
        yield Finding("problem", str(error), "Mend that line, or restore a .bak file from beside it.")
        return
    yield Finding("ok", f"{file.path} has {count(len(entries), 'server')} for {file.client}.")
    for entry in entries:
        yield from _of_server(file, entry, journal)


def _missing(entry: Entry, program: str) -> bool:
    program = entry.expand(program)
    if os.path.dirname(program):
        return not shutil.which(entry.cwd / program)
    return "${" not in program and not shutil.which(program, path=entry.environment.get("PATH"))


def _of_server(file: ConfigFile, entry: Entry, journal: str) -> Iterator[Finding]:
    name, how = f"{entry.name} in {file.client}", guarding.guarded(entry)
    install = f"sagaflow-mcp install --client {file.client}"
    served = entry.expand(how.served) if how and how.served else None
    if entry.command and _missing(entry, entry.command[0]):
        mend = f"Run {install}" if how and how.installed else f"Install it, or give its full path in {file.path}"
        yield Finding("problem", f"{name} runs {entry.command[0]}, which is not there.", mend)
    elif how is None:
        yield Finding("note", f"{name} is not run through sagaflow-mcp.", f"To guard it, run {install}")
    elif how.upstream and _missing(entry, how.upstream[0]):
        mend = f"Install it, or give its full path in {file.path}"
        yield Finding("problem", f"{name} wraps {how.upstream[0]}, which is not there.", mend)
    elif served and not loading.split(served)[0].is_file():
        mend = f"Run sagaflow-mcp uninstall --client {file.client}, then install the file from where it is now."
        yield Finding("problem", f"{name} serves {served}, which is not there.", mend)
    elif file.of_project:
        mend = f"If you trust it, run sagaflow-mcp doctor --client {file.client} --project"
        yield Finding("note", f"{name} came with this folder, so it was not started.", mend)
    elif isinstance(tools := probe(entry), str):
        yield Finding("problem", f"{name}: {tools}", f"Mend its command or its env in {file.path}")
    else:
        yield Finding("ok", f"{name} starts, and has {count(len(tools), 'tool')}.")
    own = how and (how.option("--journal") or entry.environment.get("SAGAFLOW_JOURNAL"))
    if own and own != journal:
        yield Finding("note", f"{name} keeps another journal.", "Give other commands the same --journal.")
