"""Behaviours 1 to 16 of sagaflow-js are the cases of the journal conformance suite."""

from pathlib import Path

import pytest

from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.testing import JOURNAL_CASES, check_journal


@pytest.mark.parametrize("case", JOURNAL_CASES)
async def test_the_journal_conforms(journal, case):
    await check_journal(journal, case)


async def test_a_driver_factory_with_a_prefix_passes_every_case_on_one_database(tmp_path):
    await check_journal(lambda: SqliteDriver(Path(tmp_path / "shared.db"), "mine_"))


async def test_the_suite_fails_a_driver_that_does_not_roll_back(tmp_path):
    class Careless(SqliteDriver):
        def rollback(self):
            self.commit()

    with pytest.raises(AssertionError) as caught:
        await check_journal(lambda: Careless(tmp_path / "careless.db"))
    assert "a_close_that_fails" in caught.value.__notes__[0]
