"""The helper that proves an undo must fail the undos that deserve it."""

import pytest

from sagaflow_mcp import Refused, UsageError
from sagaflow_mcp.testing import check_journal, memory_flow, prove_undo


@pytest.mark.parametrize(
    ("undo", "complaint"),
    [
        ("keyed", None),
        ("refusing", None),
        ("blind", "not safe to run twice: it left"),
        ("raising", "not safe to run twice: it raised"),
        ("idle", "left"),
        ("broken", "was not undone"),
    ],
)
async def test_prove_undo(undo, complaint):
    ledger = ["opening"]

    def refusing(entry):
        if entry not in ledger:
            raise Refused("already gone")
        ledger.remove(entry)

    undos = {
        "keyed": lambda entry: entry in ledger and ledger.remove(entry),
        "refusing": refusing,
        "blind": lambda entry: ledger.pop(),
        "raising": ledger.remove,
        "idle": lambda entry: None,
        "broken": lambda entry: 1 / 0,
    }
    async with memory_flow() as flow:

        @flow.step(undo=undos[undo], approve=True)
        def credit(entry: str) -> str:
            ledger.append(entry)
            return entry

        proof = prove_undo(flow, "credit", {"entry": "a"}, state=lambda: ledger)
        if complaint is None:
            await proof
            assert ledger == ["opening"]
        else:
            with pytest.raises(AssertionError, match=complaint):
                await proof


async def test_a_proof_that_could_not_fail_is_refused(shop):
    async with memory_flow() as flow:
        shop.tool(flow)
        with pytest.raises(AssertionError, match="proves nothing"):
            await prove_undo(flow, "put", {"item": "a"}, state=list)
        with pytest.raises(UsageError, match="step that has an undo"):
            await prove_undo(flow, "missing", {}, state=list)


@pytest.mark.parametrize("cases", [[], "no_such_case"])
async def test_a_journal_is_not_passed_on_no_cases(cases):
    with pytest.raises(UsageError, match="JOURNAL_CASES"):
        await check_journal(":memory:", cases)
