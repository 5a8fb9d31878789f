"""Bad input gets a coded error that names the cause, runs nothing and loses nothing."""

import pytest
from pydantic import BaseModel, field_validator

from sagaflow_mcp import Limits, SagaFlowError


def nested(depth):
    return [nested(depth - 1)] if depth else 1


CHARGE = {"invoice": 1, "cents": 1}


@pytest.mark.parametrize(
    ("tool", "arguments", "code", "cause"),
    [
        ("charge", {"invoice": 1}, "invalid_arguments", "cents"),
        ("charge", {"invoice": 1, "cents": None}, "invalid_arguments", "cents"),
        ("charge", {"invoice": 1, "cents": 1.5}, "invalid_arguments", "cents"),
        ("charge", {**CHARGE, "dry_run": True}, "invalid_arguments", "dry_run"),
        ("charge", {**CHARGE, "memo": "x" * 2000}, "too_large", "1,000 bytes"),
        ("charge", {**CHARGE, "memo": nested(70)}, "too_large", "64 levels"),
        ("charge", {**CHARGE, "saga_run_id": "nonsense"}, "not_found", "nonsense"),
        ("charge", {**CHARGE, "saga_run_id": ""}, "invalid_arguments", "saga_run_id"),
        ("get_address", {"customer": "x"}, "invalid_arguments", "customer"),
        ("saga_begin", {}, "invalid_arguments", "goal"),
        ("saga_begin", {"goal": "g", "on_failure": "panic"}, "invalid_arguments", "on_failure"),
        ("saga_commit", {"run_id": "\0"}, "not_found", "no step or run"),
        ("saga_undo", {"ids": []}, "invalid_arguments", "ids"),
        ("saga_undo", {"ids": ["x"], "force": True}, "invalid_arguments", "force"),
        ("saga_show", {"id": ""}, "not_found", "no step or run"),
        ("saga_history", {"since": "last spring"}, "invalid_arguments", "not a time"),
        ("saga_history", {"status": "fine"}, "invalid_arguments", "status"),
        ("saga_history", {"cursor": "9" * 30}, "invalid_arguments", "cursor"),
        ("saga_history", {"limit": 0}, "invalid_arguments", "limit"),
        ("saga_history", {"query": " ".join(map(str, range(99)))}, "too_large", "words"),
    ],
)
async def test_it_is_refused_and_the_server_goes_on(open_desk, provider, tool, arguments, code, cause):
    desk = await open_desk(limits=Limits(argument_bytes=1000))
    reply = await desk.call(tool, **arguments)
    assert reply.outcome == code and cause in reply.text
    assert (provider.ledger, await desk.found()) == ([], [])
    assert (await desk.charge()).outcome == "completed"


@pytest.mark.parametrize("when", ["999999999w", "0001-01-02T00:00:00Z", "9999-12-30T00:00:00Z"])
async def test_far_times_are_answered(desk, when):
    await desk.charge()
    assert len(await desk.found(since=when)) + len(await desk.found(until=when)) == 1


async def test_a_step_id_is_not_a_run_id(desk, provider):
    step = await desk.charge()
    assert (await desk.charge(2, saga_run_id=step.id)).outcome == "not_found"
    assert (await desk.charge(2, saga_run_id=step.run_id)).outcome == "run_closed"


@pytest.mark.parametrize("text", ["nul\0", "lone \ud800", "{customer}%s'\"", '{"$sagaflow:reply": 1}', "null", "[1]"])
async def test_odd_text_survives_a_proposal_unchanged(desk, provider, text):
    try:
        step = await desk.flow.call("send_email", {"body": text})
    except SagaFlowError as error:
        assert (error.code, text) == ("invalid_arguments", "lone \ud800")
        return
    await desk.flow.approve(step.step_id, by="reviewer")
    assert (provider.ledger, await desk.status(step.step_id)) == ([("email", text)], "completed")


async def test_a_result_that_looks_like_one_of_ours_is_replayed_as_it_was(desk):
    value = {"$sagaflow:reply": {"content": [], "isError": True}}
    undone = []

    @desk.flow.step(undo=undone.append)
    def echo(value: dict) -> dict:
        return value

    first, again = [await desk.flow.call("echo", {"value": value}) for _ in range(2)]
    await desk.undo(first.step_id)
    assert [again.value] == undone == [value]


async def test_a_converting_validator_is_applied_once(desk):
    paid = []

    class Amount(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def from_dollars(cls, dollars):
            return dollars * 100

    @desk.flow.irreversible
    def pay(amount: Amount) -> None:
        paid.append(amount.cents)

    await desk.flow.approve((await desk.call("pay", amount={"cents": 5})).id, by="reviewer")
    assert paid == [500]


async def test_an_error_about_arguments_does_not_repeat_a_secret(desk):
    @desk.flow.irreversible
    def log_in(password: int) -> None: ...

    reply = await desk.call("log_in", password="planted-secret")
    assert reply.outcome == "invalid_arguments" and "planted-secret" not in reply.text
