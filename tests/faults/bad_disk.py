"""Storage faults that the system itself produces. Each runs in a process of its own, as they are process-wide.

python -m tests.faults.bad_disk SCENARIO FOLDER
"""

import asyncio
import ctypes
import os
import resource
import shutil
import sys
from pathlib import Path

import pytest

from sagaflow_mcp import SagaFlowError
from tests.faults.support import Desk, assert_sound, eventually


def room(size=None):
    """No file may be written past this size."""
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard if size is None else size, hard))


def obey_file_modes():
    if os.geteuid() == 0:  # root ignores them until it gives up its capabilities
        header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, nothing) == 0


async def refused(call, saying):
    with pytest.raises(SagaFlowError, match=saying) as raised:
        await call
    assert raised.value.code == "not_recorded"


async def answers_but_does_not_write(desk, saying):
    """Of a journal in which invoice 4021 was charged."""
    effects = list(desk.ledger)
    await refused(desk.charge(2), saying)
    await refused(desk.flow.call("send", {"to": "ops"}), saying)
    await refused(desk.flow.call("saga_begin", {"goal": "more"}), saying)
    [step] = (await desk.flow.call("saga_history", {"query": "what about invoices 4021?"})).value["steps"]
    await refused(desk.flow.undo(step["step_id"]), saying)
    assert (await desk.flow.inspect(step["step_id"]))["result"] == 4021
    assert await desk.statuses() == await desk.statuses(tool="charge") == ["completed"]
    assert await desk.statuses("invoice 4022") == []
    assert (await desk.flow.call("balance")).value == len(effects)
    assert desk.ledger == effects


async def works_again(desk):
    assert (await desk.charge(4021))["replayed"]
    await desk.charge(2)
    assert desk.ledger == [("charge", 4021), ("charge", 2)]
    assert await desk.statuses("invoice") == ["completed", "completed"]


async def used_journal(path):
    desk = Desk(path)
    async with desk.flow:
        await desk.charge(4021)
    return Desk(path, desk.ledger)


async def crashed_journal(path):
    """As a killed process leaves it: the last records are only in the WAL."""
    desk = Desk(path.parent / "live" / path.name)
    async with desk.flow:
        await desk.charge(4021)
        shutil.copytree(path.parent / "live", path.parent, dirs_exist_ok=True)
    return Desk(path, desk.ledger)


async def full_while_running(path):
    desk = Desk(path)
    async with desk.flow:
        await desk.charge(4021)
        room(0)
        await answers_but_does_not_write(desk, "free space")
        room()
        await works_again(desk)


async def full_at_the_start(path, make=used_journal):
    desk = await make(path)
    room(0)
    async with desk.flow:
        await answers_but_does_not_write(desk, "free space")
        room()
        await works_again(desk)


async def full_after_a_crash(path):
    await full_at_the_start(path, crashed_journal)


async def full_while_creating(path):
    for size in (0, 20, 5000, 40_000, 70_000):
        desk = Desk(path.with_name(f"{size}.db"))
        room(size)
        async with desk.flow:
            await refused(desk.charge(4021), str(size))
            assert desk.ledger == []
            room()
            await desk.charge(4021)
            await works_again(desk)
        assert_sound(path.with_name(f"{size}.db"))
    await used_journal(path)


async def full_after_the_effect(path):
    desk = Desk(path, wait=0.3)
    async with desk.flow:
        desk.during_effect = lambda: room(0)
        with pytest.raises(SagaFlowError, match="was run, but the journal cannot be written") as raised:
            await desk.charge(4021)
        assert raised.value.code == "outcome_unknown"
        await refused(desk.charge(4021), "did not run")
        assert await desk.statuses() == ["started"]
        desk.during_effect = lambda: None
        room()
        await eventually(lambda: has(desk, ["completed"]))
        await works_again(desk)


async def full_after_an_undo(path):
    desk = Desk(path, wait=0.3)
    async with desk.flow:
        step_id = (await desk.charge(4021))["step_id"]
        desk.during_effect = lambda: room(0)
        asked = asyncio.ensure_future(desk.flow.undo(step_id))
        await eventually(lambda: len(desk.ledger) == 2)
        await asyncio.wait([asked])
        assert asked.exception() or asked.result()["undone"] == []
        room()
        await eventually(lambda: has(desk, ["undone"]))
        assert (await desk.flow.undo(step_id))["standing"] == []
    assert desk.ledger == [("charge", 4021), ("refund", 4021)]


async def filling_up(path):
    """The disk runs out at many points of many calls. Each effect ends up recorded, and none is doubled."""
    desk = Desk(path, wait=0.05)
    async with desk.flow:
        codes = set()
        for invoice in range(24):
            room(Path(f"{path}-wal").stat().st_size + invoice * 4000)
            try:
                codes.add((await desk.charge(invoice))["status"])
            except SagaFlowError as error:
                codes.add(error.code)
                assert (("charge", invoice) in desk.ledger) == (error.code == "outcome_unknown")
            room()
            await desk.flow.engine.journal.write(lambda tx: None)  # whatever was kept goes first
            await desk.charge(invoice)
        assert codes == {"not_recorded", "outcome_unknown", "completed"}
        assert desk.ledger == [("charge", invoice) for invoice in range(24)]
        assert await desk.statuses(limit=100) == ["completed"] * 24


async def read_only(path, make=used_journal, files="journal.db", folder_mode=0o700):
    desk = await make(path)
    locked = [file for file in path.parent.glob(files) if file.is_file()]
    for file in locked:
        file.chmod(0o400)
    path.parent.chmod(folder_mode)
    async with desk.flow:
        await answers_but_does_not_write(desk, "access")
        path.parent.chmod(0o700)
        for file in locked:
            file.chmod(0o600)
        await works_again(desk)


async def read_only_folder(path):
    await read_only(path, files="none", folder_mode=0o500)


async def read_only_after_a_crash(path):
    await read_only(path, crashed_journal, "journal.db*", 0o500)


async def has(desk, statuses):
    return await desk.statuses() == statuses


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    obey_file_modes()
    journal = Path(sys.argv[2]) / "journal.db"
    asyncio.run(globals()[sys.argv[1]](journal))
    assert_sound(journal)
