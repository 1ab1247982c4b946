import enum

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentflow import END, START, runs
from agentflow.testing import assert_path
from tests.support.kit import build, deploy, node, paid, pay
from tests.support.matrix import rounds

pytestmark = pytest.mark.django_db


class Size(enum.Enum):
    BIG = 1


def routed(choose, targets):
    graph = build(pay, "yes", "no")
    graph.edge(START, pay)
    graph.route(pay, choose, targets)
    graph.edge("yes", END)
    graph.edge("no", END)
    return runs.invoke(deploy(graph), {"amount": 5})


@pytest.mark.parametrize(
    ("choice", "targets"),
    [
        ("yes", ["no", "yes"]),
        ("go", {"go": "yes", "stop": "no"}),
        ("no", {"no": "yes", "yes": "no"}),
        (True, {True: "yes", False: "no"}),
        (None, {None: "yes", "x": "no"}),
        (Size.BIG, {Size.BIG: "yes", "x": "no"}),
    ],
)
def test_a_router_returns_a_node_or_a_label(choice, targets):
    assert_path(routed(lambda: choice, targets), [pay, "yes"])


@pytest.mark.parametrize(
    ("choose", "expected"),
    [(lambda: 1 / 0, "ZeroDivision"), (lambda: "yse", "'yes'"), (lambda: ["yes"], "yes"), (lambda n: "yes", "'n'")],
)
def test_a_failed_router_rolls_its_step_back(choose, expected):
    run = routed(choose, ["yes", "no"])
    assert (run.status, run.next, paid()) == ("failed", ["pay"], [])
    assert expected in run.error


def test_a_router_may_return_the_function_and_may_follow_start():
    graph = build(pay)
    graph.route(START, lambda amount: pay if amount else END, [pay, END])
    graph.edge(pay, END)
    deploy(graph)
    assert [runs.invoke(graph, {"amount": amount}).status for amount in (0, 3)] == ["completed"] * 2
    assert paid() == [3]


@pytest.mark.parametrize(("max_steps", "status"), [(5, "completed"), (4, "failed")])
def test_max_steps_bounds_a_cycle(max_steps, status):
    graph = build(node("count", lambda n: {"n": n + 1}), max_steps=max_steps)
    graph.edge(START, "count")
    graph.route("count", lambda n: END if n == 5 else "count", ["count", END])
    run = runs.invoke(deploy(graph), {"n": 0})
    assert (run.status, run.state["n"]) == (status, max_steps)
    assert run.error.startswith("StepLimitExceeded") == (status == "failed")


@st.composite
def tables(draw):
    """Each node's possible successors. The first is the next node, so that all can be reached."""
    names = [f"n{number}" for number in range(draw(st.integers(1, 5)))]
    more = st.lists(st.sampled_from([*names, END]), max_size=3)
    return {name: [following, *draw(more)] for name, following in zip(names, [*names[1:], END], strict=True)}


@settings(
    max_examples=rounds(30), derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(tables(), st.lists(st.integers(0, 11), min_size=9, max_size=9), st.booleans())
def test_a_run_walks_the_graph_as_a_plain_loop_would(table, dice, pausing):
    graph = build(*table, max_steps=8)
    graph.edge(START, "n0")
    for name, targets in table.items():
        graph.route(name, lambda log, items, ways=targets: items[len(log)] % len(ways), dict(enumerate(targets)))
    expected, at = [], "n0"
    while at != END and len(expected) < 8:
        expected.append(at)
        at = table[at][dice[len(expected)] % len(table[at])]

    run = runs.invoke(deploy(graph), {"items": dice}, pause_before="*" if pausing else ())
    while run.status == "waiting":
        run = runs.advance(runs.resume(run))

    assert (run.status, run.state["log"]) == ("completed" if at == END else "failed", expected)
    assert_path(run, expected)
