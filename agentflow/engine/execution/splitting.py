"""Starts the child runs of a split or a subgraph."""

import time
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from django.utils import timezone

from agentflow.conf import setting
from agentflow.engine.queue import turns
from agentflow.engine.state import drafts, loading, visits
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints, status
from agentflow.engine.tree.transaction import Tree, fenced
from agentflow.errors import InvalidState, MissingInput
from agentflow.graph import secret
from agentflow.graph.functions import evaluate, parameters
from agentflow.graph.nodes import START, Node
from agentflow.graph.plan import Plan
from agentflow.graph.state import Delta, State
from agentflow.models import Run
from agentflow.models.base import load_rows, new_id
from agentflow.models.run import JOIN, NEEDS_FORMAT_2, RETURN

_INHERITED = (
    *("graph", "thread", "fork_label", "root_id", "started_by_id", "options", "structure_id", "scope", "version"),
    *("priority", "lane", "rank"),
)
_WORTH_CACHING, _WIDE, _MOMENT = 200, 16, 1e-6


def split(visit: Visit, chosen: tuple[str, ...]) -> Visit:
    way = visit.plan.split(visit.run.node)
    _check_depth(visit.run)
    branches = list(_branches(visit, chosen))
    with fenced(visit.run) as (tree, parent):
        now, is_wide = time.time(), len(branches) > _WIDE or parent.join  # splits within splits multiply
        rank = turns.rank_of_wide_split(parent) if is_wide else parent.rank
        model = _child(parent, way.kind, width=way.limit, join=way.join, rank=rank)
        for position, (first, delta) in enumerate(branches):
            child = copy(model)  # in a fraction of the time that a new one takes
            child.id, child.position = new_id(), position
            if way.limit and position >= way.limit:
                child.held_by_id, child.reason = parent.pk, status.HELD
            else:
                child.due = now - (len(branches) - position) * _MOMENT  # so that they start in order
            begun = Visit(child, visit.plan, visit.frame)
            _begin(tree, begun, delta, visits.changed(begun, delta), visits.into(first))
        _await_children(tree, parent, visit.plan, JOIN, min(len(branches), way.limit or len(branches)))
    return visit.on(parent)


def _branches(visit: Visit, chosen: tuple[str, ...]) -> Iterator[tuple[str, Delta]]:
    plan, state = visit.plan, visit.frame.state
    way = plan.split(visit.run.node)
    items = secret.opened(way.over, state.values[way.over]) if way.kind == "map" else chosen
    if len(items) > (limit := setting("MAX_BRANCHES")):
        message = f"The split after {way.source!r} has {len(items):,} branches, past MAX_BRANCHES ({limit:,})."
        raise InvalidState(message, way.over)
    if way.kind == "parallel":
        yield from ((first, Delta()) for first in items)
        return
    [first], key = way.targets.values(), plan.codec.keys[way.item]
    held = plan.codec.keys[way.over].files(items) if key.has_files else None
    for item in items:
        key.parse(item, held)
        yield first, Delta(set={way.item: item}, sources={way.item: [way.over]})


def enter_subgraph(visit: Visit, node: Node) -> Visit:
    _check_depth(visit.run)
    plan = node.action
    delta, transients = _taken(visit, node)
    state = visits.changed(visit, delta, transients)
    way = visits.out_of(plan, START, state)
    with fenced(visit.run) as (tree, parent):
        child = _child(parent, "subgraph", scope=parent._path(node.name), version=plan.version, due=time.time())
        if plan.budget:
            child.budget, child.options = plan.budget.limit, replace(child._options, budgeted=True).dumps()
        _begin(tree, Visit(child, plan, visit.frame), delta, state, way)
        _await_children(tree, parent, plan, RETURN, 1)
    return visit.on(parent)


def _taken(visit: Visit, node: Node) -> tuple[Delta, dict[str, Any]]:
    """The subgraph's first state. A key of the same type is referred to, not stored again."""
    ours, view = visit.plan.codec, visit.view()
    take: dict[str, str] = {}
    delta, transients = Delta(take=take), {}
    for name, source in visit.plan.takes(node).items():
        key = node.action.codec.keys[name]
        is_stored = not callable(source) and source in visit.frame.state.values  # an `append` key starts unstored
        is_alike = is_stored and key.annotation == ours.keys[source].annotation
        if is_alike and name != source and secret.is_sealed(visit.frame.state.values[source]):
            is_alike = False  # it opens only under its own name
        if is_alike or (key.transient and not callable(source)):
            take[name] = source
            continue
        if not key.transient:  # with or without a value: an approval may rest on its absence
            delta.sources[name] = visit.plan.stored_keys(parameters(source)) if callable(source) else [source]
        try:
            value = evaluate(source, view) if callable(source) else view[source]
        except MissingInput:
            continue
        if key.transient:
            transients[name] = value
        else:
            delta.set[name] = key.encode(value, load_rows, visit.writer().keep)
    for name, given_to in visit.plan.gives(node).items():  # a change to it would reach that key too
        if take.get(name) != given_to:
            delta.sources.setdefault(name, []).append(given_to)
    if node.approval:
        delta.guards = list(visit.plan.takes(node))
    return delta, transients


def _check_depth(run: Run) -> None:
    if run.depth >= (limit := setting("MAX_DEPTH")):
        raise InvalidState(f"Branches and subgraphs are nested past MAX_DEPTH ({limit}) at {run._path(run.node)!r}.")


def _child(parent: Run, role: str, **own: Any) -> Run:
    return Run(
        **{**{name: getattr(parent, name) for name in _INHERITED}, **own},
        id=new_id(),
        parent_id=parent.pk,
        role=role,
        split=parent.node,
        origin_id=parent.head_id,
        batch=parent.visit,
        depth=parent.depth + 1,
        pausing=parent.pausing,
        created_at=timezone.now(),
    )


def _begin(tree: Tree, visit: Visit, delta: Delta, state: State, way: visits.Way) -> None:
    visit = checkpoints.write(tree, visit, drafts.draft(visit, "input", "", delta, state, way))
    tree.add(visit.run)
    if visit.run.position < _WORTH_CACHING:
        loading.cache.put(visit.frame)


def _await_children(tree: Tree, parent: Run, theirs: Plan, phase: str, moving: int) -> None:
    if theirs.codec.may_have_details:  # which a join in format 1 would drop
        tree.set(parent, version=parent.version | NEEDS_FORMAT_2)
    fields = {"due": None, "leased": False, "token": parent.token + 1, "queue": "", "crashes": 0}
    tree.set(parent, phase=phase, moving=moving, **fields)
