"""Starts a new run from a checkpoint of another."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from django.db.models.functions import Length
from django.utils import timezone

from agentflow.engine.commands.editing import note_editor, plan_change
from agentflow.engine.state import compatibility, drafts, edit_rules, loading
from agentflow.engine.state.history import History
from agentflow.engine.state.loading import Frame
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints, effects, status, subjects, threads
from agentflow.engine.tree.transaction import Tree
from agentflow.engine.waits import messages, upgrade
from agentflow.graph.state import Delta, State
from agentflow.models import Checkpoint, Run
from agentflow.models.base import new_id
from agentflow.models.editor import Editor
from agentflow.models.run import ENDED, JOIN, RETURN

_COPIED = (
    "graph",
    "thread",
    "started_by_id",
    "options",
    "scope",
    "role",
    "split",
    "join",
    "position",
    "depth",
    "width",
    "budget",
    "priority",
    "lane",
    "rank",
)


def fork(source: Tree, run: Run, checkpoint: Checkpoint, changes: Any) -> Run:
    """Copies the line from the top-level run down to the checkpoint's, with their siblings as they stand."""
    line = [*reversed(list(source.ancestors(run))), run]
    root = _copy(line[0], None, fork_label=_next_label(run), ancestor_id=source.root.pk)
    root.position = 0
    tree = Tree(root, source.by)
    if source.root._options.undoable:
        effects.inherit(tree, History(checkpoint))
    copy = root
    for above, below in pairwise(line):
        _carry(tree, copy, above, loading.load(below.origin_id, above))
        tree.set(copy, phase=RETURN if below.role == "subgraph" else JOIN, node=below.split)
        for sibling in Run.objects.filter(parent=above.pk, batch=below.batch).exclude(pk=below.pk).order_by("position"):
            _copy_sibling(tree, sibling, copy)
        copy = _copy(below, copy)
    _diverge(tree, copy, run, checkpoint, changes)
    if compatibility.top_plan(run).waits:
        messages.inherit(tree, source.root, History(checkpoint))
    tree.log(root, "forked", {"checkpoint": checkpoint.pk, "run": source.root.pk}, node="")
    for user_id in Editor.objects.filter(root=source.root.pk).values_list("user_id", flat=True).distinct():
        tree.insert(Editor, {"root_id": root.pk, "user_id": user_id, "created_at": root.created_at})
    note_editor(tree)
    subjects.inherit(tree, source.root)
    _set_moving(tree, root)
    tree.close()
    return root


def _next_label(run: Run) -> str:
    """b, c, ... z, aa, ab, ..."""
    labels = threads.runs_on(run.graph, run.thread).exclude(fork_label="a").values_list("fork_label", flat=True)
    last = labels.order_by(Length("fork_label"), "fork_label").last() or "a"
    stem = last.rstrip("z")
    return (stem[:-1] + chr(ord(stem[-1]) + 1) if stem else "a") + "a" * (len(last) - len(stem))


def _copy(run: Run, parent: Run | None, **own: Any) -> Run:
    pk = new_id()
    copy = Run(**{name: getattr(run, name) for name in _COPIED}, id=pk, root_id=pk, created_at=timezone.now(), **own)
    if parent:
        copy.parent_id, copy.root_id, copy.fork_label = parent.pk, parent.root_id, parent.fork_label
        copy.origin_id, copy.batch = parent.head_id, parent.visit
    return copy


def _carry(tree: Tree, copy: Run, run: Run, frame: Frame) -> Visit:
    """Gives a copy its first checkpoint, which changes nothing."""
    visit = Visit(copy, compatibility.plan_for(run, place=False), replace(frame, weight=0))
    copy.version, copy.structure_id = frame.version, run.structure_id
    tree.add(copy)
    state = State(frame.state.values, frame.state.sizes)
    first = drafts.draft(visit, "fork", "", Delta(), state, None, version=frame.version)
    return checkpoints.write(tree, visit, first)


def _copy_sibling(tree: Tree, run: Run, parent: Run) -> None:
    copy = _copy(run, parent, phase=run.phase, node=run.node, queue=run.queue, steps=run.steps)
    _carry(tree, copy, run, loading.load(run.head_id, run))
    has_children = run.phase in (JOIN, RETURN)
    if has_children:
        for child in Run.objects.filter(parent=run.pk, batch=run.visit).order_by("position"):
            _copy_sibling(tree, child, copy)
    if run.status == "completed" or (run.status == "rejected" and not has_children):
        tree.set(copy, status=run.status, reason=run.reason, ended_at=timezone.now())


def _diverge(tree: Tree, copy: Run, run: Run, checkpoint: Checkpoint, changes: Any) -> None:
    frame = loading.load(checkpoint.pk, run)
    visit = Visit(
        copy,
        compatibility.plan_for(run, place=False),
        replace(frame, state=State(frame.state.values, frame.state.sizes)),
    )
    kind, head = "fork", frame.id
    if compatibility.upgrade_delta(visit.plan, frame):
        visit = _carry(tree, copy, run, frame)
        visit = upgrade.adopt(tree, visit)
        kind, head = "edit", visit.frame.id
        tree.flush()
    else:
        copy.version, copy.structure_id = visit.plan.version, upgrade.store_structure(tree, compatibility.top_plan(run))
        tree.add(copy)
    delta, state, way = plan_change(visit, changes)
    edit_rules.protect_approvals(run, head, delta.keys)
    checkpoints.write(tree, visit, drafts.draft(visit, kind, "", delta, state, way))


def _set_moving(tree: Tree, run: Run) -> None:
    """Queues a new fork's unfinished runs, within each map's limit."""
    unfinished = tree.select(Run.objects.filter(root=run.pk).exclude(status__in=ENDED).order_by("depth", "position"))
    parents = {one.parent_id for one in unfinished}
    for one in unfinished:
        tree.set(one, status="waiting")
    for one in unfinished:
        if one.pk not in parents:
            status.wake(tree, one)
