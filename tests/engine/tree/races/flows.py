from typing import Annotated, TypedDict

from agentflow import END, START, Budget, Graph, Review, append, register
from tests.engine.worker.probe import write


class State(TypedDict, total=False):
    amount: int
    items: list[int]
    item: int
    log: Annotated[list[str], append]


def record(ctx):
    write(ctx)
    return {"log": [ctx.node]}


def pay(ctx, amount):
    write(ctx, amount=amount)


def payment(name, **review):
    graph = Graph(f"races_{name}", State)
    graph.add("pay", pay, approval=Review("Pay?", edit=["amount"], assign="managers", **review))
    graph.edge(START, "pay", END)
    return register(graph)


single = payment("single")
double = payment("double", quorum=2)
expiring = payment("expiring", deadline=3600)

branching = Graph("races_branching", State)
branching.add("split", record)
branching.add("join", record)
for side in ("left", "right"):
    branching.add(side, record, approval=Review("Go on?"))
    branching.edge(side, "join")
branching.edge(START, "split")
branching.parallel("split", ["left", "right"], join="join")
branching.edge("join", END)
register(branching)

plain = Graph("races_plain", State)
plain.add("first", record)
plain.add("second", record)
plain.edge(START, "first", "second", END)
register(plain)


def spender(name, budget):
    graph = Graph(f"races_{name}", State, budget=budget)
    graph.add("split", lambda: None)
    graph.add("buy", record, cost=3)
    graph.edge(START, "split")
    graph.map("split", "buy", over="items", item="item", join=END)
    graph.edge("buy", END)
    return register(graph)


spending = spender("spending", Budget(10))
asking_to_spend = spender("asking_to_spend", Budget(10, ask=Review("Spend more?")))
