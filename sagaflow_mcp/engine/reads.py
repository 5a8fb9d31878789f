"""Reads are recorded lightly: no result, no sync, a batch at a time."""

from contextlib import suppress
from typing import Any

from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.work import Work, harmless_json
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Step, StepStatus
from sagaflow_mcp.model.values import encode, shorten

_BATCH_READS = 200
_UNSAVED_READS_MAX = 5000
_ARGUMENT_CHARACTERS = 1000


async def read(work: Work, run_id: str = "") -> Any:
    try:
        value = await work.call(work.action.run, work.arguments)
    except Exception:
        note(work.engine, work.action.name, work.arguments.data, "failed", work, run_id)
        raise
    note(work.engine, work.action.name, work.arguments.data, "completed", work, run_id)
    if run_id:  # the saga may hand a credential that it has just read to its next step
        with suppress(Exception):  # a read's result is not stored, so it need not be JSON
            work.note_secrets(work.action.results.dump(value, work.secrets))
    return value


def note(
    engine: Engine,
    tool: str,
    data: dict[str, Any],
    status: StepStatus,
    work: Work | None = None,
    run_id: str = "",
) -> None:
    if len(engine.unsaved_reads) >= _UNSAVED_READS_MAX:  # the journal is away, and reads go on without it
        return
    args = work.unmasked_arguments if work else harmless_json(data)
    if args is None:
        fields, known = (work.action.secret_fields, work.secrets) if work else ((), ())
        args = encode(data := masking.find_and_mask(data, fields, known)[0])
    if len(args) > _ARGUMENT_CHARACTERS:
        args = encode(shorten(data, _ARGUMENT_CHARACTERS))
    row = (0, engine.new_id(), run_id, 0, engine.server, engine.target, *engine.caller(), tool, tool)
    engine.unsaved_reads.append(Step(*row, "read", status, engine.clock.now(), args))
    if len(engine.unsaved_reads) == _BATCH_READS:
        engine.spawn(save(engine))


async def save(engine: Engine) -> None:
    if not engine.unsaved_reads:
        return
    await engine.open()
    batch, engine.unsaved_reads = engine.unsaved_reads, []

    def add(tx: Transaction) -> None:
        for step in batch:
            tx.add_step(step)

    with suppress(JournalError):
        await engine.journal.write(add, sync=False)
