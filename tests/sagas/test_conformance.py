"""The journal conformance suite. Its cases cover behaviours 1 to 16 of sagaflow-js:

1 a_run_opens...; 2, 6 a_held_key...; 3 a_key_is_released...; 4 a_key_stays_held...; 5 other_tenants...;
7 attempts...; 8, 9 only_an_open_run...; 10, 11, 12 a_run_closes_once...; 13 a_close_that_fails...;
14, 15 the_outbox...; 16 only_the_runs_of_an_owner...
"""

import sqlite3
from contextlib import suppress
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
            with suppress(sqlite3.Error):  # there may be no transaction
                self.commit()

    with pytest.raises(AssertionError) as caught:
        await check_journal(lambda: Careless(tmp_path / "careless.db"))
    assert "a_close_that_fails" in caught.value.__notes__[0]
