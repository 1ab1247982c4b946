"""edit, fork and history."""

import pytest

from agentflow import END, START, AlreadyAnswered, Conflict, InvalidState, Review, Sleep, reviews, runs
from agentflow.models import Checkpoint, Run
from agentflow.testing import assert_path, drain
from tests.support.kit import (
    after,
    ask,
    boom,
    build,
    chain,
    decide,
    deploy,
    each,
    fan,
    flaky,
    flow,
    fresh,
    node,
    paid,
    pay,
)

pytestmark = pytest.mark.django_db


def say(text):
    return {"log": [text]}


def routed():
    graph = build("first", ask("small"), ask("big"))
    graph.edge(START, "first")
    graph.route("first", lambda n: "big" if 10 // n < 2 else "small", ["small", "big"])
    graph.edge("small", END)
    graph.edge("big", END)
    return runs.invoke(deploy(graph), {"n": 1})


def child_at(run, name):
    return Checkpoint.objects.filter(node=name, run__thread=run.thread, run__fork_label=run.fork_label).latest("id")


def test_a_fork_grows_beside_its_untouched_source():
    run = runs.invoke(flow("a", say), {"text": "b"}, thread="t")
    before, point = list(Checkpoint.objects.filter(run=run).values()), after(run, "a")
    fork = runs.advance(runs.fork(point, {"text": "c"}))
    assert (fresh(run).state["log"], fork.state["log"]) == (["a", "b"], ["a", "c"])
    assert (fork.thread, fork.fork_label, fork.parent) == ("t", "b", None)
    assert [one.kind for one in fork.history()] == ["input", "step", "fork", "step"]
    assert (fork.history()[:2], fork.history()[2].parent) == (run.history()[:2], point)
    assert list(Checkpoint.objects.filter(run=run).values()) == before
    assert [runs.tag("flow", "t", version).run for version in (1, 2)] == [run, fork]


def test_every_checkpoint_can_be_forked_to_the_same_end():
    graph = fan(["a", node("sub", chain("x", ask(when=lambda: False), "y"))], ["b", node("nap", Sleep(0))])
    run = runs.invoke(graph)
    runs.advance(runs.fork(child_at(run, "x")))
    for checkpoint in list(Checkpoint.objects.all()):
        fork = runs.advance(runs.fork(checkpoint))
        assert (fork.status, fork.parent, fork.state) == ("completed", None, run.state), checkpoint


def test_fork_labels_go_past_z():
    run = runs.invoke(flow("a"))
    labels = [runs.fork(run.head).fork_label for _ in range(28)]
    assert (labels[:2], len({*labels, "a"})) == (["b", "c"], 29)


def test_a_fork_repeats_business_writes_and_undoes_none():
    runs.advance(runs.fork(runs.invoke(flow(pay), {"amount": 1}).history()[0], {"amount": 2}))
    assert paid() == [1, 2]


def test_changes_replace_values_with_no_reducer():
    run = runs.invoke(flow("a", "b", ask(), "c"), {"total": 5})
    fork = runs.fork(run.head, {"log": ["x"], "total": 1})
    edited = runs.edit(run, {"log": ["a"], "total": 2})
    assert (edited.head.kind, edited.head.parent, run.head.state["log"]) == ("edit", run.head, ["a", "b"])
    assert decide(runs.advance(edited)).state == {"log": ["a", "c"], "total": 2}
    assert decide(runs.advance(fork)).state == {"log": ["x", "c"], "total": 1}


def test_the_route_is_chosen_again_on_the_new_state():
    run = routed()
    assert runs.advance(runs.fork(run.head, {"n": 9})).next == ["big"]
    assert runs.advance(runs.edit(run, {"n": 9})).next == ["big"]
    assert runs.advance(runs.edit(run, {"n": 1})).next == ["small"]


@pytest.mark.parametrize(("changes", "named"), [({"n": "x"}, "'n'"), ({"nn": 1}, "'nn'"), ({"n": 0}, "ZeroDivision")])
def test_an_invalid_edit_or_fork_writes_nothing(changes, named):
    run = routed()
    for call in (lambda: runs.edit(run, changes), lambda: runs.fork(run.head, changes)):
        with pytest.raises(InvalidState, match=named):
            call()
    assert (Run.objects.get().head, Checkpoint.objects.count(), run.pending.count()) == (run.head, 2, 1)


def test_an_edit_withdraws_the_question_and_asks_on_the_new_values():
    run = runs.invoke(flow(node("pay", pay, approval=Review("Pay {amount}?"))), {"amount": 900})
    old = run.pending.get()
    run = runs.advance(runs.edit(run, {"amount": 4900}))
    with pytest.raises(AlreadyAnswered, match="withdrawn"):
        reviews.answer(old, by=None)
    assert (run.pending.get().title, paid()) == ("Pay 4900?", [])


def test_an_edit_leaves_a_paused_run_paused_and_a_failed_run_failed():
    paused, failed = runs.invoke(flow(say), pause_before=["say"]), runs.invoke("flow")
    assert [runs.advance(runs.edit(run, {"text": "x"})).status for run in (paused, failed)] == ["waiting", "failed"]
    assert runs.advance(runs.resume(paused)).state["log"] == runs.advance(runs.retry(failed)).state["log"] == ["x"]


def test_an_edit_moves_the_end_of_a_sleep():
    run = runs.invoke(flow(node("nap", Sleep(lambda n: n))), {"n": 1000})
    assert runs.advance(runs.edit(run, {"n": 0})).status == "completed"


def test_goto_skips_a_failed_step():
    run = runs.invoke(flow("a", boom, "b"))
    with pytest.raises(InvalidState, match="'boom'"):
        runs.edit(run, {}, goto="bom")
    assert runs.edit(run, {}, goto="b").next == ["b"]
    assert_path(runs.advance(runs.retry(runs.edit(run, {"n": 1}))), ["a", "b"])


def test_goto_cannot_leave_a_branch():
    child = runs.invoke(fan([boom], ["other"])).children.get(status="failed")
    for target in ("split", END):
        with pytest.raises(InvalidState):
            runs.edit(child, {}, goto=target)
    runs.edit(child, {}, goto="join")
    assert runs.advance(runs.retry(child.parent)).state["log"] == ["split", "other", "join"]


def test_edit_refuses_released_split_and_merged_runs_and_a_needless_goto():
    released, split = runs.invoke(flow("a")), runs.invoke(fan([ask()], name="split"))
    merged = runs.invoke(fan(["a"], join=ask(), name="merged"))
    for run, goto in [(released, None), (split, None), (merged.children.get(), None), (merged, END)]:
        with pytest.raises(Conflict):
            runs.edit(run, {"n": 1}, goto=goto)


def test_an_edit_of_a_child_reaches_the_parent():
    run = runs.invoke(fan([node("sub", chain(ask()))], join=say))
    runs.edit(run.pending.get().run, {"text": "edited"})
    assert decide(runs.advance(run)).state["log"] == ["split", "edited"]


def test_a_fork_inside_a_subgraph_goes_on_into_the_parent():
    run = runs.invoke(flow("a", node("sub", chain("x", say)), node("again", say)), {"text": "old"})
    fork = runs.advance(runs.fork(child_at(run, "x"), {"text": "new"}))
    assert (fork.parent, fork.state["log"]) == (None, ["a", "x", "new", "new"])
    assert fresh(run).state["log"] == ["a", "x", "old", "old"]


def test_a_fork_inside_a_branch_keeps_finished_siblings_and_asks_the_rest_afresh():
    step, attempts = flaky(1)
    run = runs.invoke(fan(["x", say], [pay], ["y", ask(), "z"], [step]), {"text": "old", "amount": 1})
    fork = runs.advance(runs.fork(child_at(run, "x"), {"text": "new"}))
    assert fork.pending.get() != run.pending.get()
    assert decide(fork).state["log"] == ["split", "x", "new", "y", "z", "flaky", "join"]
    assert (paid(), len(attempts), fresh(run).status) == ([1], 2, "waiting")


def test_a_fork_does_not_inherit_a_siblings_approval():
    step, attempts = flaky(1, approval=Review("?"))
    run = decide(runs.invoke(fan(["x"], [step])))
    assert (runs.advance(runs.fork(child_at(run, "x"))).pending.get().key, attempts) == ("flaky", [1])


def test_a_fork_of_one_map_item_redoes_only_that_item():
    run = runs.invoke(each(node("work", lambda item: pay(item) or {"total": item}), limit=1), {"items": [1, 2, 3]})
    second = next(child for child in run.children.all() if child.state["item"] == 2)
    fork = runs.advance(runs.fork(second.history()[0], {"item": 20}))
    assert (fork.state["total"], paid()) == (24, [1, 2, 3, 20])


def test_a_fork_at_a_split_maps_over_the_new_list():
    run = runs.invoke(each(node("work", lambda item: {"total": item})), {"items": [1]})
    assert runs.advance(runs.fork(after(run, "split"), {"items": [2, 3]})).state["total"] == 5


def test_a_fork_of_a_cancelled_tree_revives_its_children():
    run = runs.cancel(runs.invoke(fan(["x", ask("one")], [node("sub", chain("y", ask("two")))])))
    fork = runs.advance(runs.fork(child_at(run, "x")))
    assert decide(decide(fork, key="one"), key="two").state["log"] == ["split", "x", "y", "join"]


def test_cancelling_the_source_leaves_its_fork_alone():
    run = runs.invoke(fan(["x", ask()]))
    fork = runs.fork(child_at(run, "x"))
    runs.cancel(run)
    drain()
    assert decide(fork).status == "completed"


def test_assert_path_of_a_fork_includes_the_children_that_it_inherited():
    run = runs.invoke(flow(node("sub", chain("x")), "a", "b"))
    assert_path(run, ["x", "a", "b"])
    assert_path(runs.advance(runs.fork(after(run, "a"))), ["x", "a", "b"])
