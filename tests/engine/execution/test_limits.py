"""The stated limits, and how storage and work grow."""

from decimal import Decimal
from typing import Annotated

import pytest
from django.apps import apps
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import END, START, InvalidAnswer, InvalidState, Review, runs
from agentflow.models import Run
from agentflow.models.once_result import OnceResult
from agentflow.testing import drain
from tests.support.kit import ask, build, chain, decide, deploy, each, events, flow, node, paid, pay, sets, state_of

pytestmark = pytest.mark.django_db
KB, MB = "k" * 1000, "m" * 1_000_000


def stored():
    models = apps.get_app_config("agentflow").get_models()
    return sum(len(str(value)) for model in models for row in model.objects.values_list() for value in row)


def looping(step, count):
    graph = build(node("step", step))
    graph.edge(START, "step")
    graph.route("step", lambda total: END if total == count else "step", ["step", END])
    return deploy(graph)


def test_max_branches(settings):
    settings.AGENTFLOW = {"MAX_BRANCHES": 3}
    assert runs.invoke(each("a"), {"items": [1] * 3}).status == "completed"
    run = runs.invoke("flow", {"items": [1] * 4})
    assert "MAX_BRANCHES" in run.error and not run.children.exists()
    assert runs.advance(runs.retry(runs.edit(run, {"items": [1]}))).status == "completed"


def test_max_depth(settings):
    settings.AGENTFLOW = {"MAX_DEPTH": 2}
    assert runs.invoke(each(node("sub", chain("a"))), {"items": [1]}).status == "completed"
    assert "MAX_DEPTH" in runs.invoke(each(node("sub", chain(node("deeper", chain("a"))))), {"items": [1]}).error


def test_max_state_bytes_binds_every_way_in(settings):
    settings.AGENTFLOW = {"MAX_STATE_BYTES": 1500}
    run = runs.invoke(flow(ask(edit=["other"])), {"text": KB})
    for call in (
        lambda: runs.start("flow", {"text": KB, "other": KB}),
        lambda: runs.start("flow", {"text": "é" * 1000}),
        lambda: runs.edit(run, {"other": KB}),
        lambda: runs.fork(run.head, {"other": KB}),
        lambda: decide(run, changes={"other": KB}),
    ):
        with pytest.raises((InvalidState, InvalidAnswer), match="MAX_STATE_BYTES"):
            call()
    assert (Run.objects.count(), run.pending.count()) == (1, 1)


def test_max_state_bytes_binds_steps_and_joins_but_not_replaced_values(settings):
    settings.AGENTFLOW = {"MAX_STATE_BYTES": 2500}
    assert "MAX_STATE_BYTES" in runs.invoke(looping(lambda: pay(1) or {"log": [KB], "total": 1}, 9)).error
    assert paid() == [1, 1]
    assert "MAX_STATE_BYTES" in runs.invoke(each(sets("a", log=[KB])), {"items": [1, 2, 3]}).error
    assert runs.invoke(looping(lambda total=0: {"text": KB + str(total), "total": 1}, 9)).status == "completed"


def test_storage_grows_by_what_changed():
    run = runs.start(looping(lambda: {"log": [KB], "total": 1}, 200), {"text": MB})
    before = stored()
    assert len(runs.advance(run).state["log"]) == 200
    assert before < 1.1 * len(MB)
    assert stored() - before < 200 * 1500


def test_returning_an_unchanged_value_does_not_store_it_again():
    runs.invoke(looping(lambda text: {"text": text, "total": 1}, 5), {"text": MB})
    assert stored() < 2.2 * len(MB)


def test_children_forks_and_turns_do_not_copy_the_state():
    run = runs.invoke(each(node("sub", chain("a")), release=False), {"text": MB, "items": [1] * 5}, thread="t")
    runs.advance(runs.fork(run.history()[1], {"n": 1}))
    assert runs.invoke("flow", thread="t").state["text"] == MB
    assert stored() < 1.2 * len(MB)


def test_every_checkpoint_of_a_long_run_has_its_own_state():
    run = runs.invoke(looping(lambda total=0: {"log": [str(total)], "text": KB * 5 + str(total), "total": 1}, 150))
    for count, one in list(enumerate(run.history()))[1::7]:
        assert one.state == {"log": list(map(str, range(count))), "text": KB * 5 + str(count - 1), "total": count}


@pytest.mark.parametrize("shape", ["loop", "map"])
def test_queries_grow_no_faster_than_the_work(shape):
    def queries(size):
        graph = each("a", limit=3) if shape == "map" else looping(lambda: {"total": 1}, size)
        with CaptureQueriesContext(connection) as made:
            assert runs.invoke(graph, {"items": [1] * size}).status == "completed"
        return len(made)

    assert queries(60) <= 6.5 * queries(10)


@pytest.mark.parametrize("amount", ["1e999999999", "-1.5e-999999999"])
def test_a_decimal_too_long_to_print_is_refused(amount):
    with pytest.raises(InvalidState, match=r"'amount'.*exponent"):
        runs.start(flow("a"), {"amount": amount})


def test_only_a_decimal_is_refused_for_its_exponent():
    graph = flow("a", state=state_of(receipts=list[dict[str, Decimal]]))
    receipts = [{"7E-2024": Decimal("1e999"), "3F2504E0-4F89-41D3-9A0E-030582330155": Decimal(5)}]
    assert runs.invoke(graph, {"receipts": receipts}).state["receipts"] == receipts
    with pytest.raises(InvalidState, match="exponent"):
        runs.start(graph, {"receipts": [{"a": Decimal("1e1000")}]})


@pytest.mark.parametrize("value", [KB, ""])
def test_max_emitted_bytes_stops_a_step_that_emits_for_ever(settings, value):
    settings.AGENTFLOW = {"MAX_EMITTED_BYTES": 20_000, "MAX_STATE_BYTES": 2000}

    def babble(ctx):
        while True:
            ctx.emit(value)

    run = runs.invoke(flow(babble))
    assert "MAX_EMITTED_BYTES" in run.error
    assert 10 < len(events(run, "custom")) < 100


def test_an_emitted_value_and_a_once_result_are_measured_in_bytes(settings):
    settings.AGENTFLOW = {"MAX_STATE_BYTES": 2000}
    for step in (lambda ctx: ctx.emit("字" * 1000), lambda ctx: ctx.once("big", lambda: "字" * 1000)):
        assert "MAX_STATE_BYTES" in runs.invoke(flow(node("step", step))).error


@pytest.mark.parametrize("limit", [None, 2])
def test_branches_stop_once_their_join_is_certain_to_be_too_large(settings, limit):
    settings.AGENTFLOW, ran = {"MAX_STATE_BYTES": 35_000}, []

    def fetch(item):
        ran.append(item)
        return {"log": [KB * 10]}

    run = runs.invoke(each(fetch, limit=limit), {"items": list(range(20))})
    assert (run.status, len(ran), run.moving) == ("failed", 4, 0) and "MAX_STATE_BYTES" in run.error

    settings.AGENTFLOW = {}
    assert runs.advance(runs.retry(run)).status == "completed"
    assert sorted(ran) == list(range(20))


def test_a_join_through_a_reducer_of_the_hosts_stops_reading_once_it_is_too_large(settings, monkeypatch):
    settings.AGENTFLOW, reduced = {"MAX_STATE_BYTES": 35_000}, []
    monkeypatch.setattr("agentflow.engine.execution.joining._READ_BYTES", 20_000)
    state = state_of(items=list[int], item=int, text=Annotated[str, lambda old, new: reduced.append(1) or old + new])
    run = runs.invoke(each(sets("fetch", text=KB * 10), state=state), {"items": list(range(20))})
    assert (run.status, len(reduced)) == ("failed", 3) and "MAX_STATE_BYTES" in run.error


def test_once_results_are_written_once_each_and_hide_the_run_from_format_1(transactional_db):
    calls = []

    def many(ctx):
        for number in range(50):
            ctx.once(f"call\x00{number}", lambda number=number: calls.append(number) or KB)
        ctx.ask("sure", Review("Sure?"))

    run = runs.invoke(flow(many, ask()))
    assert (run.memo, OnceResult.objects.count()) == ("{}", 50)
    assert run.version > 1  # which is all that a worker of format 1 looks at

    drain()
    run = decide(run)
    assert (calls, run.pending.get().key, run.version) == (list(range(50)), "review", 1)
