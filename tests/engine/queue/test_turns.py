import random
import time
from collections import Counter

import pytest

from agentflow import InvalidState, Retry, Sleep, reviews, runs
from agentflow.engine.execution.driver import drive
from agentflow.engine.execution.lease import Lease
from agentflow.engine.queue import claims, turns
from agentflow.models import Run
from agentflow.testing import drain
from tests.bank.models import Account
from tests.support.kit import after, ask, chain, each, flaky, flow, fresh, node

pytestmark = pytest.mark.django_db
BAD_LANES = ["x" * 101, "a\x00b", ["a"], Account()]


def order(count, at_once=1):
    """The next runs that a worker would take."""
    return [run for _ in range(count // at_once) for run in claims.claim(at_once)]


def test_a_higher_priority_goes_first_and_equals_keep_their_order():
    graph = flow("a")
    started = [runs.start(graph, priority=priority) for priority in (0, -100, 5, 100, 0, 5)]
    assert order(7) == [started[index] for index in (3, 2, 5, 0, 4, 1)]


@pytest.mark.parametrize("at_once", [1, 6])
def test_lanes_take_turns(at_once):
    graph = flow("a")
    for lane in ["big"] * 20 + ["small"] * 2 + [""] * 4:
        runs.start(graph, lane=lane)
    assert Counter(run.lane for run in order(6, at_once)) == {"big": 2, "small": 2, "": 2}
    assert Counter(run.lane for run in order(6, at_once)) == {"big": 4, "": 2}


def test_urgent_runs_in_between_do_not_reset_the_turns_of_the_rest():
    graph, served = flow("a"), Counter()
    for lane in "abc" * 6:
        runs.start(graph, lane=lane)
    for _ in range(6):
        runs.start(graph, priority=5, lane="urgent")
        served.update(run.lane for run in order(2))
    assert served == {"urgent": 6, "a": 2, "b": 2, "c": 2}


def test_a_lane_with_many_graphs_gets_no_more_than_one_with_one():
    graphs = [flow("a", name=f"flow{number}") for number in range(4)]
    for graph in graphs * 3:
        runs.start(graph, lane="busy")
        runs.start(graphs[0], lane="plain")
    first = order(8)
    assert Counter(run.lane for run in first) == {"busy": 4, "plain": 4}
    assert len({run.graph for run in first if run.lane == "busy"}) == 4


def test_a_wide_split_takes_turns_with_other_runs():
    graph = each("work")
    wide = runs.start(graph, {"items": list(range(40))})
    drive(Lease(claims.claim(1)[0], shared=False))
    assert wide.children.count() == 40
    short = runs.start(graph, {"items": []})
    assert short in order(2)


def test_a_maps_branches_start_in_order():
    runs.start(each("work"), {"items": list(range(210))})
    drive(Lease(claims.claim(1)[0], shared=False))
    assert [run.position for run in order(3)] == [0, 1, 2]


def test_an_answered_run_goes_ahead_of_those_that_have_not_begun():
    graph = flow(ask(), "pay")
    asked = runs.invoke(graph)
    for _ in range(10):
        runs.start(graph)
    reviews.answer(asked.pending.get(), "approve", by=None)
    assert order(1) == [asked]


def test_a_run_that_has_begun_does_not_go_behind_the_backlog():
    graph = flow("a", "b")
    begun = runs.invoke(graph, pause_before=["b"])
    runs.resume(begun)
    [claimed] = claims.claim(1)
    for _ in range(10):
        runs.start(graph)
    claims.hand_back(claimed)
    assert begun in order(2)


@pytest.mark.parametrize("waits", [flaky(1, retry=Retry(delay=60))[0], node("nap", Sleep(60))], ids=["retry", "sleep"])
def test_priority_holds_when_a_timer_ends(waits):
    urgent = runs.invoke(flow(waits), priority=1)
    others = [runs.start("flow") for _ in range(3)]
    assert order(1) == others[:1]
    Run.objects.filter(pk=urgent.pk).update(due=time.time())
    assert order(2) == [urgent, others[1]]


def test_children_and_forks_inherit_priority_and_lane():
    run = runs.invoke(each(node("sub", chain("a", name="sub"))), {"items": [1, 2]}, priority=7, lane=" acme\r\n")
    fork = runs.advance(runs.fork(after(run, "split")))
    assert fork.status == "completed"
    assert list(Run.objects.values_list("priority", "lane", "rank")) == [(7, "acme", run.rank)] * 10


def test_drain_follows_priority():
    seen = []
    graph = flow(node("note", lambda n: seen.append(n)))
    for n in (0, 2, 1):
        runs.start(graph, {"n": n}, priority=n)
    drain()
    assert seen == [2, 1, 0]


def test_a_row_of_format_1_has_the_plain_priority_and_lane():
    graph = flow("a")
    low, old, high = (runs.start(graph, priority=priority) for priority in (-1, 0, 1))
    Run.objects.filter(pk=old.pk).update(rank=Run._meta.get_field("rank").db_default, turn=0)
    assert turns.front(fresh(old)) == turns.front(old)
    assert order(3) == [high, old, low]


@pytest.mark.parametrize(
    "given",
    [*({"priority": one} for one in (101, -101, 1.5, "1", True, None)), *({"lane": one} for one in BAD_LANES)],
    ids=repr,
)
def test_a_bad_priority_or_lane_is_refused_by_name(given):
    with pytest.raises(InvalidState, match=f"^{next(iter(given))} must be"):
        runs.start(flow("a"), **given)
    assert not Run.objects.exists()


@pytest.mark.sqlite
@pytest.mark.parametrize("seed", range(10))
def test_a_rota_serves_everyone_in_order_of_priority_with_lanes_even(seed):
    rng = random.Random(seed)
    lanes = [f"lane{number}" for number in range(rng.choice([2, 5, 100]))]
    about = {
        turns.rank(priority, lane, graph): (priority, lane)
        for priority in (-3, 0, 9)
        for lane in lanes
        for graph in "abc"
    }
    waiting = Counter(rng.choices(list(about), k=400))

    def look(start, count):
        return min(+waiting, default=None), sorted(turn for turn in +waiting if turn >= start)[:count]

    def take(dealt):
        taken = dealt & waiting
        waiting.subtract(taken)
        return [(turn, about[turn]) for turn in taken.elements()]

    rota, served = turns.Rota(), Counter()
    while waiting.total():
        left, count = waiting.total(), rng.choice([1, 1, 8])
        batch = rota.serve(count, look, take)
        assert len(batch) == min(count, left)
        served.update(batch)
        still = {about[turn] for turn in +waiting}
        assert all(priority >= other for priority, _ in batch for other, _ in still)
        for priority in (-3, 0, 9):
            counts = [served[one] for one in still if one[0] == priority]
            assert max(counts, default=0) - min(counts, default=0) <= 3
