from decimal import Decimal
from typing import Annotated, TypedDict

import pytest

from agentflow import END, START, Conflict, InvalidAnswer, InvalidState, append, runs
from agentflow.models import Run, Tag
from agentflow.testing import assert_path
from tests.support.kit import ask, build, chain, decide, deploy, flaky, flow, node, sets, state_of

pytestmark = pytest.mark.django_db


class Inner(TypedDict, total=False):
    text: str
    query: str
    price: int
    scratch: str
    notes: Annotated[list[str], append]


def nested(depth, *nodes):
    graph = chain(*nodes)
    for level in range(depth):
        graph = chain(node(f"level{level}", graph))
    return deploy(graph)


def test_only_the_childs_updates_come_back():
    run = runs.invoke(flow("a", node("sub", chain("b", sets("add", total=2))), "c"), {"total": 5})
    assert run.state == {"log": ["a", "b", "c"], "total": 7}
    assert (run.children.get().parent, Tag.objects.get().run, runs.incomplete().count()) == (run, run, 0)
    assert_path(run, ["a", "b", "add", "c"])


def test_keys_of_the_same_name_are_shared_and_the_rest_are_private():
    inner = chain(node("work", lambda state: {"text": str(dict(state)), "scratch": "x"}), state=Inner)
    run = runs.invoke(flow(node("sub", inner)), {"text": "hi", "n": 1})
    assert run.state == {"text": "{'text': 'hi', 'notes': []}", "n": 1, "log": []}


def test_takes_and_gives_rename_compute_and_convert():
    def work(query, price, text="unshared"):
        return {"notes": [query, text], "price": price + 1, "text": "private"}

    takes, gives = {"query": "text", "price": lambda n: n * 2}, {"notes": "log", "price": "amount"}
    graph = flow("a", node("sub", chain(work, state=Inner), takes=takes, gives=gives))
    run = runs.invoke(graph, {"text": "hi", "n": 2})
    assert run.state == {"text": "hi", "n": 2, "amount": Decimal(5), "log": ["a", "hi", "unshared"]}


def test_a_growing_list_given_to_a_plain_key_arrives_whole():
    inner = chain(sets("a", notes=["a"]), sets("b", notes=["b"]), state=Inner)
    graph = flow(node("sub", inner, gives={"notes": "found"}), state=TypedDict("Outer", {"found": list[str]}))
    assert runs.invoke(graph).state == {"found": ["a", "b"]}


def test_a_value_that_does_not_fit_the_other_side_fails_by_its_key():
    inner = chain(sets("work", query="x"), state=Inner)
    for options, key in [({"takes": {"price": "text"}}, "'price'"), ({"gives": {"query": "n"}}, "'n'")]:
        run = runs.invoke(flow(node("sub", inner, **options)), {"text": "x"})
        assert run.status == "failed" and key in run.error


def test_a_pause_resumes_at_the_innermost_step():
    run = runs.invoke(nested(3, "a", ask(edit=["n"]), "b"))
    assert (run.pending.get().path, run.next) == ("level2/level1/level0/review", ["review"])
    assert decide(run, changes={"n": 1}).state == {"log": ["a", "b"], "n": 1}


def test_a_failure_deep_inside_is_retried_there():
    run = runs.invoke(nested(2, "a", flaky(1)[0]))
    assert "level1/level0/flaky" in run.reason
    assert runs.advance(runs.retry(run)).state["log"] == ["a", "flaky"]


def test_a_rejection_or_a_cancellation_reaches_every_level():
    graph = nested(2, ask())
    decide(runs.invoke(graph), "reject")
    runs.cancel(runs.invoke(graph))
    assert sorted(Run.objects.values_list("status", flat=True)) == ["cancelled"] * 3 + ["rejected"] * 3


def test_each_visit_to_a_subgraph_starts_afresh_and_a_route_sees_its_result():
    inner = chain(node("work", lambda notes: {"notes": [f"after {len(notes)}"]}), state=Inner)
    graph = build(node("sub", inner, gives={"notes": "log"}))
    graph.edge(START, "sub")
    graph.route("sub", lambda log: END if len(log) == 2 else "sub", ["sub", END])
    assert runs.invoke(deploy(graph)).state["log"] == ["after 0", "after 0"]


def test_max_steps_stops_a_loop_of_subgraphs():
    graph = build(node("sub", chain("a")), max_steps=5)
    graph.edge(START, "sub", "sub")
    assert runs.invoke(deploy(graph)).error.startswith("StepLimitExceeded")


def test_a_key_that_returns_through_a_reducer_cannot_be_replaced_in_a_child():
    run = runs.invoke(nested(2, "a", ask(edit=["log"])))
    child = run.pending.get().run
    for change in (lambda: runs.edit(child, {"log": []}), lambda: runs.fork(child.head, {"log": []})):
        with pytest.raises(InvalidState, match="'log'"):
            change()
    with pytest.raises(InvalidAnswer, match="log"):
        decide(run, changes={"log": []})
    assert decide(run, changes={"log": ["a"]}).state["log"] == ["a"]


def test_release_reaches_the_children():
    run = runs.release(runs.invoke(nested(1, flaky(1)[0])))
    for verb in (runs.retry, runs.cancel, lambda child: runs.edit(child, {"n": 1})):
        with pytest.raises(Conflict):
            verb(run.children.get())


def test_a_subgraph_that_is_also_registered_keeps_to_its_parents_thread():
    inner = flow(ask(), name="inner", inputs=["n"], release=False)
    alone = runs.invoke(inner, thread="t")
    assert decide(runs.invoke(flow(node("sub", inner)), {"text": "x"}, thread="t")).status == "completed"
    assert (runs.tag(inner, "t"), list(runs.incomplete())) == (None, [alone])


def test_a_childs_plain_key_reaches_a_parents_reducer_as_each_update():
    inner = chain(sets("a", price=2), sets("b", price=3), state=Inner)
    assert runs.invoke(flow(node("sub", inner, gives={"price": "total"})), {"total": 10}).state["total"] == 15


def test_a_subgraph_takes_an_append_key_that_is_still_empty():
    inner = chain(node("count", lambda lines: {"n": len(lines)}), state=state_of(lines=list[str], n=int))
    assert runs.invoke(flow(node("sub", inner, takes={"lines": "log"}))).state["n"] == 0
