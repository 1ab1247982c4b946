"""Brings finished children's updates back into their parent, in one `join` checkpoint."""

from collections.abc import Iterator, Sequence
from typing import Any
from uuid import UUID

from agentflow.conf import setting
from agentflow.engine.execution import commit
from agentflow.engine.state import compatibility, drafts, edit_rules, loading, visits
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import status
from agentflow.engine.tree.transaction import fenced
from agentflow.errors import ConflictingWrites
from agentflow.graph import secret
from agentflow.graph.functions import parameters
from agentflow.graph.plain import dumps_exact
from agentflow.graph.plan import Plan
from agentflow.graph.state import Delta, Writer, fold
from agentflow.models import Checkpoint, Run, lineage
from agentflow.models.base import load_rows
from agentflow.models.lineage import Link
from agentflow.models.run import JOIN

Line = list[tuple[Link, Delta]]
_FIRST_READ, _READ_BYTES = 4, 4 * 1024 * 1024


def merge(visit: Visit) -> Visit:
    run, plan = visit.run, visit.plan
    found = Run.objects.filter(parent=run.pk, batch=run.visit).order_by("position")
    children = list(found.values_list("status", "structure_id", "head_id"))
    statuses, structures, heads = zip(*children, strict=True)
    if set(statuses) != {"completed"}:
        with fenced(run) as (tree, parent):
            if "rejected" in statuses:  # a fork keeps the siblings that had ended
                status.end(tree, parent, "rejected", "A branch had been rejected")
            else:
                status.gather(tree, parent)
        return visit.on(parent)
    if set(structures) != {run.structure_id}:
        compatibility.check_children(run)
    writer, manual = visit.writer(), set[str]()
    lines = _read(visit, heads, writer, manual)
    if run.phase == JOIN:
        guarded = _merge_branches(visit, lines, writer, manual)
    else:
        guarded = _merge_subgraph(visit, next(lines), writer)
        manual = {ours for theirs, ours in plan.gives(plan.node(run.node)).items() if theirs in manual}
    delta = writer.finish()
    delta.guards = [name for name in plan.codec.stored if name in guarded]
    delta.manual = [name for name in delta.keys if name in manual]
    state = visits.changed(visit, delta)
    node = plan.current_name(run.node)
    if run.phase == JOIN:
        node, way = "", visits.into(plan.split(node).join)
    else:
        way = visits.out_of(plan, node, state)
    return commit.commit(visit, drafts.draft(visit, "join", node, delta, state, way))


def _read(visit: Visit, heads: Sequence[UUID], writer: Writer, manual: set[str]) -> Iterator[Line]:
    """A few megabytes at a time, so that a join which grows past the limit is refused before the rest is read."""
    count, unchecked = _FIRST_READ, 0
    while some := heads[:count]:
        if unchecked > setting("MAX_STATE_BYTES"):
            visits.changed(visit, writer.reduced_so_far())
            unchecked = 0
        ways, heads = lineage.lines(some, lineage.AT_INPUT), heads[count:]
        size = sum(len(link.delta) for way in ways.values() for link in way)
        count, unchecked = max(len(some) * min(_READ_BYTES, 8 * size) // size, 1), unchecked + size
        for head in some:
            line = edit_rules.parsed(ways.pop(head))
            manual.update(edit_rules.set_by_hand(line[1:]))
            yield line


def _merge_branches(visit: Visit, lines: Iterator[Line], writer: Writer, manual: set[str]) -> set[str]:
    plan = visit.plan
    split = plan.split(visit.run.node)
    settled: dict[str, tuple[Any, str]] = {}
    guarded: set[str] = set()
    unseen: dict[str, str] = {}  # keys that one branch approved as they were at the split
    for line in lines:
        final: dict[str, tuple[Any, str]] = {}
        for name, plain, path in _writes(plan, line):
            if plan.codec.key(name).reducer:
                writer.replay(name, plain)
            elif split.kind == "parallel":
                final[name] = plain, path
        for name, (plain, path) in final.items():
            earlier, other = settled.setdefault(name, (plain, path))
            if not plan.codec.keys[name].is_unchanged(earlier, plain):
                raise ConflictingWrites(
                    f"{other!r} and {path!r} set {name!r} to different values in parallel branches. "
                    "Give the key a reducer, or give each branch its own key."
                )
        approved = edit_rules.guarded(line[1:])
        settled |= {name: final[name] for name in approved if name in final}  # equal values can differ in details
        guarded |= {split.over if name == split.item else name for name in approved}
        unseen |= {name: path for name, path in approved.items() if name not in final}
    for name, (plain, _) in settled.items():
        before = visit.frame.state.values.get(name)
        if name in unseen and name in manual and not plan.codec.keys[name].is_same(before, plain):
            raise ConflictingWrites(
                f"A person changed {name!r} in one branch, while the review at {unseen[name]!r} passed its old value "
                "in another. Change it back, or fork from before the split."
            )
        writer.replay(name, plain)
    return guarded


def _merge_subgraph(visit: Visit, line: Line, writer: Writer) -> set[str]:
    plan = visit.plan
    node = plan.node(visit.run.node)
    child, gives, takes = node.action, plan.gives(node), plan.takes(node)

    def give(name: str, plain: Any) -> None:
        theirs, ours = child.codec.keys[name], plan.codec.keys[gives[name]]
        same = theirs.annotation == ours.annotation
        if theirs.name != ours.name:
            plain = secret.opened(name, plain)  # it opens only under its own name
        writer.replay(ours.name, plain if same else ours.encode(theirs.decode(plain, None), load_rows, writer.keep))

    replaced: dict[str, Any] = {}
    for name, plain, _ in _writes(child, line):
        if name in gives and plan.codec.keys[gives[name]].reducer:
            give(name, plain)
        elif name in gives:
            replaced[name] = plain
    if any(child.codec.keys[name].reducer for name in replaced):
        final = loading.load(_pk(line[-1][0].id))
        values = compatibility.upgraded(child, final.version, final.state.values)
        replaced = {name: values[name] for name in replaced}
    for name, plain in replaced.items():
        give(name, plain)
    guarded: set[str] = set()
    for name in edit_rules.guarded(line[1:]):
        source = takes.get(name, "")
        guarded |= {gives.get(name, ""), *(plan.stored_keys(parameters(source)) if callable(source) else [source])}
    return guarded


def _writes(plan: Plan, line: Line) -> Iterator[tuple[str, Any, str]]:
    """A child's updates in order, each with the path that made it, as the present version would have written them."""
    is_old = plan.upgrade is not None and line[0][0].version < plan.version
    values = loading.load(_pk(line[0][0].id)).state.values if is_old else {}
    for link, delta in line[1:]:
        for name, plain in delta.writes() if delta.take is None else ():
            if is_old and link.version < plan.version:
                before = compatibility.upgraded(plan, link.version, values)
                for new, value in compatibility.upgraded(plan, link.version, {**values, name: plain}).items():
                    if new == name or new not in before or dumps_exact(before[new]) != dumps_exact(value):
                        yield new, value, link.path
            else:
                yield name, plain, link.path or link.kind
        values = fold(values, [delta]) if is_old else values


def _pk(stored: Any) -> UUID:
    pk: UUID = Checkpoint._meta.pk.to_python(stored)
    return pk
