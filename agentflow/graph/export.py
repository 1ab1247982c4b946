"""A graph's structure as JSON, and as a Mermaid flowchart."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from agentflow.graph.limit import Limit
from agentflow.graph.nodes import END, START, Node
from agentflow.graph.plan import Plan

_SHAPES = {"start": '(["{}"])', "end": '(["{}"])', "review": '{{{{"{}"}}}}', "sleep": '("{}")', "wait": '>"{}"]'}


def to_json(plan: Plan) -> dict[str, Any]:
    """Nodes have the types start, end, step, review, sleep, wait and subgraph. `subgraphs` is keyed by node name.

    An edge's `data.kind` is edge, route, decision (a review's route, or a wait's deadline), parallel or map.
    The last two name their join.
    """
    described = [
        (START, "start", {"label": "start"}),
        *((node.name, node.kind, _data(node)) for node in plan.nodes.values()),
        (END, "end", {"label": "end"}),
    ]
    return {
        "name": plan.name,
        "version": plan.version,
        "nodes": [
            {"id": name, "type": kind, "data": data, "position": {"x": 0, "y": 100 * row}}
            for row, (name, kind, data) in enumerate(described)
        ],
        "edges": [
            {"id": f"e{number}", "source": source, "target": target, "label": label, "data": data}
            for number, (source, target, label, data) in enumerate(_edges(plan))
        ],
        "subgraphs": {node.name: to_json(node.action) for node in plan.nodes.values() if node.kind == "subgraph"},
    }


def _data(node: Node) -> dict[str, Any]:
    data = {"label": node.name, "approval": bool(node.approval), "aliases": list(node.aliases)}
    limits = list(dict.fromkeys(limit.name for limit in node.limits if isinstance(limit, Limit)))
    # Left out where unused, so that the digests of other graphs stay as they were stored.
    return {**data, **({"undo": True} if node.undo else {}), **({"limits": limits} if limits else {})}


def _edges(plan: Plan) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    for source in (START, *plan.nodes):
        if way := plan.exits.get(source):
            for label, target in way.targets.items():
                text = f"each of {way.over}" if way.kind == "map" else "" if label == target else str(label)
                yield source, target, text, {"kind": way.kind, **({"join": way.join} if way.splits else {})}
        for label, target in plan.side_exits(plan.nodes[source]) if source != START else ():
            yield source, target, label, {"kind": "decision"}


def to_mermaid(structure: dict[str, Any]) -> str:
    return "\n".join(["flowchart TD", *_mermaid_lines(structure, count(), "    ")]) + "\n"


def _mermaid_lines(structure: dict[str, Any], numbers: Iterator[int], indent: str) -> Iterator[str]:
    # Generated ids, because names such as "end" are keywords in Mermaid.
    ids = {node["id"]: f"n{next(numbers)}" for node in structure["nodes"]}
    for node in structure["nodes"]:
        label = _escape(node["data"]["label"])
        if node["type"] == "subgraph":
            yield f'{indent}subgraph {ids[node["id"]]}["{label}"]'
            yield from _mermaid_lines(structure["subgraphs"][node["id"]], numbers, indent + "    ")
            yield f"{indent}end"
        else:
            yield indent + ids[node["id"]] + _SHAPES.get(node["type"], '["{}"]').format(label)
    for edge in structure["edges"]:
        arrow = {"edge": "-->", "parallel": "==>", "map": "==>"}.get(edge["data"]["kind"], "-.->")
        label = f'|"{_escape(edge["label"])}"|' if edge["label"] else ""
        if edge["source"] in ids and edge["target"] in ids:
            yield f"{indent}{ids[edge['source']]} {arrow}{label} {ids[edge['target']]}"


def _escape(text: str) -> str:
    return re.sub(r"[^\w .,-]", lambda found: f"#{ord(found[0])};", text)
