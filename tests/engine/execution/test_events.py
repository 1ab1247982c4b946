"""Events, streams, signals and spans."""

import dataclasses
import threading
import time
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from pydantic import BaseModel

from agentflow import Retry, reviews, runs, signals
from agentflow.engine.execution import failure, side_writes
from agentflow.testing import drain
from tests.support.kit import ask, boom, chain, decide, each, events, fan, flaky, flow, fresh, node, sets

pytestmark = pytest.mark.django_db


@dataclasses.dataclass
class Progress:
    done: int


class Price(BaseModel):
    amount: Decimal


def kinds(run):
    return [event.kind for event in events(run)]


def emitting(*values):
    def step(ctx):
        for value in values:
            ctx.emit(value)

    return step


def test_the_log_tells_the_whole_story_in_order():
    run = runs.invoke(flow(flaky(1, retry=Retry(2, 0))[0], ask(), "b"), pause_before=["b"])
    run = runs.advance(runs.resume(runs.edit(decide(run), {"n": 1})))
    assert [kind for kind in kinds(run) if kind != "step"] == [
        *("started", "retry", "waiting", "answered", "waiting", "edited", "resumed", "completed")
    ]
    numbers = [event.seq for event in events(run)]
    assert numbers == sorted(set(numbers))
    assert "forked" in kinds(runs.fork(run.head))


def test_a_step_event_points_at_its_checkpoint():
    run = runs.invoke(flow(sets("a", amount=Decimal("1.50")), "b"))
    event = events(run, "step")[0]
    assert (event.node, event.path, event.attempt) == ("a", "a", 1)
    assert event.data == {"checkpoint": str(run.history()[1].id), "next": ["b"], "update": {"amount": "1.50"}}


def test_emitted_values_keep_their_type_and_come_before_their_step():
    run = runs.invoke(flow(emitting("a\x00", {"k": [1]}, Progress(3), Price(amount=Decimal("1.5")))))
    assert [(event.type, event.data) for event in events(run, "custom")] == [
        ("", "a\x00"),
        ("", {"k": [1]}),
        ("Progress", {"done": 3}),
        ("Price", {"amount": "1.5"}),
    ]
    assert (kinds(run), run.state) == (["started", *["custom"] * 4, "step", "completed"], {"log": []})


def test_an_emitted_value_is_taken_as_it_was_and_survives_a_rollback():
    def step(ctx):
        progress = {"done": ctx.attempt}
        ctx.emit(progress, wait=True)
        progress["done"] = 0
        raise TimeoutError

    run = runs.invoke(flow(step, retry=Retry(2, 0)))
    assert [(event.attempt, event.data) for event in events(run, "custom")] == [(1, {"done": 1}), (2, {"done": 2})]


@pytest.mark.parametrize("value", [object(), "\ud800", Progress], ids=["object", "surrogate", "class"])
def test_a_value_that_cannot_be_emitted_fails_the_step(value):
    assert "emit" in runs.invoke(flow(emitting(value))).error


def test_a_runs_events_include_its_childrens():
    run = runs.invoke(fan([node("sub", chain(emitting("deep")))], ["b"]))
    assert [event.path for event in events(run, "custom")] == ["sub/step"]
    assert (kinds(run).count("started"), kinds(run).count("completed")) == (1, 1)
    branch = next(child for child in run.children.all() if child.children.exists())
    assert "sub/step" in (paths := {event.path for event in events(branch)}) and "b" not in paths


def test_a_client_that_reconnects_gets_the_rest_once_in_order():
    run = runs.invoke(flow(emitting(*"abcdef"), ask(), node("more", emitting(*map(str, range(1200))))))
    stream = runs.stream(run)
    first = list(islice(stream, 5))
    stream.close()
    decide(run)
    rest = list(runs.stream(run, after=first[-1].seq))
    assert [event.seq for event in first + rest] == [event.seq for event in events(run)]
    assert (sum(event.kind == "custom" for event in first + rest), rest[-1].kind) == (1206, "completed")
    assert list(runs.stream(run, after=rest[-1].seq)) == list(runs.stream(run, after=10**12)) == []


@pytest.mark.parametrize(("last", "kind"), [("a", "completed"), (boom, "failed"), (ask(), "waiting")])
def test_following_ends_when_the_run_rests(last, kind):
    async def collect():
        return [event.kind async for event in runs.astream(run)]

    run = runs.start(flow(last))
    stream = runs.stream(run)
    assert kinds(run) == [next(stream).kind] == ["started"]
    drain()
    assert ["started", *(event.kind for event in stream)] == async_to_sync(collect)() == kinds(run)
    assert kinds(run)[-1] == kind


def test_on_event_gets_each_event_once_across_invoke_and_advance():
    seen = []
    run = runs.invoke(each(emitting("x"), ask()), {"items": [1]}, on_event=seen.append)
    assert [event.seq for event in seen] == [event.seq for event in events(run)]
    reviews.answer(run.pending.get(), by=None)
    runs.advance(run, on_event=seen.append)
    assert [event.kind for event in seen][-1] == "completed" and len({event.seq for event in seen}) == len(seen)


def test_an_error_in_on_event_reaches_the_caller_and_spares_the_run():
    run = runs.start(flow("a", "b"))
    with pytest.raises(ValueError, match="boom"):
        runs.advance(run, on_event=lambda event: boom())
    assert runs.advance(run).state["log"] == ["a", "b"]


@pytest.fixture
def heard():
    found = []

    def broken(**_):
        boom()

    def note(run=None, pending=None, **_):
        found.append(("run", run.status) if run else (pending.key, pending.status))

    pairs = [
        (signal, receiver)
        for signal in (signals.run_finished, signals.response_requested, signals.response_answered)
        for receiver in (broken, note)
    ]
    for signal, receiver in pairs:
        signal.connect(receiver)
    yield found
    for signal, receiver in pairs:
        signal.disconnect(receiver)


def test_signals_are_sent_once_after_commit_whatever_other_receivers_do(transactional_db, heard):
    run = runs.invoke(fan([node("sub", chain(ask()))], ["b"]))
    with transaction.atomic():
        runs.cancel(run)
        transaction.set_rollback(True)
    with transaction.atomic():
        reviews.answer(run.pending.get(), by=None)
        assert heard == [("review", "open")]
    runs.advance(run)
    assert heard == [("review", "open"), ("review", "answered"), ("run", "completed")]


def test_run_finished_is_sent_for_every_ending(heard, django_capture_on_commit_callbacks):
    with django_capture_on_commit_callbacks(execute=True):
        decide(runs.invoke(flow(ask())), "reject")
        runs.cancel(runs.start("flow"))
        runs.invoke(flow(boom))
    assert [status for what, status in heard if what == "run"] == ["rejected", "cancelled", "failed"]


def test_a_steps_on_commit_runs_once_and_its_error_does_not_repeat_the_step(transactional_db):
    calls = []

    def step(ctx):
        transaction.on_commit(lambda: calls.append(ctx.attempt) or boom())
        if ctx.attempt == 1:
            raise TimeoutError
        return {"log": ["step"]}

    run = runs.invoke(flow(step, "next", retry=Retry(5, 0, classify=lambda _: True)))
    assert (calls, fresh(run).status, run.state["log"]) == ([2], "completed", ["step", "next"])


def test_each_attempt_is_a_span_and_each_run_one_trace(monkeypatch):
    trace = pytest.importorskip("opentelemetry.trace")
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = sdk.TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # set_tracer_provider cannot be undone

    def call():
        trace.get_tracer("host").start_span("http").end()

    step, _ = flaky(1, TimeoutError("hunter2"), retry=Retry(2, 0))
    decide(runs.invoke(flow(step, ask(), node("sub", chain(call)))))
    runs.invoke(flow("other"))
    *spans, other = exporter.get_finished_spans()
    assert [span.name for span in spans] == ["flow flaky", "flow flaky", "http", "flow sub/call"]
    assert [span.status.is_ok for span in spans] == [False, True, True, True]
    assert spans[2].parent.span_id == spans[3].context.span_id
    assert len({span.context.trace_id for span in spans} - {other.context.trace_id}) == 1
    assert "hunter2" not in spans[0].to_json()


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_invoke_goes_on_though_an_events_writer_takes_the_lock_after_its_attempt(monkeypatch):
    on_its_way, recorded, holding = threading.Event(), threading.Event(), threading.Event()
    locked, fenced = side_writes.locked, failure.fenced

    @contextmanager
    def late(run, **options):
        on_its_way.set()
        recorded.wait(30)
        with locked(run, **options) as found:
            holding.set()
            time.sleep(0.2)
            yield found

    @contextmanager
    def recording(run):
        with fenced(run) as found:
            yield found
        recorded.set()
        assert holding.wait(30)

    def step(ctx):
        if ctx.attempt == 1:
            ctx.emit("trying")
            on_its_way.wait(30)
            raise ConnectionError

    monkeypatch.setattr(side_writes, "locked", late)
    monkeypatch.setattr(failure, "fenced", recording)
    assert runs.invoke(flow(node("step", step, retry=Retry(2, delay=0)))).status == "completed"
