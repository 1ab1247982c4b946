"""Pauses, resumes, retries, cancels and releases runs. The caller holds the tree's lock."""

import time
from copy import copy
from dataclasses import replace
from typing import Any

from django.db.models import QuerySet

from agentflow.engine.commands import arguments
from agentflow.engine.commands.editing import note_edit, way_from
from agentflow.engine.state import compatibility, drafts, edit_rules, sealing, visits
from agentflow.engine.tree import checkpoints, status, threads
from agentflow.engine.tree.transaction import Tree
from agentflow.engine.waits import parking, questions, upgrade
from agentflow.errors import BudgetExceeded, Conflict, InvalidState, _Misfit
from agentflow.graph.functions import on_callers_values
from agentflow.graph.nodes import END
from agentflow.models import Run
from agentflow.models.run import ENDED, ENTER, UNDO, UNFINISHED


def _refuse(run: Run, verb: str) -> Conflict:
    return Conflict(f"Run {run.pk} is {run.status}{' and released' if run.released else ''}, so it cannot be {verb}.")


def _refuse_while_undoing(tree: Tree, verb: str) -> None:
    if tree.root.phase == UNDO:
        raise Conflict(f"Run {tree.root.pk} is being undone, so it cannot be {verb}.")


def _unfinished(run: Run) -> QuerySet[Run]:
    found = Run.objects.filter(root=run.root_id, status__in=UNFINISHED)
    return found.filter(pk__in=run._family()) if run.parent_id else found


def pause(tree: Tree, run: Run) -> None:
    _refuse_while_undoing(tree, "paused")
    if run.status in (*ENDED, "failed"):
        raise _refuse(run, "paused")
    if not run.pausing:
        tree.log(run, "paused", {})
    tree.set_all(_unfinished(run), pausing=True)
    # The rest pause when a worker next moves them.
    is_due = run.status == "queued" and run.due is not None and run.due <= time.time()
    if (is_due or run.wait == Run.Wait.LIMIT) and run.phase == ENTER and run.node != END:
        questions.pause(tree, run, f"Paused before {run._path(run.node)}")


def resume(tree: Tree, run: Run, update: Any, *, step: bool) -> None:
    if run.status == "completed" and not update:
        return
    pauses = list(run.pending.filter(kind="interrupt"))
    if not pauses and (update or step or not run.pausing or run.status not in UNFINISHED):
        if run.pending.exists():
            raise Conflict(f"Run {run.pk} waits for a review, which only reviews.answer() can pass.")
        raise Conflict(f"Run {run.pk} is {run.status}, and not paused.")
    if update and len(pauses) > 1:
        raise Conflict(f"{len(pauses)} children of run {run.pk} are paused. To give an update, resume one of them.")
    tree.set_all(_unfinished(run), pausing=step)
    for parent in tree.ancestors(run):
        tree.set(parent, pausing=step)
    if not pauses:
        tree.log(run, "unpaused", {})
    for pending in pauses:
        paused = tree.get(pending.run_id)
        if update:
            _apply(tree, paused, update)
        questions.close(tree, pending, "answered")
        checkpoints.remember(tree, paused, pause=None, resumed=True, stepping=step)
        tree.log(paused, "resumed", {"pending": pending.pk, **({"step": True} if step else {})})
        parking.unpark(tree, paused)


def clear_breakpoints(tree: Tree) -> None:
    for one in tree.select(_unfinished(tree.root)):
        tree.set(one, options=replace(one._options, pause_before=[], pause_after=[]).dumps())


def _apply(tree: Tree, run: Run, update: Any) -> None:
    visit = upgrade.adopt_for_verb(tree, run)
    with on_callers_values("A reducer"):
        writer = visit.writer().update(update)
    for name in writer.transients:
        raise InvalidState(f"{name!r} is Transient, so only a step can set it.", name)
    delta = writer.finish()
    state = visits.changed(visit, delta)
    before, after = visit.frame.state.values, state.values
    tree.flush()
    altered = [key for key in delta.keys if not sealing.are_same(key, before.get(key), after[key])]
    edit_rules.protect_approvals(run, run.head_id, altered)
    try:
        way = way_from(visit, state)
    except _Misfit:  # a deploy has removed the node that it came from, and so the route
        way = None
    was = copy(run)
    if way is None or (way.phase == run.phase == ENTER and way.node == run.node):
        checkpoints.write_within_visit(tree, visit, "edit", delta)
    else:  # or a new amount could pass on a route that was chosen for the old one
        checkpoints.write(tree, visit, drafts.draft(visit, "edit", "", delta, state, way))
    note_edit(tree, was, run, delta.keys)


def retry(tree: Tree, run: Run, given: Any) -> None:
    budget = arguments.limit_of(given)
    if tree.root.phase == UNDO and tree.root.status == "failed":
        _try_again(tree, tree.root)
        return
    _refuse_while_undoing(tree, "retried")
    if tree.root.released or not _unfinished(run).filter(status="failed").exists():
        raise _refuse(tree.root if tree.root.released else run, "retried")
    if budget is not None:
        for one in tree.select(_unfinished(tree.root)):
            tree.set(one, options=replace(one._options, budgeted=True).dumps())
        tree.set(run, budget=budget)
        if run.parent_id is None:
            terms = arguments.budget_terms(compatibility.visit_of(run, place=False), given)
            tree.set(run, options=replace(run._options, budget=terms).dumps())
    failed = tree.select(_unfinished(run).filter(status="failed").order_by("depth", "position"))
    parents = {one.parent_id for one in failed}
    for one in failed:
        if budget is not None and one.budget is not None and one.error.startswith(BudgetExceeded.__name__):
            tree.set(one, budget=max(one.budget, budget))
        if one.pk not in parents:
            _try_again(tree, one)


def _try_again(tree: Tree, run: Run) -> None:
    checkpoints.remember(tree, run, failures=0, recoveries=0)
    tree.set(run, crashes=0, error="", traceback="", ended_at=None)
    tree.log(run, "resumed", {"reason": "Retried"})
    status.wake(tree, run, ahead=True)


def cancel(tree: Tree, *, undo: bool) -> None:
    root = tree.root
    if root.status in ENDED or root.released:
        raise _refuse(root, "cancelled")
    if root.phase == UNDO:
        _steer_undoing(tree, undo=undo)
    else:
        reason = f"Cancelled by {tree.by.get_username()}" if tree.by else "Cancelled"
        status.end(tree, root, "cancelled", reason, undo=undo)
        if root.phase == UNDO:  # its "cancelled" comes only when that is done
            tree.log(root, "undoing", {}, node="")


def release(tree: Tree, *, undo: bool) -> None:
    root = tree.root
    if root.released or root.status not in (*ENDED, "failed"):
        raise _refuse(root, "released")
    tree.log(root, "released", {}, node="")
    if root._options.keep:  # the thread's memory goes with it, so the next run starts empty
        remembered = threads.runs_on(root.graph, root.thread).filter(released=False, status__in=ENDED)
        remembered.filter(ended_at__lte=root.ended_at).update(released=True)
    if root.phase == UNDO:
        checkpoints.remember(tree, root, ending={**root._memo.ending, "release": True})
        _steer_undoing(tree, undo=undo)
    elif not (root.status == "failed" and status.start_undoing(tree, release=True, undo=undo)):
        threads.leave(tree, release=True)


def _steer_undoing(tree: Tree, *, undo: bool) -> None:
    if not undo:
        status.stop_undoing(tree)
    elif tree.root.status == "failed":
        _try_again(tree, tree.root)
    else:
        raise Conflict(f"Run {tree.root.pk} is already being undone. Pass undo=False to stop and leave what remains.")
