"""Short ways to describe the small graphs that tests need."""

import operator
from decimal import Decimal
from typing import Annotated, TypedDict

from agentflow import END, START, Answer, Graph, Ref, Review, append, register, reviews, runs
from agentflow.graph.registry import GRAPHS
from agentflow.models import Run
from tests.bank.models import Account, Ledger


class State(TypedDict, total=False):
    n: int
    amount: Decimal
    text: str
    other: str
    items: list[int]
    item: int
    account: Ref[Account]
    answer: Answer
    log: Annotated[list[str], append]
    total: Annotated[int, operator.add]


def state_of(**keys):
    """A state type with these keys, and `log`."""
    return TypedDict("Custom", {"log": Annotated[list[str], append], **keys}, total=False)


def node(name, action=None, **options):
    """With no action, a step that appends its name to `log`."""
    return name, (lambda: {"log": [name]}) if action is None else action, options


def sets(name, **update):
    return node(name, lambda: update)


def ask(name="review", **options):
    return node(name, Review("OK?", **options))


def build(*nodes, name="flow", state=State, **options):
    """A graph with no edges. Each node is a name, a function or a `node(...)`."""
    graph = Graph(name, state, **options)
    for one in nodes:
        label, action, own = node(one) if isinstance(one, str) else node(one.__name__, one) if callable(one) else one
        graph.add(label, action, **own)
    return graph


def chain(*nodes, **options):
    """An unregistered graph that runs its nodes in order."""
    graph = build(*nodes, **options)
    graph.edge(START, *map(_name, nodes), END)
    return graph


def deploy(graph):
    """Registers a graph in place of any of that name, as new code would."""
    GRAPHS.pop(graph.name, None)
    return register(graph)


def flow(*nodes, **options):
    return deploy(chain(*nodes, **options))


def _name(one):
    return one if isinstance(one, str) else one.__name__ if callable(one) else one[0]


def fan(*branches, choose=None, join="join", **options):
    """START, "split", the branches (each a list of nodes) in parallel, the join, END."""
    graph = build("split", *(one for branch in branches for one in branch), join, **options)
    graph.edge(START, "split")
    graph.parallel("split", [_name(branch[0]) for branch in branches], join=_name(join), choose=choose)
    for branch in branches:
        graph.edge(*map(_name, branch), _name(join))
    graph.edge(_name(join), END)
    return deploy(graph)


def each(*branch, limit=None, **options):
    """START, "split", the branch for each `item` of `items`, "join", END."""
    graph = build("split", *branch, "join", **options)
    graph.edge(START, "split")
    graph.map("split", _name(branch[0]), over="items", item="item", join="join", limit=limit)
    graph.edge(*map(_name, branch), "join", END)
    return deploy(graph)


def fresh(run):
    return Run.objects.get(pk=run.pk)


def decide(run, decision="approve", *, by=None, key=None, **more):
    """Answers the run's one open question, or the one with this key, and moves the run on."""
    reviews.answer(run.pending.get(key=key) if key else run.pending.get(), decision, by=by, **more)
    return runs.advance(run)


def after(run, name):
    """The last checkpoint of that node in the run's history."""
    return [one for one in run.history() if one.node == name][-1]


def events(run, kind=None):
    return [event for event in runs.stream(run, follow=False) if kind in (None, event.kind)]


def pay(amount):
    Ledger.objects.create(amount=amount)


def paid():
    return list(Ledger.objects.order_by("pk").values_list("amount", flat=True))


def boom():
    raise ValueError("boom")


def flaky(times, error=ConnectionError, name="flaky", **options):
    """A node that raises `times` times and then logs its name, and the list of its attempts."""
    attempts = []

    def step(ctx):
        attempts.append(ctx.attempt)
        if len(attempts) <= times:
            raise error
        return {"log": [name]}

    return node(name, step, **options), attempts
