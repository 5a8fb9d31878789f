"""In the default journal, staging's work is never replayed, run or undone in production."""

import pytest

from tests.tools.kit import standing


@pytest.fixture
def desk_with(open_desk, monkeypatch):
    async def desk_with(name, value, journal=None):
        monkeypatch.setenv(name, value)
        desk = await open_desk(journal=journal)
        await desk.begin()
        return desk

    return desk_with


async def test_another_target_neither_replays_nor_undoes_nor_joins(desk_with, provider):
    staging = await desk_with("BILLING_URL", "staging")
    step, run = await staging.charge(idempotency_key="k"), await staging.begin()
    production = await desk_with("BILLING_URL", "production")
    assert (await production.charge()).outcome == "possible_duplicate"
    assert (await production.charge(idempotency_key="k")).outcome == "possible_duplicate"
    assert "another target" in standing(await production.undo(step.id))[step.id]
    assert (await production.charge(2, saga_run_id=run)).outcome == "run_closed"
    assert len(provider.ledger) == 1


async def test_an_approval_waits_for_its_own_target(desk_with, provider):
    staging = await desk_with("BILLING_URL", "staging")
    email = await staging.email()
    await staging.close()
    production = await desk_with("BILLING_URL", "production")
    assert (await production.flow.approve(email.id, by="reviewer"))["status"] == "approved"
    async with production.flow:
        await production.charge()
    assert provider.count("email") == 0
    await (await desk_with("BILLING_URL", "staging")).reaches(email.id, "completed")
    assert provider.count("email") == 1


@pytest.mark.parametrize("name", ["PATH", "TERM_PROGRAM", "CLAUDE_PROJECT_DIR", "COLOUR"])
async def test_the_terminals_and_the_clients_variables_are_no_part_of_it(desk_with, name):
    await (await desk_with(name, "one")).charge()
    assert (await (await desk_with(name, "two")).charge()).outcome == "replayed"


async def test_naming_a_journal_says_that_its_servers_are_one(desk_with, journal):
    await (await desk_with("BILLING_TOKEN", "old", journal)).charge()
    assert (await (await desk_with("BILLING_TOKEN", "rotated", journal)).charge()).outcome == "replayed"


async def test_the_default_journal_is_in_the_home_folder_and_holds_no_values(desk_with, scratch_home):
    await (await desk_with("BILLING_URL", "planted-address")).charge()
    files = list(scratch_home.rglob("journal.db*"))
    assert files and not any(b"planted-address" in file.read_bytes() for file in files if file.is_file())
