"""Values that do not come back from JSON as they went in: respelt, left out of a dump, or good for one reading."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from uuid import uuid4

import pytest
from pydantic import BaseModel, Field, field_serializer, field_validator

from sagaflow_mcp import wait_for_event
from tests.sagas.kit import failure, parked, run_where


class Line(BaseModel):
    unit_price: int = Field(alias="unitPrice")
    id: str = Field(default_factory=lambda: uuid4().hex)


@pytest.mark.parametrize(
    ("annotation", "make"), [(Decimal, lambda n: Decimal(f"{n}.00")), (Line, lambda n: Line(unitPrice=n))]
)
@pytest.mark.parametrize("changed", [False, True])
async def test_a_body_drifts_only_if_its_arguments_really_changed(flow, annotation, make, changed):
    charged, prices = [], [10]

    @flow.irreversible(approve=False)
    def charge(amount: annotation) -> None:
        charged.append(amount)

    @flow.saga(durable=True)
    async def order() -> None:
        await charge(make(prices[-1]))
        await wait_for_event("go")

    handle = await order.start()
    await parked(flow, handle.run_id)
    prices.append(20 if changed else 10)
    await flow.signal(handle.run_id, "go")
    run = await run_where(flow, handle.run_id, lambda run: run.flag or not run.is_open)
    assert (run.status, len(charged)) == ("running" if changed else "completed", 1)


class Excluded(BaseModel):
    number: str = Field("none", exclude=True)
    id: str = Field(default_factory=lambda: uuid4().hex)


class Shortened(BaseModel):
    number: str

    @field_serializer("number")
    def last_four(self, number):
        return number[-4:]


@pytest.mark.parametrize("model", [Excluded, Shortened])
async def test_what_a_models_dump_leaves_out_still_tells_calls_apart_and_is_what_runs(flow, model):
    paid, numbers = [], ["4000000000001111", "5000000000001111"]

    @flow.irreversible
    def pay(card: model) -> None:
        paid.append(card.number)

    first, second, retry = [await flow.call("pay", {"card": {"number": one}}) for one in (*numbers, numbers[1])]
    assert first.step_id != second.step_id == retry.step_id
    for proposal in (first, second):
        await flow.approve(proposal.step_id, by="reviewer")
    assert paid == numbers
    assert numbers[0] not in repr(await flow.engine.step(first.step_id))


@pytest.mark.parametrize("model", [Excluded, Shortened])
async def test_a_model_from_python_reaches_a_durable_body_whole(flow, model):
    @flow.saga(durable=True)
    async def order(card: model) -> str:
        return card.number[:4]

    assert await order(model(number="4000000000001111")) == "4000"


class Batch(BaseModel):
    ids: Iterable[int]


async def test_an_iterable_argument_reaches_its_tool_unspent(flow):
    @flow.irreversible(approve=False)
    def tag(ids: Iterable[int], batches: list[Batch]) -> list[int]:
        return [*ids, *batches[0].ids]

    assert (await flow.call("tag", {"ids": [1, 2], "batches": [{"ids": [3]}]})).value == [1, 2, 3]


async def test_an_iterator_that_a_step_returns_reaches_the_body_unspent(flow):
    seen, undone = [], []

    @flow.read
    def rows():
        return {"cursor": iter("ab")}

    @flow.step(undo=undone.extend)
    def create():
        return iter("cd")

    @flow.saga
    async def order() -> None:
        seen.extend([*(await rows())["cursor"], *await create()])
        raise ValueError

    await failure(order())
    assert (seen, undone) == ([*"abcd"], [*"cd"])


async def test_a_saga_can_return_an_iterable(flow):
    @flow.saga
    async def order() -> Iterable[str]:
        return iter("ab")

    assert list(await order()) == ["a", "b"]


class Renamed(BaseModel):
    cents: int = Field(0, serialization_alias="amountInCents")


class Converted(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


@dataclass
class Numbered:
    cents: int
    id: str = field(init=False, default_factory=lambda: uuid4().hex)


@pytest.mark.parametrize("kind", [Renamed, Converted, Numbered])
async def test_an_undo_never_runs_on_a_result_that_reads_back_as_another(flow, kind):
    refunded = []

    @flow.step(undo=refunded.append)
    def charge() -> dict[str, list[kind]]:
        return {"charges": [kind(cents=5)]}

    answer = await flow.call("charge")
    assert not answer.undoable and f"{kind.__name__} reads its own JSON back" in answer.message
    assert (await flow.undo(answer.step_id))["undone"] == refunded == []


async def test_plain_json_is_shaped_by_its_annotation_for_the_undo(flow):
    refunded = []

    @flow.step(undo=refunded.extend)
    def charge() -> list[Converted]:
        return [{"cents": Decimal(5)}]

    await flow.undo((await flow.call("charge")).step_id)
    assert [one.cents for one in refunded] == [500]
