"""What any journal must do. Each case makes its own server name, so one database serves them all."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from sagaflow_mcp.engine import calls, closing, decisions, history, takeover
from sagaflow_mcp.engine.action import Action, Arguments
from sagaflow_mcp.engine.answers import CallResult
from sagaflow_mcp.engine.claims import Options
from sagaflow_mcp.engine.core import Config, Engine
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.driver import AnyDriver
from sagaflow_mcp.journal.location import Location, driver_for
from sagaflow_mcp.journal.transaction import Stale, Transaction
from sagaflow_mcp.model.errors import Refused, SagaFlowError, UsageError
from sagaflow_mcp.model.records import Event, Run, RunKind, RunStatus, Turn
from sagaflow_mcp.model.settings import Retry

Source = Location | Callable[[], AnyDriver]
_CASE_SECONDS_MAX = 120  # a driver that hangs fails, rather than hanging the suite


class Bench:
    """Engines on the journal under test, and one tool whose effects are counted outside it."""

    def __init__(self, source: Source, stack: AsyncExitStack) -> None:
        self._source, self._stack = source, stack
        self.server = f"conformance-{uuid.uuid4().hex}"
        self.effects: list[Any] = []
        self.failures: list[Exception] = []  # raised by the next calls, first to last
        self.engine: Engine

    async def connect(self, tenant: str = "one") -> Engine:
        source = self._source
        driver = source() if callable(source) else driver_for(source)
        engine = Engine(driver, Config(server=self.server, tenant=tenant, actor="tester"))
        self._stack.push_async_callback(engine.close)
        await engine.ready()
        return engine

    async def call(
        self, value: Any = 1, key: str | None = None, engine: Engine | None = None, **options: Any
    ) -> CallResult:
        async def run(arguments: Arguments) -> Any:
            if self.failures:
                raise self.failures.pop(0)
            self.effects.append(arguments.data["value"])
            return arguments.data["value"]

        action = Action(name="write", kind="irreversible", run=run, **options)
        arguments = action.parse({"value": value})
        return await calls.call(engine or self.engine, action, arguments, Options(program_key=key, compare=False))

    async def open_run(self, kind: RunKind = "inline", **fields: Any) -> Run:
        run = self.engine.new_run(kind, "case", "one", "tester", self.engine.clock.now())._replace(**fields)
        await self.engine.journal.write(lambda tx: tx.add_run(run))
        return run

    async def close_run(self, run: Run, status: RunStatus = "completed") -> Run:
        return await self.engine.journal.write(lambda tx: closing.close(tx, run, status))

    async def outbox(self, limit: int = 100, after: str = "") -> list[Event]:
        return await self.engine.journal.read(queries.outbox(self.server, limit, after))


Case = Callable[[Bench], Awaitable[None]]
_CASES: dict[str, Case] = {}


def _case(function: Case) -> Case:
    _CASES[function.__name__] = function
    return function


def _same(found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"expected {expected!r:.300}, found {found!r:.300}")


@asynccontextmanager
async def _raises(kind: type[Exception], code: str | None = None) -> AsyncIterator[None]:
    try:
        yield
    except kind as error:
        _same(getattr(error, "code", None), code)
    else:
        raise AssertionError(f"expected {code or kind.__name__}, and nothing was raised")


@_case
async def a_run_opens_with_a_fresh_id_and_its_parent(bench: Bench) -> None:
    parent = await bench.open_run()
    child = await bench.open_run(parent_id=parent.id)
    _same([await bench.engine.run(run.id) for run in (parent, child)], [parent, child])
    _same((child.id != parent.id, child.status), (True, "running"))
    _same(await bench.engine.journal.read(queries.children_of(parent.id)), [child])


@_case
async def a_held_key_gives_the_first_result_or_a_conflict(bench: Bench) -> None:
    first, again = await bench.call(7, "key"), await bench.call(7, "key")
    _same((again.run_id, again.status, again.value, again.replayed), (first.run_id, "completed", 7, True))
    async with _raises(SagaFlowError, "key_conflict"):
        await bench.call(8, "key")
    _same(bench.effects, [7])
    _same(await bench.engine.journal.read(queries.key("never used")), None)


@_case
async def a_key_is_released_when_nothing_stands(bench: Bench) -> None:
    bench.failures.append(Refused("no"))
    async with _raises(SagaFlowError, "refused"):
        await bench.call(1, "key")
    _same(((await bench.call(1, "key")).replayed, bench.effects), (False, [1]))


@_case
async def a_key_stays_held_while_its_outcome_is_unknown(bench: Bench) -> None:
    bench.failures.append(ConnectionError("lost"))
    for _ in range(2):
        async with _raises(SagaFlowError, "outcome_unknown"):
            await bench.call(1, "key")
    _same(bench.effects, [])


@_case
async def other_tenants_and_calls_without_keys_do_not_collide(bench: Bench) -> None:
    for engine in (bench.engine, await bench.connect("two")):
        await bench.call(1, "key", engine)
        await bench.call(1, None, engine)
    _same(bench.effects, [1] * 4)


@_case
async def one_of_many_connections_wins_a_key(bench: Bench) -> None:
    engines = [bench.engine, await bench.connect(), await bench.connect()]
    for value in range(5):
        await asyncio.gather(*(bench.call(value, f"key {value}", engine) for engine in engines * 2))
    _same(bench.effects, list(range(5)))


@_case
async def attempts_are_recorded_once_each(bench: Bench) -> None:
    bench.failures.append(Refused("not yet"))
    answer = await bench.call(retry=Retry(attempts=2, delay=0))
    (step,) = await bench.engine.journal.read(queries.steps_of(answer.run_id or ""))
    _same([attempt["outcome"] for attempt in step.detail["attempts"]], ["failed", "completed"])
    async with _raises(Stale):
        await bench.engine.journal.write(lambda tx: tx.move_step(step._replace(status="started"), "completed"))


@_case
async def only_an_open_run_of_the_tenant_can_be_cancelled(bench: Bench) -> None:
    engine = bench.engine
    run, finished = await bench.open_run(owner=engine.owner.id), await bench.close_run(await bench.open_run())
    goes_forward = queries.goes_forward(run.id, engine.owner.id)
    for run_id, tenant in ((finished.id, "one"), ("unknown", "one"), (run.id, "two")):
        _same(await decisions.cancel(engine, run_id, tenant=tenant), False)
    _same(bool(await engine.journal.read(goes_forward)), True)
    _same(await decisions.cancel(engine, run.id, tenant="one"), True)
    _same(bool(await engine.journal.read(goes_forward)), False)


@_case
async def a_run_closes_once_with_its_event(bench: Bench) -> None:
    run = await bench.open_run()
    await bench.close_run(run)
    for status in ("completed", "failed"):
        async with _raises(Stale):
            await bench.close_run(run, status)
    await bench.engine.journal.write(lambda tx: closing.add_event(tx, run, f"{run.id}:completed", "again", {}))
    _same((await bench.engine.run(run.id)).status, "completed")
    _same([event.type for event in await bench.outbox()], ["saga.completed"])


@_case
async def a_close_that_fails_changes_nothing_and_spares_its_batch(bench: Bench) -> None:
    run, other = await bench.open_run(), await bench.open_run()

    def close_badly(tx: Transaction) -> None:
        closing.close(tx, run, "completed")
        tx.add_run(run)  # the database must refuse a second row with this id

    write = bench.engine.journal.write
    outcomes = await asyncio.gather(
        write(close_badly), write(lambda tx: closing.close(tx, other, "completed")), return_exceptions=True
    )
    _same([isinstance(outcome, Exception) for outcome in outcomes], [True, False])
    _same((await bench.engine.run(run.id)).status, "running")
    _same([event.run_id for event in await bench.outbox()], [other.id])


@_case
async def the_outbox_lists_oldest_first_until_delivered(bench: Bench) -> None:
    for tenant in ("one", "two", "one"):
        await bench.close_run(await bench.open_run(tenant=tenant))
        await asyncio.sleep(0.02)  # ids are ordered by the millisecond
    events = await bench.outbox()
    _same([event.tenant for event in events], ["one", "two", "one"])
    _same(await bench.outbox(1, events[0].id), [events[1]])
    await bench.engine.journal.write(lambda tx: tx.remove_events(events[:2]))
    _same(await bench.outbox(), events[2:])


@_case
async def only_the_runs_of_an_owner_that_is_gone_become_due(bench: Bench) -> None:
    engine, other = bench.engine, await bench.connect()
    owner = other.owner._replace(id=other.new_id(), at=0.0)  # older than this process, so not taken for it
    other.journal.driver.owners.hold(owner)
    await other.journal.write(lambda tx: tx.put_owner(owner))
    abandoned = await bench.open_run(owner=owner.id)
    await bench.open_run(owner=engine.owner.id)
    await bench.open_run("durable", wake_at=engine.clock.now() + 3600)

    async def due() -> list[str]:
        await takeover.reap(engine)
        runs = await engine.journal.read(queries.due_runs(bench.server, None, engine.clock.now(), 10))
        return [run.id for run in runs]

    _same(await due(), [])
    other.journal.driver.owners.release(owner)
    async with asyncio.timeout(engine.limits.wait):
        while not (found := await due()):
            await asyncio.sleep(0.05)
    _same(found, [abandoned.id])


@_case
async def values_come_back_whole_on_another_connection(bench: Bench) -> None:
    values = ["nul\0 lone\ud800 snow\N{SNOWMAN} '%s?", "x" * 300_000, {"password": "open sesame", "n": 2**70}]
    answers = [await bench.call(value) for value in values]
    other = await bench.connect()
    for value, answer in zip(values, answers, strict=True):
        step = await other.step(answer.step_id or "")
        action = Action(name="write", kind="irreversible", run=lambda _: asyncio.sleep(0))
        _same((await Work.of(other, action, step)).arguments.data, {"value": value})
        _same(await other.value(step.result or ""), value)
        _same("open sesame" in repr(step), False)


@_case
async def signals_are_taken_once_in_the_order_sent(bench: Bench) -> None:
    run = await bench.open_run("durable")
    for payload in (1, 2):
        await decisions.signal(bench.engine, run.id, "event", payload)
    taken = [await bench.engine.journal.write(lambda tx: tx.take_signal(run.id, "event", None)) for _ in range(3)]
    _same(taken, ["1", "2", None])


@_case
async def a_turn_has_one_holder(bench: Bench) -> None:
    engine, other = bench.engine, await bench.connect()
    mine = Turn(bench.server, engine.owner.id, "first", "one", "tester")
    theirs = mine._replace(owner=other.owner.id, ticket="second")
    _same(await engine.journal.write(lambda tx: tx.take_turn(mine)), None)
    _same(await other.journal.write(lambda tx: tx.take_turn(theirs)), mine)
    await engine.journal.write(lambda tx: tx.end_turn(mine))
    _same(await other.journal.write(lambda tx: tx.take_turn(theirs)), None)


@_case
async def search_finds_every_word_newest_first(bench: Bench) -> None:
    answers = [await bench.call(text) for text in ("invoice 4021", "invoice 77", "late invoice 4021")]
    search = history.search_for(bench.engine, "invoice 4021", server=bench.server)
    steps, _ = await history.page(bench.engine, search)
    _same([step.id for step in steps], [answers[2].step_id, answers[0].step_id])


JOURNAL_CASES = tuple(_CASES)


async def check_journal(journal: Source, cases: str | Iterable[str] = JOURNAL_CASES) -> None:
    """Raises at the first case that a journal fails. Give it a scratch one: the cases leave their rows.

    `journal` is a location, or a function that returns a new driver for the same database each time.
    """
    names = [cases] if isinstance(cases, str) else list(cases)
    if not names or not _CASES.keys() >= set(names):
        raise UsageError(f"cases takes one or more names from JOURNAL_CASES, not {names!r:.200}.")
    for name in names:
        async with AsyncExitStack() as stack:
            bench = Bench(journal, stack)
            try:
                async with asyncio.timeout(_CASE_SECONDS_MAX):
                    bench.engine = await bench.connect()
                    await _CASES[name](bench)
            except Exception as error:
                error.add_note(f"in the journal conformance case {name}")
                raise
