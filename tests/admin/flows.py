from collections import defaultdict
from typing import Annotated, TypedDict
from uuid import uuid4

from agentflow import END, START, Graph, Review, append, register

RUNS = "/admin/agentflow/run/"


class State(TypedDict, total=False):
    items: list[int]
    item: int
    size: int
    done: Annotated[list[int], append]


def page_of(run):
    return f"{RUNS}{run.pk}/change/"


def confirm(client, page, **chosen):
    """Sends a bulk action's confirmation, each time as from another tab, and gives the messages that follow."""
    data = defaultdict(list, drawn=[uuid4()])
    for field in page.all("input"):
        data[field["name"]].append(field["value"])
    return [str(message) for message in client.post(RUNS, {**data, **chosen}, follow=True).context["messages"]]


def one_step(action, name="single", graph_options=None, **options):
    graph = Graph(name, State, **{"inputs": ["size"], **(graph_options or {})})
    graph.add("work", action, **options)
    graph.edge(START, "work", END)
    return register(graph)


def looping():
    graph = Graph("looping", State)
    graph.add("turn", lambda item=0: {"item": item + 1})
    graph.edge(START, "turn")
    graph.route("turn", lambda item, size: END if item == size else "turn", ["turn", END])
    return register(graph)


def mapping(approval=None):
    """plan, then a subgraph of weigh and ship for each item, then report."""
    inner = Graph("inner", State)
    inner.add("weigh", lambda item: {"size": item * 10})
    inner.add("ship", lambda size: {"done": [size]}, approval=approval and Review(approval, assign="managers"))
    inner.edge(START, "weigh", "ship", END)
    graph = Graph("mapping", State)
    graph.add("plan", lambda: None)
    graph.add("each", inner)
    graph.add("report", lambda: None)
    graph.edge(START, "plan")
    graph.map("plan", "each", over="items", item="item", join="report")
    graph.edge("each", "report", END)
    return register(graph)


def routing():
    graph = Graph("routing", State)
    for name in ("measure", "small", "large"):
        graph.add(name, lambda: None)
    graph.edge(START, "measure")
    graph.route("measure", lambda size: "large" if 100 / size < 1 else "small", ["small", "large"])
    graph.edge("small", END)
    graph.edge("large", END)
    return register(graph)
