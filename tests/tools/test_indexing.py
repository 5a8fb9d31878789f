"""The search index's batches."""

from types import SimpleNamespace

from sagaflow_mcp.journal import indexing
from sagaflow_mcp.journal.transaction import Transaction


async def test_a_batch_that_is_slow_to_read_still_indexes_all_its_steps(desk, monkeypatch):
    """Or each step would cost the reading of a whole batch, as it does beside a very large undo run."""
    for invoice in range(1, 21):
        await desk.flow.call("charge", {"invoice": invoice, "cents": 5})
    journal, read, reads = desk.flow.engine.journal, Transaction.read, []

    def taking_a_second(tx, query):
        reads.append(query)
        return read(tx, query)

    monkeypatch.setattr(Transaction, "read", taking_a_second)
    monkeypatch.setattr(indexing, "time", SimpleNamespace(monotonic=reads.__len__))
    await journal.write(lambda tx: tx.put_setting(indexing.INDEXED_UP_TO, None))
    assert await journal.write(journal.driver.index.catch_up) is False
    assert len((await desk.flow.history("charge", limit=50))["steps"]) == 20
