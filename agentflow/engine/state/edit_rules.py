"""Keeps edits from changing what an approval rests on, or what a parent's reducer is owed."""

from collections.abc import Iterable
from uuid import UUID

from agentflow.engine.state import compatibility
from agentflow.errors import Conflict, InvalidState
from agentflow.graph.state import Delta
from agentflow.models import Checkpoint, Run, lineage
from agentflow.models.lineage import Link

_BY_THE_GRAPH = ("step", "join", "message")


def guarded(way: Iterable[tuple[Link, Delta]]) -> dict[str, str]:
    """The keys that an approval on this way showed or read, and that no step has written since, with where."""
    guards: dict[str, str] = {}
    for link, delta in way:
        before = guards
        if delta.take is not None:
            guards = {own: before[theirs] for own, theirs in delta.take.items() if theirs in before}
            if link.kind != "input" and before:  # an upgrade may have moved an approved value to any key that it set
                guards |= dict.fromkeys(delta.set, next(iter(before.values())))
        if link.kind in _BY_THE_GRAPH:
            altered = delta.altered
            guards = {name: path for name, path in guards.items() if name not in altered}
        for own, sources in delta.sources.items():
            if paths := [before[source] for source in sources if source in before]:
                guards[own] = paths[0]
        guards |= dict.fromkeys(delta.guards, link.path)
    return guards


def set_by_hand(way: Iterable[tuple[Link, Delta]]) -> set[str]:
    """The keys that a person was the last to set on this way."""
    manual: set[str] = set()
    for link, delta in way:
        if link.kind in _BY_THE_GRAPH:
            manual = manual.difference(delta.altered).union(delta.manual)
        elif delta.take is None:
            manual.update(delta.keys)
    return manual


def parsed(way: Iterable[Link]) -> list[tuple[Link, Delta]]:
    return [(link, Delta.loads(link.delta)) for link in way]


def protect_approvals(run: Run, head: UUID | None, keys: list[str]) -> None:
    """Raises if a change to these keys at this checkpoint would ride on an earlier approval."""
    if not keys:
        return
    way: list[Link] = []
    for _ in range(run.depth + 1):
        if head:
            way = lineage.line(head, lineage.AT_INPUT) + way
            head = Checkpoint._meta.pk.to_python(way[0].parent_id)
    guards = guarded(parsed(way)) | _guarded_by_siblings(run)
    for name in keys:
        if name in guards:
            raise Conflict(
                f"{name!r} cannot change here, because the review at {guards[name]!r} was passed on its present value. "
                "Fork from before that review, so that it is asked again."
            )


def _guarded_by_siblings(run: Run) -> dict[str, str]:
    """A parallel branch's change reaches the join, where it would meet another branch's approval of the old value."""
    guards: dict[str, str] = {}
    if run.parent is None:
        return guards
    if run.role == "parallel":
        siblings = Run.objects.filter(parent=run.parent_id, batch=run.batch).exclude(pk=run.pk)
        for way in lineage.lines(list(siblings.values_list("head_id", flat=True)), lineage.AT_INPUT).values():
            guards |= guarded(parsed(way[1:]))
    above = _guarded_by_siblings(run.parent)
    if run.role == "subgraph" and above:
        plan = compatibility.plan_for(run.parent, place=False)
        above = {own: above[theirs] for own, theirs in plan.gives(plan.node(run.split)).items() if theirs in above}
    return above | guards


def protect_reducers(run: Run, keys: Iterable[str]) -> None:
    """A child hands its parent updates, not values, so it has no way to hand over a replacement."""
    if run.parent_id is None:
        return
    plan = compatibility.top_plan(run).subgraph(run.scope.rpartition("/")[0] if run.role == "subgraph" else run.scope)
    gives = plan.gives(plan.node(run.split)) if run.role == "subgraph" else {name: name for name in plan.codec.stored}
    for name in keys:
        if name in gives and plan.codec.keys[gives[name]].reducer:
            raise InvalidState(
                f"{name!r} returns to the parent run through a reducer, so it cannot be replaced inside a branch or "
                "subgraph. Change it before the split, or after the join.",
                name,
            )
