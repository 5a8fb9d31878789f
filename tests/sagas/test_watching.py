"""Observers, spans and explanations. A number is that of the sagaflow-js behaviour that the test covers."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from sagaflow_mcp import Observer, SagaFlowError, SizeGuard, step
from tests.sagas.kit import failure


def declare(flow, shop):
    put = shop.tool(flow)

    @flow.saga
    async def order(items: list[str]) -> None:
        for item in items:
            await put(item)

    return order


async def test_59_observers_see_each_change_and_one_that_raises_disturbs_nothing(make_flow, shop):
    seen = []

    class Broken(Observer):
        def on_step(self, step):
            raise RuntimeError

        on_run = on_step

    class Listener(Observer):
        def on_step(self, step):
            seen.append(f"{step.name} {step.status}")

        def on_run(self, run):
            seen.append(run.status)

    async with make_flow(observers=[Broken(), Listener()]) as flow:
        await declare(flow, shop)(["a"])
    assert seen == ["running", "order started", "put started", "put completed", "order completed", "completed"]


async def test_60_the_size_guard_only_warns(make_flow, shop, caplog):
    async with make_flow(observers=[SizeGuard()]) as flow:
        await declare(flow, shop)(["x" * 1000, "x" * 1024 * 1024])
    assert [record.message.split()[1] for record in caplog.records if "guard" in record.message] == ["put#2"]


async def test_runs_steps_and_undos_have_spans_without_arguments(flow, shop, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    await failure(declare(flow, shop)(["private", "no private"]))
    spans = exporter.get_finished_spans()
    assert [(span.name, span.attributes["sagaflow.status"]) for span in spans] == [
        ("sagaflow.step put", "completed"),
        ("sagaflow.step put#2", "failed"),
        ("sagaflow.run order", "failed"),
        ("sagaflow.undo put", "undone"),
    ]
    assert spans[0].parent.span_id == spans[2].context.span_id
    assert not any("private" in span.to_json() for span in spans)


async def test_61_a_run_is_explained_as_text_or_mermaid(flow, shop):
    @flow.saga
    async def order() -> None:
        await step('a"] --> <b>', lambda: shop.put("a"), undo=shop.take)
        await step("car", lambda: shop.put("no\x1b[2J\ncar"), undo=shop.take)

    run_id = (await failure(order())).run_id
    text, mermaid = await flow.explain(run_id), await flow.explain(run_id, "mermaid")
    assert text.startswith(f"order (run {run_id}): compensated") and "2. car: failed" in text
    assert len(text.splitlines()) == 4 and "\x1b" not in text
    name = "a#34;#93; --#62; #60;b#62;"
    assert mermaid.splitlines() == [
        "flowchart TD",
        '  s0(["order"])',
        f'  s0 --> s1["{name}: undone"]',
        '  s1 --> s2["car: failed"]',
        f'  s2 -.-> u1["undo {name}: undone"]',
        '  u1 --> ending(["compensated"])',
    ]
    with pytest.raises(SagaFlowError, match="there is no step or run"):
        await flow.explain("r0")
