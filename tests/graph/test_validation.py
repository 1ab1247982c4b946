import operator
from typing import Annotated, TypedDict

import pytest
from django import forms

import agentflow
from agentflow import (
    END,
    START,
    Budget,
    Escalate,
    InvalidGraph,
    Retry,
    Review,
    Sleep,
    append,
    get_graph,
    register,
    runs,
)
from tests.bank.models import Account
from tests.support.kit import ask, build, chain, flow, node


def faults(graph):
    with pytest.raises(InvalidGraph) as caught:
        register(graph)
    return str(caught.value)


def state(**keys):
    return TypedDict("Custom", keys, total=False)


class TextForm(forms.Form):
    text = forms.CharField()


def test_every_fault_is_listed_at_once_with_the_nearest_name():
    graph = build("draft", "publish", "stranded", node("reads", lambda amuont: None), inputs=["txet"])
    graph.add("draft", lambda: None)
    graph.edge(START, "draft", "pubilsh")
    graph.edge("draft", "reads", END)
    lines = faults(graph).splitlines()
    for words in [
        ("'pubilsh'", "'publish'"),
        ("'amuont'", "'amount'"),
        ("'txet'", "'text'"),
        ("'stranded'", "unreachable"),
        ("'publish'", "dead end"),
        ("'draft'", "two ways out"),
        ("'draft'", "twice"),
    ]:
        assert any(all(word in line for word in words) for line in lines), words


@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (ask(show=["amuont"]), "'amount'"),
        (ask(edit=["amuont"]), "'amount'"),
        (ask(into="anwser"), "'answer'"),
        (node("r", Review("{amuont}")), "'amount'"),
        (node("r", Review("{account.name}")), "account.name"),
        (node("r", Review("{items[0]}")), "items[0]"),
        (ask(description="{amuont}"), "'amount'"),
        (ask(routes={"redo": "nowhere"}), "'nowhere'"),
        (ask(routes={"approve": END}), "approve"),
        (ask(labels={"aprove": "Yes"}), "'approve'"),
        (ask(deadline=1, on_deadline="aprove"), "'approve'"),
        (ask(deadline=1, on_deadline=Escalate("x", 1, then="aprove")), "'approve'"),
        (ask(on_deadline=Escalate("x")), "deadline"),
        (ask(when=lambda amuont: True), "'amount'"),
        (ask(when=lambda ctx: True), "ctx"),
        (ask(quorum=lambda amuont: 2), "'amount'"),
        (ask(assign=lambda amuont: []), "'amount'"),
        (ask(check=lambda amuont: None), "'amount'"),
        (ask(edit=["amount"], form=TextForm), "form"),
        (ask(assign=True), "assign"),
        (ask(into="n"), "into"),
        (node("s", Sleep(lambda amuont: 1)), "'amount'"),
        (node("s", cost=lambda amuont: 1), "'amount'"),
        (node("s", cost=-1), "cost"),
        (node("s", timeout=-1), "timeout"),
        (node("s", retry=3), "Retry"),
        (node("s", retyr=Retry()), "'retry'"),
        (node("s", approval=True), "Review"),
        (node("s", takes={"n": "n"}), "subgraph"),
        (node("s", aliases=["s"]), "twice"),
        (node("s", "not a function"), "callable"),
        (node("a/b"), "'a/b'"),
        (node("s", chain("x"), takes={"amuont": "amount"}), "'amount'"),
        (node("s", chain("x"), gives={"amount": "amuont"}), "'amount'"),
        (node("s", chain("x", state=state(log=list[str]))), "reducer"),
        (node("s", chain("x", state=state(n=Annotated[int, operator.add]))), "reducer"),
        (node("s", build("x")), "dead end"),
    ],
)
def test_a_bad_node_is_refused_at_register(one, expected):
    assert expected in faults(chain(one))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"state": dict}, "TypedDict"),
        ({"state": state(ctx=int)}, "reserved"),
        ({"state": state(state=int)}, "reserved"),
        ({"state": state(row=Account)}, "Ref["),
        ({"state": state(n=Annotated[int, append])}, "list"),
        ({"max_steps": 0}, "max_steps"),
        ({"version": "2"}, "version"),
        ({"budget": 5}, "Budget"),
        ({"budget": Budget(5, ask=Review("{amuont}"))}, "'amount'"),
        ({"upgrade": "later"}, "upgrade"),
        ({"inputs": "amount"}, "list"),
        ({"name": ""}, "name"),
    ],
)
def test_bad_graph_options_are_refused_at_register(options, expected):
    assert expected in faults(chain("a", **options))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Retry(0),
        lambda: Retry(delay=-1),
        lambda: Retry(classify=ValueError()),
        lambda: Sleep(-1),
        lambda: Sleep("soon"),
        lambda: Budget(-1),
        lambda: Budget(float("nan")),
        lambda: Review("?", quorum=0),
        lambda: Review("?", show="amount"),
        lambda: Review("?", deadline="tomorrow"),
    ],
)
def test_a_bad_policy_is_refused_where_it_is_written(make):
    with pytest.raises(InvalidGraph):
        make()


@pytest.mark.parametrize("how", ["edge", "route", "review"])
def test_a_branch_may_not_leave_without_passing_its_join(how):
    graph = build(ask("left", routes={"skip": END}) if how == "review" else "left", "right", "join")
    graph.parallel(START, ["left", "right"], join="join")
    graph.edge("right", "join", END)
    if how == "route":
        graph.route("left", lambda: "join", ["join", END])
    else:
        graph.edge("left", END if how == "edge" else "join")
    assert "'left' can leave without passing its join" in faults(graph)


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [({"over": "itmes"}, "'items'"), ({"over": "text"}, "list"), ({"item": "itme"}, "'item'"), ({"limit": 0}, "limit")],
)
def test_a_bad_map_is_refused(wrong, expected):
    graph = build("work")
    graph.map(START, "work", **{"over": "items", "item": "item", "join": END, **wrong})
    graph.edge("work", END)
    assert expected in faults(graph)


def test_a_graph_may_not_contain_itself():
    graph = build()
    graph.add("again", graph)
    graph.edge(START, "again", END)
    assert "itself" in faults(graph)


def test_register_freezes_the_graph_and_its_subgraphs():
    inner = chain("x", name="inner")
    graph = flow(node("sub", inner))
    assert get_graph("flow") is graph
    for frozen in (graph, inner):
        with pytest.raises(InvalidGraph):
            frozen.add("late", lambda: None)
        with pytest.raises(InvalidGraph):
            frozen.edge(START, END)


def test_a_name_belongs_to_one_graph():
    first = flow("a")
    assert "already registered" in faults(chain("b"))
    assert register(first) is first
    with pytest.raises(InvalidGraph, match="'flow'"):
        get_graph("flwo")


def test_an_invalid_or_unregistered_graph_cannot_be_started():
    faults(build("a"))
    for graph in ("flow", chain("a")):
        with pytest.raises(InvalidGraph):
            runs.start(graph)


def test_step_returns_the_function_unchanged_and_a_default_needs_no_key():
    def draft(text, tone="neutral"):
        pass

    def send():
        pass

    graph = build()
    assert (graph.step(draft), graph.step(timeout=5)(send)) == (draft, send)
    graph.edge(START, draft, "send", END)
    assert register(graph) is graph


def test_every_error_derives_from_agentflow_error():
    names = "InvalidGraph InvalidState MissingInput InvalidAnswer NotAllowed Conflict ConflictingWrites BudgetExceeded"
    for name in [*names.split(), "StepLimitExceeded", "StepTimeout"]:
        assert issubclass(getattr(agentflow, name), agentflow.AgentflowError)
    assert issubclass(agentflow.ThreadBusy, agentflow.Conflict)
    assert issubclass(agentflow.AlreadyAnswered, agentflow.Conflict)
