"""parallel and map."""

from decimal import Decimal
from typing import Annotated, Any

import pytest

from agentflow import END, START, AlreadyAnswered, Ref, Retry, Review, Sleep, append, reviews, runs
from agentflow.models import Run, Tag
from agentflow.testing import drain
from tests.bank.models import Account
from tests.support.factories import AccountFactory
from tests.support.kit import (
    ask,
    boom,
    build,
    chain,
    decide,
    deploy,
    each,
    events,
    fan,
    flaky,
    fresh,
    node,
    paid,
    pay,
    sets,
    state_of,
)

pytestmark = pytest.mark.django_db


def echo(item):
    return {"log": [str(item)]}


def statuses(run):
    return sorted(run.children.values_list("status", flat=True))


def test_the_join_runs_once_after_the_chosen_branches_in_declared_order():
    run = runs.invoke(fan(["a1", "a2", "a3"], ["b"], ["c"], choose=lambda: ["b", "a1"]))
    assert run.state["log"] == ["split", "a1", "a2", "a3", "b", "join"]
    assert [one.kind for one in run.history()] == ["input", "step", "join", "step"]
    assert statuses(run) == ["completed"] * 2


def test_with_no_branches_the_join_runs_at_once():
    assert runs.invoke(fan(["a"], choose=lambda: ())).state["log"] == ["split", "join"]
    assert runs.invoke(each("a"), {"items": []}).state["log"] == ["split", "join"]


@pytest.mark.parametrize("chosen", [["nope"], None, 5])
def test_a_bad_choice_of_branches_fails_the_splitting_step(chosen):
    run = runs.invoke(fan(["a"], choose=lambda: chosen))
    assert (run.status, run.state["log"]) == ("failed", [])


def test_a_branch_chosen_twice_runs_once():
    assert runs.invoke(fan(["a"], choose=lambda: ["a", "a"])).state["log"] == ["split", "a", "join"]


def test_a_split_may_follow_start_and_join_at_end():
    graph = build("a", "b")
    graph.parallel(START, ["a", "b"], join=END)
    graph.edge("a", END)
    graph.edge("b", END)
    run = runs.invoke(deploy(graph))
    assert (run.status, run.state["log"]) == ("completed", ["a", "b"])


def test_a_branch_sees_the_split_and_its_own_updates_only():
    def look(name):
        return node(name, lambda n, total: {"log": [f"{name}:{n}:{total}"]})

    run = runs.invoke(fan([sets("a", n=2, total=10), look("x")], [sets("b", total=5), look("y")]), {"n": 1, "total": 1})
    assert run.state == {"n": 2, "total": 16, "log": ["split", "x:2:11", "y:1:6", "join"]}


def test_a_waiting_branch_holds_up_no_other_and_answers_come_in_any_order():
    run = runs.invoke(fan([ask("one"), "a"], [ask("two"), "b"], [pay], [node("nap", Sleep(60))]), {"amount": 1})
    assert (run.status, paid(), sorted(run.next)) == ("waiting", [1], ["nap", "one", "two"]) and run.reason
    for key in ("two", "one"):
        reviews.answer(run.pending.get(key=key), by=None)
    assert fresh(run).status == "running"
    drain(advance=60)
    assert fresh(run).state["log"] == ["split", "a", "b", "join"]


def test_different_writes_to_one_key_conflict_and_equal_ones_do_not():
    assert runs.invoke(fan([sets("a", n=1), sets("a2", n=2)], [sets("b", n=2)])).state["n"] == 2
    run = runs.invoke(fan([sets("left", n=1)], [sets("right", n=2)]), {"n": 1})
    assert run.status == "failed" and all(word in run.error for word in ("ConflictingWrites", "'n'", "left", "right"))


def test_equal_values_do_not_conflict_however_they_are_written():
    assert runs.invoke(fan([sets("a", amount=Decimal("5"))], [sets("b", amount=Decimal("5.00"))])).status == "completed"


def test_true_and_one_are_different_writes():
    state = state_of(value=Any)
    assert runs.invoke(fan([sets("a", value=1)], [sets("b", value=True)], state=state)).status == "failed"


def test_a_conflict_is_mended_by_editing_a_branch():
    run = runs.invoke(fan([sets("left", n=1)], [sets("right", n=2)]))
    runs.edit(next(child for child in run.children.all() if child.state["n"] == 1), {"n": 2})
    assert runs.advance(runs.retry(run)).status == "completed"


def test_a_failed_branch_fails_the_run_when_the_others_end_and_only_it_is_retried():
    step, attempts = flaky(1)
    run = runs.invoke(fan(["a", step], [ask(), pay]), {"amount": 1})
    assert run.status == "waiting"
    run = decide(run)
    assert (run.status, run.error, run.next) == ("failed", "ConnectionError", ["flaky"])
    run = runs.advance(runs.retry(run))
    assert (run.state["log"], attempts, paid(), run.error) == (["split", "a", "flaky", "join"], [1, 2], [1], "")


def test_a_run_is_running_while_a_branch_is_in_backoff():
    run = runs.invoke(fan([flaky(1, retry=Retry(2, 60))[0]], [ask()]))
    assert run.status == "running"
    drain(advance=60)
    assert fresh(run).status == "waiting"


def test_a_rejected_branch_cancels_the_others():
    run = runs.invoke(fan([ask("one")], [ask("two"), pay], [boom], ["done"]), {"amount": 1})
    other = run.pending.get(key="two")
    run = decide(run, "reject", key="one")
    with pytest.raises(AlreadyAnswered):
        reviews.answer(other, by=None)
    assert (run.status, statuses(run)) == ("rejected", ["cancelled", "cancelled", "completed", "rejected"])
    assert (paid(), Tag.objects.get().outcome) == ([], "rejected")


@pytest.mark.parametrize("through_child", [False, True])
def test_cancel_closes_every_child_and_question_with_one_final_status(through_child):
    run = runs.invoke(each(ask(), echo, limit=1), {"items": [1, 2, 3]})
    late = run.pending.last()
    reviews.answer(run.pending.first(), by=None)
    runs.cancel(late.run if through_child else run)
    drain()
    with pytest.raises(AlreadyAnswered):
        reviews.answer(late, by=None)
    assert set(Run.objects.values_list("status", flat=True)) == {"cancelled"}
    assert (run.pending.count(), len(events(run, "cancelled")), Tag.objects.count()) == (0, 1, 1)


def test_a_split_in_a_loop_and_a_split_in_a_branch():
    graph = build("top", "a", "x", "y", "inner", "b", sets("outer", total=1))
    graph.edge(START, "top")
    graph.parallel("top", ["a", "b"], join="outer")
    graph.parallel("a", ["x", "y"], join="inner")
    for source, target in [("x", "inner"), ("y", "inner"), ("inner", "outer"), ("b", "outer")]:
        graph.edge(source, target)
    graph.route("outer", lambda total: END if total == 2 else "top", ["top", END])
    assert runs.invoke(deploy(graph)).state["log"] == ["top", "a", "x", "y", "inner", "b"] * 2


def test_nested_splits_may_share_a_join():
    graph = build("a", "x", "y", "b", "join")
    graph.parallel(START, ["a", "b"], join="join")
    graph.parallel("a", ["x", "y"], join="join")
    for source in "xyb":
        graph.edge(source, "join")
    graph.edge("join", END)
    assert runs.invoke(deploy(graph)).state["log"] == ["a", "x", "y", "b", "join"]


def test_a_map_merges_in_list_order_and_only_reducers_leave_it():
    work = node("work", lambda item: {"n": item, "total": item})
    run = runs.invoke(each(ask(), work, node("say", lambda n: echo(n))), {"items": [3, 1, 3, 2], "n": 0})
    for pending in run.pending.reverse():
        reviews.answer(pending, by=None)
        run = runs.advance(run)
    assert run.state == {"items": [3, 1, 3, 2], "n": 0, "total": 9, "log": ["split", "3", "1", "3", "2", "join"]}


def test_a_reviewer_may_change_a_map_item():
    run = runs.invoke(each(node("echo", echo, approval=Review("{item}?", edit=["item"]))), {"items": [1]})
    assert decide(run, changes={"item": 7}).state == {"items": [1], "log": ["split", "7", "join"]}


def test_a_map_over_rows():
    state = state_of(items=list[Ref[Account]], item=Ref[Account])
    rows = [AccountFactory(name=name) for name in "ba"]
    assert runs.invoke(each(echo, state=state), {"items": rows}).state["log"] == ["split", "b", "a", "join"]


def test_a_map_over_a_missing_list_or_the_wrong_type_names_the_key():
    assert "'items'" in runs.invoke(each(echo)).error
    state = state_of(items=list[str], item=int)
    assert "'item'" in runs.invoke(each(echo, state=state), {"items": ["x"]}).error


def test_limit_bounds_the_branches_in_flight():
    started = []

    def work(ctx, item):
        started.append(item)
        if ctx.attempt == 1:
            raise TimeoutError
        return echo(item)

    run = runs.invoke(each(work, limit=2, retry=Retry(2, 60)), {"items": [1, 2, 3, 4, 5]})
    assert started == [1, 2]
    drain(advance=60)
    assert sorted(started) == [1, 1, 2, 2, 3, 4]
    drain(advance=60)
    drain(advance=60)
    assert fresh(run).state["log"] == ["split", *"12345", "join"]


def test_limit_does_not_count_waiting_branches_but_binds_them_when_they_wake():
    step, attempts = flaky(2, retry=Retry(2, 60))
    run = runs.invoke(each(ask(), step, limit=2), {"items": [1, 2, 3, 4]})
    assert run.pending.count() == 4
    for pending in run.pending:
        reviews.answer(pending, by=None)
    drain()
    assert attempts == [1, 1]
    drain(advance=60)
    assert fresh(run).status == "completed"


def test_failed_items_free_their_place_under_the_limit():
    step, attempts = flaky(3)
    run = runs.invoke(each(step, limit=1), {"items": [1, 2, 3, 4]})
    assert statuses(run) == ["completed", "failed", "failed", "failed"]
    assert (runs.advance(runs.retry(run)).status, len(attempts)) == ("completed", 7)


def test_a_reducer_that_raises_at_the_join_fails_the_run():
    state = state_of(n=Annotated[int, lambda old, new: old // new])
    run = runs.invoke(fan([sets("a", n=1)], [sets("b", n=0)], state=state))
    assert (run.status, run.state) == ("failed", {"log": ["split"]})


def test_the_reason_names_what_is_still_awaited():
    run = runs.invoke(fan([node("one", Review("First?"))], [node("two", Review("Second?"))]))
    assert "Second?" in decide(run, key="one").reason


def test_a_failed_child_can_be_retried_while_its_sibling_waits():
    run = runs.invoke(fan([flaky(1)[0]], [ask()]))
    runs.retry(run.children.get(status="failed"))
    assert decide(runs.advance(run)).state["log"] == ["split", "flaky", "join"]


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [(Annotated[list[int], append], {}, []), (tuple[int, ...], {"items": (2, 1)}, ["2", "1"])],
)
def test_a_map_over_other_kinds_of_list(annotation, given, expected):
    run = runs.invoke(each(echo, state=state_of(items=annotation, item=int)), given)
    assert run.state["log"] == ["split", *expected, "join"]


def test_a_map_over_none_names_the_key():
    assert "'items'" in runs.invoke(each(echo, state=state_of(items=list[int] | None, item=int)), {"items": None}).error


def test_a_limit_binds_items_that_are_subgraphs():
    step, attempts = flaky(2, retry=Retry(2, 60))
    run = runs.invoke(each(node("sub", chain(step)), limit=2), {"items": [1] * 5})
    assert attempts == [1, 1]
    drain(advance=60)
    assert fresh(run).state["log"] == ["split", *["flaky"] * 5, "join"]
