"""The graphs that can be started, by name."""

import hashlib
import json
from typing import TypeVar

from agentflow.errors import InvalidGraph, _Misfit, _suggest
from agentflow.graph import export, schedule, validation
from agentflow.graph.builder import Graph
from agentflow.graph.limit import Limit
from agentflow.graph.plan import Plan

G = TypeVar("G", bound=Graph)
GRAPHS: dict[str, Graph] = {}


def register(graph: G) -> G:
    """Validates and freezes the graph and its subgraphs, and makes it startable."""
    if not isinstance(graph, Graph):
        raise InvalidGraph(f"register takes a Graph, not a {type(graph).__name__}. For an agent, use from_pydantic.")
    graph._plan.check_depth()
    faults = validation.faults(graph._plan) or [*schedule.input_faults(graph._plan), *_rival_limits(graph._plan)]
    if GRAPHS.get(graph.name, graph) is not graph:
        faults.append(f"Another graph is already registered as {graph.name!r}. Give each its own name.")
    if faults:
        raise InvalidGraph("\n".join([f"Graph {graph.name!r} is invalid:", *(f"- {fault}" for fault in faults)]))
    _freeze(graph._plan)
    GRAPHS[graph.name] = graph
    return graph


def get_graph(name: str) -> Graph:
    """The registered graph of this name."""
    if name not in GRAPHS:
        raise InvalidGraph(f"No graph named {name!r:.100} is registered. {_suggest(name, GRAPHS)}")
    return GRAPHS[name]


def find_plan(name: str, scope: str = "") -> Plan | None:
    """For reading history: the graph or subgraph as the code has it now, if it still does."""
    try:
        return GRAPHS[name]._plan.subgraph(scope) if name in GRAPHS else None
    except _Misfit:
        return None


def known_limits() -> dict[str, Limit]:
    return {limit.name: limit for graph in [*GRAPHS.values()] for limit in graph._plan.limits}


def _rival_limits(plan: Plan) -> list[str]:
    known = known_limits() if plan.limits else {}
    rivals = {limit.name for limit in plan.limits if not known.setdefault(limit.name, limit)._agrees_with(limit)}
    return [f"The limit {name!r} has two different definitions. Define it once, and import it." for name in rivals]


def _freeze(plan: Plan) -> None:
    if plan.frozen:
        return
    subgraphs = [node.action for node in plan.nodes.values() if node.kind == "subgraph"]
    for subgraph in subgraphs:
        _freeze(subgraph)
    content = [export.to_json(plan), plan.codec.schema(plan.codec.stored), [sub.digest for sub in subgraphs]]
    content += [[limit._terms for limit in plan.limits]] if plan.limits else []
    content += [plan.codec.secrets] if plan.codec.secrets else []
    plan.digest = hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:32]
    plan.frozen = True
