"""Finds where a graph would have agentflow itself store a secret in the open."""

from collections.abc import Iterable, Iterator
from typing import Any

from agentflow.graph import review as reviews
from agentflow.graph.functions import parameters, placeholders
from agentflow.graph.nodes import Node
from agentflow.graph.plan import Plan

Faults = Iterator[str]


def faults(plan: Plan) -> Faults:
    """For a graph that is otherwise valid. Its reviews are left to `review_faults`, which `ctx.ask` needs too."""
    for name in plan.codec.secrets:
        if plan.codec.keys[name].has_files:
            yield f"State key {name!r} cannot be Secret, since a File's bytes are not encrypted. Encrypt its storage."
    for node in plan.nodes.values():
        yield from (f"Node {node.name!r}: {fault}" for fault in _node(plan, node))
    for way in plan.exits.values():
        if way.over in plan.codec.secrets and way.item not in plan.codec.secrets:
            yield f"The map over {way.over!r}, which is Secret, needs its item {way.item!r} to be Secret too."


def review_faults(plan: Plan, review: reviews.Review) -> Faults:
    for text in reviews.texts(review) if plan.codec.secrets else ():
        names = parameters(text) if callable(text) else placeholders(text)
        yield from _reading(plan, names, "a title, description or label", "Put it in show")


def _node(plan: Plan, node: Node) -> Faults:
    instead = "Have a step derive a plain key"
    if node.kind == "wait" and node.action.match:
        yield from _reading(plan, parameters(node.action.match), "a match", instead)
    for limit in node.limits:
        if limit.key:
            yield from _reading(plan, parameters(limit.key), f"the key of the limit {limit.name!r}", instead)
    if node.kind == "subgraph":
        yield from _passing(plan, node.action, ((ours, theirs) for theirs, ours in plan.takes(node).items()))
        yield from _passing(node.action, plan, plan.gives(node).items())


def _reading(plan: Plan, names: Iterable[str], what: str, instead: str) -> Faults:
    for name in names:
        if name in plan.codec.secrets:
            yield f"{what} is not encrypted, so it cannot read {name!r}, which is Secret. {instead}."
        elif name == "state" and plan.codec.secrets:
            yield f"{what} is not encrypted, so it cannot take state, which has a Secret. Name the keys that it needs."


def _passing(source: Plan, target: Plan, pairs: Iterable[tuple[Any, str]]) -> Faults:
    for name, to in pairs:
        if name in source.codec.secrets and to not in target.codec.secrets:
            yield f"{name!r} is Secret, and would be passed to {to!r} of {target.name!r}, which is not. Make it one."
