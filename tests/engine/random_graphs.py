"""Random nested graphs, each with a plain in-memory evaluation to compare the engine with."""

import operator
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Annotated, TypedDict

from agentflow import END, START, Graph, Interrupt, Retry, Review, Sleep, append


def weave(old, new):
    """Neither commutative nor associative, so any slip in the order or grouping of updates shows."""
    return (old * 31 + new) % 1_000_003


class State(TypedDict, total=False):
    log: Annotated[list[str], append]
    hash: Annotated[int, weave]
    text: Annotated[str, operator.add]
    items: list[int]
    item: int
    salt: int


REDUCERS = {"log": append, "hash": weave, "text": operator.add}


@dataclass
class Block:
    kind: str
    name: str
    parts: list[list["Block"]] = field(default_factory=list)
    limit: int | None = None


def random_blocks(rng, depth=3, numbers=None):
    numbers = numbers or count()
    blocks = []
    for _ in range(rng.randint(1, 2)):
        leaves = ["step", "step", "gate", "review", "ask", "sleep"]
        kind = rng.choice(["parallel", "map", "subgraph", "route", "loop"] if depth and rng.random() < 0.7 else leaves)
        width = {"parallel": rng.randint(1, 3), "map": 1, "subgraph": 1, "route": 2, "loop": 1}.get(kind, 0)
        name = f"{kind}{next(numbers)}"
        parts = [random_blocks(rng, depth - 1, numbers) for _ in range(width)]
        blocks.append(Block(kind, name, parts, rng.choice([None, 1, 2])))
    return blocks


def update_of(name, state):
    seen = state["hash"] + len(state["log"]) + len(state["text"]) + state["item"] + state["salt"]
    return {"log": [f"{name}:{seen % 97}"], "hash": seen % 89, "text": name[-1]}


def goes_round_again(name, state):
    return sum(entry.startswith(f"{name}_end:") for entry in state["log"]) % 2 == 1


def evaluate(blocks, state):
    """Changes the state as the graph should, and returns the updates in order."""
    updates = []

    def apply(*more):
        for update in more:
            updates.append(update)
            state.update({key: REDUCERS[key](state[key], value) for key, value in update.items()})

    for block in blocks:
        if block.kind in ("review", "sleep"):
            continue
        if block.kind == "subgraph":
            apply(*evaluate(block.parts[0], dict(state)))
            continue
        while True:
            apply(update_of(block.name, state))
            if block.kind == "parallel":
                apply(*[update for part in block.parts for update in evaluate(part, dict(state))])
            elif block.kind == "map":
                copies = [{**state, "item": item} for item in state["items"]]
                apply(*[update for copy in copies for update in evaluate(block.parts[0], copy)])
            elif block.parts:
                updates += evaluate(block.parts[state["hash"] % len(block.parts)], state)
            if block.parts:
                apply(update_of(f"{block.name}_end", state))
            if not (block.kind == "loop" and goes_round_again(block.name, state)):
                break
    return updates


def build(name, blocks, mishap):
    """`mishap()` is called in each attempt, and says whether it should fail or pause."""
    graph = Graph(name, State, retry=Retry(2, delay=5), max_steps=10_000)
    first, last = _chain(graph, blocks, mishap)
    graph.edge(START, first)
    graph.edge(last, END)
    return graph


def _chain(graph, blocks, mishap):
    ends = [_add(graph, block, mishap) for block in blocks]
    for (_, last), (first, _) in pairwise(ends):
        graph.edge(last, first)
    return ends[0][0], ends[-1][1]


def _add(graph, block, mishap):
    name, end = block.name, f"{block.name}_end"
    if block.kind in ("review", "sleep", "subgraph"):
        leaves = {"review": Review("Go on?"), "sleep": Sleep(60)}
        graph.add(name, leaves.get(block.kind) or build(name, block.parts[0], mishap))
        return name, name
    gate = {"approval": Review("Run it?")} if block.kind == "gate" else {}
    graph.add(name, _step(name, mishap, asks=block.kind == "ask"), **gate)
    if not block.parts:
        return name, name
    graph.add(end, _step(end, mishap), atomic=False)
    parts = [_chain(graph, part, mishap) for part in block.parts]
    firsts = [first for first, _ in parts]
    for _, last in parts:
        graph.edge(last, end)
    if block.kind == "parallel":
        graph.parallel(name, firsts, join=end)
    elif block.kind == "map":
        graph.map(name, firsts[0], over="items", item="item", join=end, limit=block.limit)
    else:
        graph.route(name, lambda hash: firsts[hash % len(firsts)], firsts)
    if block.kind != "loop":
        return name, end
    graph.add(f"{name}_out", lambda: None)
    graph.route(end, lambda state: goes_round_again(name, state), {True: name, False: f"{name}_out"})
    return name, f"{name}_out"


def _step(name, mishap, *, asks=False):
    def step(state, ctx):
        if asks:
            ctx.ask("sure", Review("Sure?"))
        if trouble := mishap():
            raise {"transient": TimeoutError, "fatal": ValueError, "pause": Interrupt}[trouble]()
        return update_of(name, state)

    return step
