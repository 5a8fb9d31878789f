"""Ways in which an undo could say "undone" with the effect still standing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from sagaflow_mcp import Refused, Retry, SagaError, SagaFlow, SagaFlowError, UsageError, current_step, step
from sagaflow_mcp.testing import MemorySink


@pytest.mark.parametrize(("resource", "changes"), [("stock", [5, -2, -3]), (None, [5, -5])])
async def test_a_counter_that_later_steps_put_back_is_not_undone(journal, resource, changes):
    flow, stock = SagaFlow("stock", journal=journal), [100]

    @flow.step(undo=lambda added: stock.append(-added), state=lambda: sum(stock), resource=resource)
    def adjust(by: int) -> int:
        stock.append(by)
        return by

    async with flow:
        ids = [(await flow.call("adjust", {"by": by})).step_id for by in changes]
        for preview in (True, False):
            report = await flow.undo(ids[0], preview=preview)
            assert report["undone"] == [] and ids[-1] in report["standing"][0]["reason"]
        assert (await flow.undo(ids))["undone"] == ids[::-1]
    assert stock == [100, *changes, *(-by for by in reversed(changes))]


def test_an_undo_that_expects_an_argument_is_refused():
    flow = SagaFlow("stock", journal=":memory:")

    def release(sku: str) -> None: ...
    def reserve(sku: str) -> None: ...
    def hold(sku: str) -> str: ...

    with pytest.raises(UsageError, match=r"current_step\(\).args\['sku'\]"):
        flow.step(undo=release)(reserve)
    flow.step(undo=release)(hold)  # its result may well be the sku
    with pytest.raises(UsageError, match="needs approval"):
        flow.step(undo=flow.irreversible(release))(hold)


async def test_a_loop_variable_bound_as_a_default_is_kept(journal):
    flow, seats = SagaFlow("seats", journal=journal), set()

    @flow.saga
    async def book() -> None:
        for seat in ("1A", "1B"):
            await step("seat", lambda seat=seat: seats.add(seat), undo=lambda seat=seat: seats.discard(seat))
        raise ValueError("no crew")

    async with flow:
        with pytest.raises(SagaError) as raised:
            await book()
    assert (raised.value.outcome, seats) == ("compensated", set())


async def test_a_mistyped_result_can_be_given_again_and_the_event_says_what_was_undone(journal):
    sink, refunded = MemorySink(), []
    flow = SagaFlow("desk", journal=journal, sink=sink)

    @flow.step(undo=refunded.append)
    def charge() -> list[int]:
        raise ConnectionError

    async with flow:
        with pytest.raises(SagaFlowError) as raised:
            await flow.call("charge")
        step_id = raised.value.receipt["step_id"]
        await flow.resolve(step_id, applied=True, by="reviewer", result=7)
        assert (await flow.undo(step_id))["undone"] == []
        await flow.resolve(step_id, applied=True, by="reviewer", result=[7])
        assert ((await flow.undo(step_id))["undone"], refunded) == ([step_id], [[7]])
        await flow.deliver()
    assert [step_id] in [event.data.get("undone") for event in sink.events]


async def test_a_result_that_comes_after_a_failed_undo_does_not_mark_the_step_undone(journal):
    flow = SagaFlow("desk", journal=journal)

    def refund(receipt: int) -> None:
        raise Refused("too late")

    @flow.step(undo=refund, retry=Retry(attempts=1))
    def charge() -> int:
        raise ConnectionError

    async with flow:
        with pytest.raises(SagaFlowError) as raised:
            await flow.call("charge")
        step_id = raised.value.receipt["step_id"]
        await flow.resolve(step_id, applied=True, by="reviewer", result=7)
        await flow.undo(step_id)
        with pytest.raises(SagaFlowError, match="its undo that is in question"):
            await flow.resolve(step_id, applied=True, by="colleague", result=7)
        assert (await flow.inspect(step_id))["status"] == "undo_failed"


async def test_history_keeps_a_named_letter_and_drops_words_of_time(journal):
    flow = SagaFlow("stock", journal=journal)

    @flow.step(undo=lambda: None)
    def reserve(sku: str) -> None: ...

    async with flow:
        first, second = [(await flow.call("reserve", {"sku": sku})).step_id for sku in "AE"]
        for query, wanted in (("sku A", [first]), ("what did you reserve today?", [second, first])):
            assert [found["step_id"] for found in (await flow.history(query))["steps"]] == wanted


async def test_an_undo_that_timed_out_is_not_sent_again_while_it_may_be_on_its_way(journal, clock):
    flow, paid, refunds = SagaFlow("desk", journal=journal, clock=clock), [], []

    def refund() -> None:
        refunds.append("sent")
        raise TimeoutError

    @flow.step(undo=refund, state=lambda: len(paid))
    def charge() -> None:
        paid.append(1)

    async with flow:
        step_id = (await flow.call("charge")).step_id
        await flow.undo(step_id)
        report = await flow.undo(step_id)
    assert (refunds, report["undone"]) == (["sent"], [])


async def test_a_preview_says_when_later_steps_may_explain_a_conflict(journal):
    flow, lists = SagaFlow("lists", journal=journal), {}

    @flow.step(undo=lambda made: lists.pop(made), state=lambda name: lists.get(name))
    def create(name: str) -> str:
        lists[name] = []
        return name

    @flow.step(undo=lambda made: lists[made].pop())
    def append(name: str) -> str:
        lists[name].append("milk")
        return name

    async with flow:
        ids = [(await flow.call(tool, {"name": "shop"})).step_id for tool in ("create", "append")]
        assert "uncertain" not in (await flow.undo(ids[0], preview=True))["standing"][0]
        assert (await flow.undo(ids, preview=True))["standing"][0]["uncertain"]
        assert ((await flow.undo(ids))["undone"], lists) == (ids[::-1], {})


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("shape", ["def", "async def", "in a list", "executor"])
async def test_an_undo_that_forgets_to_await_has_not_undone(journal, shape):
    flow, seats = SagaFlow("seats", journal=journal), set()

    async def release(seat):
        seats.discard(seat)

    def plain(seat):
        release(seat)

    async def forgetful(seat):
        release(seat)

    async def listed(seat):
        pending = [release(seat)]
        await asyncio.sleep(0, pending)

    async def pooled(seat):
        with ThreadPoolExecutor() as threads:
            await asyncio.get_running_loop().run_in_executor(threads, release, seat)

    undo = {"def": plain, "async def": forgetful, "in a list": listed, "executor": pooled}

    @flow.step(undo=undo[shape])
    def hold(number: str) -> str:
        seats.add(number)
        return number

    async with flow:
        for seat in ("1A", "1B"):  # Python itself warns only of the first
            report = await flow.undo((await flow.call("hold", {"number": seat})).step_id)
            assert report["undone"] == [] and "release() and never awaited it" in report["standing"][0]["reason"]
    assert seats == {"1A", "1B"}


async def test_a_coroutine_that_other_code_drops_meanwhile_is_not_the_undos(journal):
    flow, began, dropped = SagaFlow("seats", journal=journal), asyncio.Event(), asyncio.Event()

    async def release():
        began.set()
        await dropped.wait()

    @flow.step(undo=release)
    def hold() -> None: ...

    async with flow:
        step_id = (await flow.call("hold")).step_id
        undoing = asyncio.create_task(flow.undo(step_id))
        await began.wait()
        with pytest.warns(RuntimeWarning, match="never awaited"):
            release()
        dropped.set()
        assert (await undoing)["undone"] == [step_id]


@pytest.mark.parametrize("packed", [lambda one: one, lambda one: {"released": one}])
async def test_an_undo_that_returns_a_threads_future_is_waited_for(journal, packed):
    flow = SagaFlow("seats", journal=journal)

    def release():
        raise ConnectionError("the provider is down")

    with ThreadPoolExecutor() as threads:

        @flow.step(undo=lambda: packed(threads.submit(release)))
        def hold() -> None: ...

        async with flow:
            report = await flow.undo((await flow.call("hold")).step_id)
    assert report["undone"] == [] and "the provider is down" in report["standing"][0]["reason"]


@pytest.mark.parametrize("resource", ["dial", None])
@pytest.mark.parametrize(("values", "said"), [("ABA", "left the same value"), ("A0", "changed it back")])
async def test_a_value_that_a_later_step_set_is_that_steps(journal, resource, values, said):
    flow, dial = SagaFlow("dial", journal=journal), ["0"]

    @flow.step(undo=lambda was: dial.append(was), state=lambda: dial[-1], resource=resource, idempotent=True)
    def turn(to: str) -> str:
        dial.append(to)
        return dial[-2]

    async with flow:
        ids = [(await flow.call("turn", {"to": to})).step_id for to in values]
        for preview in (True, False):
            report = await flow.undo(ids[0], preview=preview)
            assert report["undone"] == [] and f"{ids[-1]} {said}" in report["standing"][0]["reason"]
        assert dial == ["0", *values]
        for preview in (True, False):
            assert (await flow.undo(ids, preview=preview))["undone"] == ids[::-1]
    assert dial[-1] == "0"


async def test_a_later_step_that_left_the_same_value_elsewhere_is_no_conflict(journal):
    flow, held = SagaFlow("seats", journal=journal), set()

    @flow.step(undo=held.remove, state=lambda seat: seat in held)
    def hold(seat: str) -> str:
        held.add(seat)
        return seat

    async with flow:
        first, _ = [(await flow.call("hold", {"seat": seat})).step_id for seat in ("1A", "1B")]
        assert ((await flow.undo(first))["undone"], held) == ([first], {"1B"})


async def test_with_no_resource_the_arguments_of_state_tell_the_place(journal):
    flow, store = SagaFlow("store", journal=journal), {"k": "A"}

    def put_back():
        store[current_step().args["key"]] = current_step().before

    @flow.step(undo=put_back, state=lambda key: store.get(key), idempotent=True)
    def put(key: str, value: str) -> None:
        store[key] = value

    @flow.step(undo=put_back, state=lambda key: store.get(key), idempotent=True)
    def clear(key: str) -> None:
        store[key] = None

    async with flow:
        cleared = (await flow.call("clear", {"key": "k"})).step_id
        put_again = (await flow.call("put", {"key": "k", "value": "A"})).step_id
        await flow.call("put", {"key": "other", "value": "A"})
        assert put_again in (await flow.undo(cleared))["standing"][0]["reason"]
        assert (await flow.undo([cleared, put_again]))["undone"] == [put_again, cleared]
    assert store == {"k": "A", "other": "A"}


async def test_two_fields_of_one_resource_that_end_alike_are_no_conflict(journal):
    flow, account = SagaFlow("accounts", journal=journal), {"active": False, "verified": False}

    @flow.step(undo=lambda: account.update(active=False), state=lambda: account["active"], resource="account")
    def activate() -> None:
        account["active"] = True

    @flow.step(undo=lambda: account.update(verified=False), state=lambda: account["verified"], resource="account")
    def verify() -> None:
        account["verified"] = True

    async with flow:
        first, _ = [(await flow.call(name)).step_id for name in ("activate", "verify")]
        assert (await flow.undo(first))["undone"] == [first]
    assert account == {"active": False, "verified": True}


async def test_another_runs_step_of_the_same_name_is_no_conflict(journal):
    flow, held = SagaFlow("seats", journal=journal), set()

    @flow.saga
    async def book(seat: str) -> None:
        await step("hold", lambda: held.add(seat), undo=lambda: held.remove(seat), state=lambda: seat in held)

    async with flow:
        first, _ = [(await book.attempt(seat)).run_id for seat in ("1A", "1B")]
        assert ((await flow.undo(first))["standing"], held) == ([], {"1B"})
