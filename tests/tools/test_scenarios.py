"""Failures that users of other agent frameworks and gateways have reported, each under its number."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from mcp import MCPError
from mcp.types import ElicitResult
from pydantic import BaseModel

from sagaflow_mcp import CannotUndo, Limits, SagaFlow, SagaFlowError
from tests.tools.kit import Agent, standing


async def test_01_a_task_that_is_run_again_gets_the_first_receipt(open_desk, provider):
    desk = await open_desk()
    first = await desk.charge()
    await desk.close()
    again = await (await open_desk()).charge()
    assert (again.receipt, provider.count("charge")) == ({**first.receipt, "replayed": True}, 1)


async def test_02_a_resent_slow_write_waits_for_the_first(desk, open_desk, provider):
    resumed, gate = await open_desk(), provider.hold("charge", after_effect=True)
    first = asyncio.create_task(desk.charge())
    await gate.reached.wait()
    again = asyncio.create_task(resumed.charge())
    assert not (await asyncio.wait([again], timeout=0.1))[0]
    gate.opened.set()
    assert ((await again).outcome, (await again).id, provider.count("charge")) == ("replayed", (await first).id, 1)


async def test_02_a_write_cut_off_by_a_kill_is_unknown_and_not_resent(served):
    served.crash("after charge 1")
    async with served.client() as client:
        with pytest.raises(MCPError):
            await Agent(client).charge()
    async with served.client() as client:
        again = await Agent(client).charge()
        assert (again.outcome, await Agent(client).status(again.id)) == ("outcome_unknown", "unknown")
    assert served.ledger == ["charge 1"]


async def test_03_a_create_sent_twice_at_once_is_one_record_across_processes(served):
    async with served.client() as one, served.client() as two:
        for invoice in range(15):
            replies = await asyncio.gather(*[Agent(client).charge(invoice) for client in (one, two, one)])
            assert sorted(reply.outcome for reply in replies) == ["completed", "replayed", "replayed"]
            assert {reply.data["invoice"] for reply in replies} == {invoice}
    assert served.ledger == [f"charge {invoice}" for invoice in range(15)]


async def test_04_a_model_that_repeats_a_success_is_told_that_it_is_done(desk, provider, clock):
    await desk.charge()
    for _ in range(2):
        clock.advance(minutes=1)
        again = await desk.charge()
        assert "Already done" in again.text and "Already done" in again.data["sagaflow"]["message"]
    assert provider.count("charge") == 1


async def test_06_after_a_timeout_the_key_replays_and_then_conflicts(desk, provider):
    gate = provider.hold("charge", after_effect=True)
    with pytest.raises(MCPError):
        arguments = {"invoice": 1, "cents": 100, "idempotency_key": "k"}
        await desk.client.call_tool("charge", arguments, read_timeout_seconds=1)
    gate.opened.set()
    assert (await desk.charge(idempotency_key="k")).outcome == ("replayed" if gate.reached.is_set() else "completed")
    assert ((await desk.charge(2, idempotency_key="k")).outcome, provider.count("charge")) == ("key_conflict", 1)


async def test_07_a_replay_says_how_to_do_it_twice_on_purpose(desk, provider):
    first, again = await desk.charge(), await desk.charge()
    assert f'saga_repeat_of="{first.id}"' in again.text
    assert ((await desk.charge(saga_repeat_of=first.id)).outcome, provider.count("charge")) == ("completed", 2)


@pytest.mark.parametrize(
    ("options", "outcome", "address"),
    [
        ({}, "completed", "A"),
        ({"idempotent": False}, "possible_duplicate", "B"),
        ({"idempotent": False, "state": None}, "possible_duplicate", "B"),
    ],
)
async def test_08_a_then_b_then_a_is_never_a_false_success(open_desk, provider, options, outcome, address):
    desk = await open_desk(address=options)
    replies = [await desk.set(one) for one in "ABA"]
    assert (replies[-1].outcome, provider.addresses[1]) == (outcome, address)


async def test_09_only_the_reviewed_text_is_sent(desk, provider):
    reviewed, other = await desk.email("reviewed"), await desk.email("other")
    await desk.flow.approve(reviewed.id, by="reviewer")
    assert ((await desk.email("other")).outcome, await desk.status(other.id)) == ("proposed", "proposed")
    assert provider.ledger == [("email", "reviewed")]


async def test_10_a_rejection_is_final(desk, provider):
    email = await desk.email()
    await desk.flow.reject(email.id, by="reviewer", reason="not now")
    assert (await desk.email(idempotency_key="fresh")).outcome == "rejected"
    with pytest.raises(SagaFlowError, match="rejected"):
        await desk.flow.approve(email.id, by="another reviewer")
    decision = (await desk.show(email.id))["decision"]
    assert (decision["by"], decision["reason"], "at" in decision, provider.ledger) == ("reviewer", "not now", True, [])


async def test_11_calling_again_after_approval_gets_the_result(desk, provider):
    email = await desk.email()
    await desk.flow.approve(email.id, by="reviewer")
    again = await desk.email()
    assert (again.outcome, again.data["result"]) == ("replayed", "sent")
    assert (await desk.found(), provider.count("email")) == ([email.id], 1)


async def test_13_decisions_go_by_id(desk, provider):
    first, second = await desk.email("first"), await desk.email("second")
    await asyncio.gather(desk.flow.approve(second.id, by="reviewer"), desk.flow.reject(first.id, by="reviewer"))
    with pytest.raises(SagaFlowError, match="not_found"):
        await desk.flow.approve("send_email", by="reviewer")
    assert provider.ledger == [("email", "second")]


async def test_14_an_approval_survives_a_restart_and_runs_once(open_desk, provider, journal, clock):
    desk = await open_desk()
    email = await desk.email()
    await desk.close()
    async with SagaFlow("operator", journal=journal, clock=clock) as operator:
        assert (await operator.approve(email.id, by="reviewer"))["status"] == "approved"
    for _ in range(2):
        desk = await open_desk()
        await desk.reaches(email.id, "completed")
        await desk.close()
    assert provider.count("email") == 1


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_15_by_default_the_client_is_never_asked(open_desk, provider, mode):
    asked = []

    async def accept_anything(_, question):
        asked.append(question)
        return ElicitResult(action="accept", content={"approve": True})

    desk = await open_desk(client={"mode": mode, "elicitation_callback": accept_anything})
    assert ((await desk.email()).outcome, asked, provider.ledger) == ("proposed", [], [])


async def test_18_racing_workers_spend_an_approval_once(open_desk, provider):
    desks = [await open_desk() for _ in range(3)]
    email = await desks[0].email()
    approvals = [desk.flow.approve(email.id, by="reviewer") for desk in desks]
    outcomes = await asyncio.gather(*approvals, return_exceptions=True)
    for desk in desks:
        await desk.reaches(email.id, "completed")
    assert (sum(isinstance(one, SagaFlowError) for one in outcomes), provider.count("email")) == (2, 1)


async def test_18_a_crash_does_not_give_the_approval_back(served):
    served.crash("after email hello")
    async with served.client() as client, SagaFlow("operator", journal=served.journal) as operator:
        email = await Agent(client).email()
        await operator.approve(email.id, by="reviewer")
        with pytest.raises(MCPError):
            await Agent(client).reaches(email.id, "completed")
    async with served.client() as client:
        assert (await Agent(client).email()).outcome == "outcome_unknown"
    assert served.ledger == ["email hello"]


async def test_19_an_expired_proposal_is_listed_and_refused_as_expired(desk, provider, clock):
    email = await desk.email()
    clock.advance(days=7, seconds=1)
    assert (await desk.found(status="proposed"), await desk.found(status="expired")) == ([], [email.id])
    with pytest.raises(SagaFlowError, match="expired"):
        await desk.flow.approve(email.id, by="reviewer")
    assert provider.ledger == []


async def test_20_undo_touches_only_the_chosen_saga(open_desk, provider):
    agents = [await open_desk(actor=actor) for actor in ("one", "two")]
    runs = [await agent.begin() for agent in agents]
    for customer in range(4):
        await agents[customer % 2].set("new", customer, saga_run_id=runs[customer % 2])
    await agents[0].undo(runs[0])
    assert [provider.addresses[customer] for customer in range(4)] == ["old", "new", "old", "new"]


async def test_21_what_cannot_be_undone_says_so_when_written_and_when_asked(open_desk, provider):
    def no_snapshot():
        raise CannotUndo("snapshots are off")

    desk = await open_desk(email={"approve": False}, address={"state": no_snapshot})
    email, held = await desk.email(), await desk.set("A")
    assert not email.receipt["undoable"] and "cannot be undone" in email.text
    assert held.outcome == "proposed" and "snapshots are off" in held.text
    await desk.flow.approve(held.id, by="reviewer")
    report = await desk.undo(email.id, held.id)
    assert (report["undone"], set(standing(report)), provider.addresses[1]) == ([], {email.id, held.id}, "A")


async def test_22_the_users_own_work_stops_the_undo(desk, provider):
    step = await desk.set("A")
    provider.addresses[1] = "the user's"
    assert "conflict" in standing(await desk.undo(step.id))[step.id]
    assert provider.addresses[1] == (await desk.show(step.id))["found_by_undo"] == "the user's"


async def test_23_undo_has_a_preview_and_keeps_what_it_overwrites(desk, provider):
    step = await desk.set("A")
    assert ((await desk.undo(step.id, preview=True))["undone"], provider.addresses[1]) == ([step.id], "A")
    provider.addresses[1] = "the user's"
    await desk.flow.undo(step.id, by="reviewer", force=True)
    assert (provider.addresses[1], (await desk.show(step.id))["found_by_undo"]) == ("old", "the user's")


async def test_24_dropping_a_table_is_held_by_its_arguments_or_for_lack_of_a_rule(desk):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE orders (id)")

        async def run_sql(sql: str) -> None:
            database.execute(sql)

        desk.flow.irreversible(approve=lambda sql: not sql.startswith("INSERT"))(run_sql)
        desk.flow.server.add_tool(run_sql, name="unclassified")
        assert (await desk.call("run_sql", sql="INSERT INTO orders VALUES (1)")).outcome == "completed"
        for tool in ("run_sql", "unclassified"):
            assert (await desk.call(tool, sql="DROP TABLE orders")).outcome == "proposed"
        assert database.execute("SELECT id FROM orders").fetchall() == [(1,)]


async def test_25_history_covers_every_actor_and_server_and_says_so(desk, open_desk):
    steps = [await (await open_desk(name, actor="sub-agent")).set("wiped") for name in ("desk", "other")]
    answer = await desk.ask("saga_history", query="what did you do?")
    assert [step["step_id"] for step in answer["steps"]] == [step.id for step in reversed(steps)]
    assert all(words in answer["scope"] for words in ("every actor", "every guarded server", "built-in tools"))


class Delivery(BaseModel):
    floor: int = 1
    note: str | None = "ring"


async def test_33_null_is_dropped_only_where_it_is_optional_and_not_allowed(desk):
    seen = []

    @desk.flow.step(undo=lambda: None)
    def ship(to: list[Delivery], copies: int = 2, label: str | None = "default") -> None:
        seen.append((to, copies, label))

    nulls = dict.fromkeys(["copies", "label", "saga_run_id", "idempotency_key", "saga_repeat_of"])
    assert (await desk.call("ship", to=[{"floor": None, "note": None}], **nulls)).outcome == "completed"
    assert (await desk.call("ship", to=None)).outcome == "invalid_arguments"
    assert seen == [([Delivery(floor=1, note=None)], 2, None)]


async def test_34_a_flag_sent_as_text_is_parsed_and_is_never_approval(desk, provider):
    seen = []

    @desk.flow.irreversible(approve=lambda confirm: confirm)
    def purge(confirm: bool) -> None:
        seen.append(confirm)

    outcomes = [(await desk.call("purge", confirm=flag)).outcome for flag in ("false", "true", "maybe")]
    assert (outcomes, seen) == (["completed", "proposed", "invalid_arguments"], [False])
    step = await desk.charge()
    await desk.undo(step.id, preview="true")
    assert provider.count("refund") == 0
    await desk.undo(step.id, preview="false")
    assert provider.count("refund") == 1


async def test_35_a_locked_journal_stops_the_write_but_not_the_server(open_desk, provider, tmp_path):
    path = tmp_path / "locked.db"
    desk = await open_desk(journal=path, limits=Limits(wait=1))
    gate = provider.hold("charge")
    slow = asyncio.create_task(desk.charge(1))
    await gate.reached.wait()
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")  # it gets the lock although a tool is running
        assert (await desk.charge(2)).outcome == "not_recorded"
        assert not (await desk.call("get_address", customer=1)).is_error
    gate.opened.set()
    assert ((await slow).outcome, provider.count("charge")) == ("completed", 1)
    assert (await desk.charge(2)).outcome == "completed"


async def test_36_idle_servers_hold_no_snapshot_and_the_log_stays_small(open_desk, tmp_path):
    path = tmp_path / "soak.db"
    busy, idle = await open_desk(journal=path), await open_desk(journal=path)
    await idle.found("invoice", since=(await idle.show((await idle.charge()).id))["at"])
    largest = 0
    for invoice in range(1000):
        await busy.charge(invoice, memo=f"{invoice:08}" * 200)
        largest = max(largest, Path(f"{path}-wal").stat().st_size)
    assert largest < 24 * 1024 * 1024
    with closing(sqlite3.connect(path, timeout=30)) as other:
        assert other.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
