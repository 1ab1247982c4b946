"""Edits and forks. Both only add checkpoints."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from django.utils import timezone

from agentflow.engine import checkpoints, fit, frames, guards, questions, status, threads
from agentflow.engine.checkpoints import Visit, Way
from agentflow.engine.frames import Frame
from agentflow.engine.tree import Tree
from agentflow.errors import Conflict, InvalidState, _Misfit, _suggest
from agentflow.graph.functions import on_callers_values
from agentflow.graph.nodes import END, Target
from agentflow.graph.state import Delta, State
from agentflow.models import Checkpoint, Run
from agentflow.models.base import new_id
from agentflow.models.editor import Editor
from agentflow.models.run import ENDED, ENTER, JOIN, RETURN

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
)


def note_editor(tree: Tree) -> None:
    if tree.by:
        tree.insert(Editor, {"root_id": tree.root.pk, "user_id": tree.by.pk, "created_at": timezone.now()})


def plan_change(visit: Visit, changes: Any, goto: str | None = None) -> tuple[Delta, State, Way]:
    """Validates changes at a checkpoint, and chooses the way out of it again. It writes nothing."""
    delta = visit.writer().replace(changes).finish()
    guards.protect_reducers(visit.run, delta.keys)
    state = checkpoints.changed(visit, delta)
    phase, node = (ENTER, goto) if goto else visit.frame.restart
    node = visit.plan.current_name(node)
    with on_callers_values(f"The route after {node!r}"):
        return delta, state, checkpoints.into(node) if phase == ENTER else checkpoints.out_of(visit.plan, node, state)


def edit(tree: Tree, run: Run, changes: Any, target: Target | None) -> None:
    _check_editable(tree, run, target)
    visit = _editable_visit(tree, run)
    goto = None if target is None else visit.plan.name_of(target)
    if goto is not None:
        _check_goto(visit, goto)
    try:
        delta, state, way = plan_change(visit, changes, goto)
    except _Misfit as error:
        raise Conflict(f"The run does not fit the code. {error} Or name its next node with goto.") from None
    tree.flush()
    guards.protect_approvals(run, run.head_id, delta.keys)
    pending = questions.open_on(run)
    is_paused = pending is not None and pending.kind == "interrupt"
    checkpoints.write(
        tree, visit, checkpoints.draft(visit, "edit", "", delta, state, None if run.status in ENDED else way)
    )
    tree.log(run, "edited", {"checkpoint": run.head_id, "keys": delta.keys})
    note_editor(tree)
    if pending and not is_paused:
        questions.close(tree, pending, "withdrawn", "edited")
    if run.status not in (*ENDED, "failed") and not is_paused:
        status.wake(tree, run)


def _check_editable(tree: Tree, run: Run, goto: Target | None) -> None:
    parent = tree.get(run.parent_id) if run.parent_id else None
    why = ""
    if tree.root.released:
        why = "it is released. Fork it instead"
    elif run.head_id is None:
        why = "it has not begun"
    elif run.leased or (parent and parent.leased):
        why = "it is executing. Pause it first"
    elif run.phase in (JOIN, RETURN):
        why = "it has children that are not merged yet. Edit the child"
    elif parent and (parent.visit != run.batch or parent.status in ENDED):
        why = "its parent has gone on without it. Edit the parent, or fork"
    elif goto is not None and run.status not in ("failed", "blocked"):
        why = f"it is {run.status}, and goto is only for a failed or blocked run"
    if why:
        raise Conflict(f"Run {run.pk} cannot be edited: {why}.")


def _editable_visit(tree: Tree, run: Run) -> Visit:
    """A blocked run may be edited as it stands, since the edit may be what makes it fit."""
    try:
        visit = fit.visit_of(run, place=False)
    except _Misfit as error:
        raise Conflict(f"The run does not fit the code. {error}") from None
    if run.status == "blocked" and visit.frame.version == visit.plan.version:
        return visit
    return fit.adopt_for_verb(tree, run, place=False)


def _check_goto(visit: Visit, goto: str) -> None:
    plan, run = visit.plan, visit.run
    allowed = {*plan.nodes, END}
    if run.role in ("parallel", "map"):
        way = plan.split(run.split)
        allowed = {way.join, *plan.branch_nodes(way)}
    if goto not in allowed:
        raise InvalidState(f"goto cannot lead this run to {goto!r:.100}. {_suggest(goto, sorted(allowed))}", "goto")


def fork(source: Tree, run: Run, checkpoint: Checkpoint, changes: Any) -> Run:
    """Copies the line from the top-level run down to the checkpoint's, with their siblings as they stand."""
    line = [*reversed(list(source.ancestors(run))), run]
    label = _label_after(threads.runs_on(run.graph, run.thread).values_list("fork_label", flat=True).distinct())
    root = _copy(line[0], None, fork_label=label, ancestor_id=source.root.pk)
    root.position = 0
    tree = Tree(root, source.by)
    copy = root
    for above, below in pairwise(line):
        _carry(tree, copy, above, frames.load(below.origin_id, above))
        tree.set(copy, phase=RETURN if below.role == "subgraph" else JOIN, node=below.split)
        for sibling in Run.objects.filter(parent=above.pk, batch=below.batch).exclude(pk=below.pk).order_by("position"):
            _copy_sibling(tree, sibling, copy)
        copy = _copy(below, copy)
    _diverge(tree, copy, run, checkpoint, changes)
    tree.log(root, "forked", {"checkpoint": checkpoint.pk, "run": source.root.pk}, node="")
    for user_id in Editor.objects.filter(root=source.root.pk).values_list("user_id", flat=True).distinct():
        tree.insert(Editor, {"root_id": root.pk, "user_id": user_id, "created_at": root.created_at})
    note_editor(tree)
    _set_moving(tree, root)
    tree.close()
    return root


def _label_after(labels: Iterable[str]) -> str:
    """b, c, ... z, aa, ab, ..."""
    last = max(labels, key=lambda label: (len(label), label), default="a")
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
    visit = Visit(copy, fit.plan_for(run, place=False), replace(frame, weight=0))
    copy.version, copy.structure_id = frame.version, run.structure_id
    tree.add(copy)
    state = State(frame.state.values, frame.state.sizes)
    first = checkpoints.draft(visit, "fork", "", Delta(), state, None, version=frame.version)
    return checkpoints.write(tree, visit, first)


def _copy_sibling(tree: Tree, run: Run, parent: Run) -> None:
    copy = _copy(run, parent, phase=run.phase, node=run.node, queue=run.queue, steps=run.steps)
    _carry(tree, copy, run, frames.load(run.head_id, run))
    has_children = run.phase in (JOIN, RETURN)
    if has_children:
        for child in Run.objects.filter(parent=run.pk, batch=run.visit).order_by("position"):
            _copy_sibling(tree, child, copy)
    if run.status == "completed" or (run.status == "rejected" and not has_children):
        tree.set(copy, status=run.status, reason=run.reason, ended_at=timezone.now())


def _diverge(tree: Tree, copy: Run, run: Run, checkpoint: Checkpoint, changes: Any) -> None:
    frame = frames.load(checkpoint.pk, run)
    visit = Visit(
        copy, fit.plan_for(run, place=False), replace(frame, state=State(frame.state.values, frame.state.sizes))
    )
    kind, head = "fork", frame.id
    if fit.upgrade_delta(visit.plan, frame):
        visit = _carry(tree, copy, run, frame)
        visit = fit.adopt(tree, visit)
        kind, head = "edit", visit.frame.id
        tree.flush()
    else:
        copy.version, copy.structure_id = visit.plan.version, fit.store_structure(tree, fit.top_plan(run))
        tree.add(copy)
    delta, state, way = plan_change(visit, changes)
    guards.protect_approvals(run, head, delta.keys)
    checkpoints.write(tree, visit, checkpoints.draft(visit, kind, "", delta, state, way))


def _set_moving(tree: Tree, run: Run) -> None:
    """Queues a new fork's unfinished runs, within each map's limit."""
    unfinished = tree.select(Run.objects.filter(root=run.pk).exclude(status__in=ENDED).order_by("depth", "position"))
    parents = {one.parent_id for one in unfinished}
    for one in unfinished:
        tree.set(one, status="waiting")
    for one in unfinished:
        if one.pk not in parents:
            status.wake(tree, one)
