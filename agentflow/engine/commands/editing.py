"""Edits a run, by adding a checkpoint."""

from copy import copy
from dataclasses import replace
from typing import Any

from django.utils import timezone

from agentflow.engine.state import compatibility, drafts, edit_rules, sealing, visits
from agentflow.engine.state.visits import Visit, Way
from agentflow.engine.tree import checkpoints
from agentflow.engine.tree.transaction import Tree
from agentflow.engine.waits import parking, questions, upgrade
from agentflow.errors import Conflict, InvalidState, _Misfit, _suggest
from agentflow.graph.functions import on_callers_values
from agentflow.graph.nodes import END, Target
from agentflow.graph.registry import find_plan
from agentflow.graph.state import Delta, State
from agentflow.models import Run
from agentflow.models.editor import Editor
from agentflow.models.notes import Memo
from agentflow.models.run import ENDED, ENTER, JOIN, RETURN, UNDO

_MOVED_ON = ". An edit has moved it on to "


def note_editor(tree: Tree) -> None:
    if tree.by:
        tree.insert(Editor, {"root_id": tree.root.pk, "user_id": tree.by.pk, "created_at": timezone.now()})
        questions.recount(tree)


def note_edit(tree: Tree, was: Run, run: Run, keys: list[str]) -> None:
    """Logs an edit, with what it made the run leave behind. `was` is a copy from before it."""
    data: dict[str, Any] = {"checkpoint": run.head_id, "keys": keys}
    if _has_moved(was, run):
        data |= {"skipped": _skipped(was, run)} if was.phase == ENTER and was.node != END else {}
        data |= {"next": _ahead(run)}
    if was.visit != run.visit and (was.attempt or was._memo.cost != Memo.cost):
        data["dropped"] = {"path": was._path(was.node), "attempts": was.attempt, "cost": was._memo.cost}
    tree.log(run, "edited", data)
    note_editor(tree)


def _has_moved(was: Run, run: Run) -> bool:
    return (was.phase, was.node) != (run.phase, run.node)


def _skipped(was: Run, run: Run) -> list[str]:
    plan = find_plan(run.graph, run.scope) if run.phase == ENTER else None
    return [was._path(name) for name in (plan.passed_over(was.node, run.node) if plan else [was.node])]


def _ahead(run: Run) -> str:
    if run.phase != ENTER:
        return f"what follows {run._path(run.node)}"
    return "the end" if run.node == END else run._path(run.node)


def plan_change(visit: Visit, changes: Any, goto: str | None = None) -> tuple[Delta, State, Way]:
    """Validates changes at a checkpoint, and chooses the way out of it again. It writes nothing."""
    delta = visit.writer().replace(changes).finish()
    edit_rules.protect_reducers(visit.run, delta.keys)
    state = visits.changed(visit, delta)
    return delta, state, visits.into(goto) if goto else way_from(visit, state)


def way_from(visit: Visit, state: State) -> Way:
    """Chooses the way on from the visit's checkpoint again, on changed values."""
    phase, node = visit.frame.restart
    node = visit.plan.current_name(node)
    with on_callers_values(f"The route after {node!r}"):
        return visits.into(node) if phase == ENTER else visits.out_of(visit.plan, node, state)


def edit(tree: Tree, run: Run, changes: Any, target: Target | None, *, keep_key: bool = False) -> None:
    _check_editable(tree, run, target)
    visit = _editable_visit(tree, run)
    goto = None if target is None else visit.plan.name_of(target)
    if goto is not None:
        _check_goto(visit, goto)
    try:
        delta, state, way = plan_change(visit, changes, goto)
    except _Misfit as error:
        raise Conflict(f"The run cannot go on as it stands. {error} Or name its next node with goto.") from None
    tree.flush()
    edit_rules.protect_approvals(run, run.head_id, delta.keys)
    pending = questions.open_on(run)
    is_paused = pending is not None and pending.kind == "interrupt"
    checkpoint = drafts.draft(visit, "edit", "", delta, state, None if run.status in ENDED else way)
    if run.status not in ENDED and way.phase == run.phase == ENTER and way.node == run.node:
        checkpoint.fields.update(_staying(visit, delta, keep_key=keep_key))
    was = copy(run)
    checkpoints.write(tree, visit, checkpoint)
    has_moved = _has_moved(was, run)
    if pending and (has_moved or not is_paused):
        questions.close(tree, pending, "withdrawn", "edited")
    note_edit(tree, was, run, delta.keys)
    if is_paused:
        if has_moved:
            questions.pause(tree, run, f"Paused before {_ahead(run)}")
    elif run.status not in (*ENDED, "failed"):
        parking.unpark(tree, run)
    elif has_moved:
        tree.set(run, reason=run.reason.partition(_MOVED_ON)[0].removesuffix(".") + _MOVED_ON + _ahead(run))


def _staying(visit: Visit, delta: Delta, *, keep_key: bool) -> dict[str, Any]:
    """What a run keeps of its visit when an edit leaves it at the same node. Approvals are never among it."""
    run, memo = visit.run, Memo(until=visits.timer_after(visit, delta.keys))
    if not keep_key:
        return {"memo": memo.dumps()}
    memo = replace(memo, once=run._memo.once, cost=run._memo.cost)
    return {"memo": memo.dumps(), "visit": run.visit, "attempt": run.attempt, "version": run.version}


def _check_editable(tree: Tree, run: Run, goto: Target | None) -> None:
    parent = tree.get(run.parent_id) if run.parent_id else None
    why = ""
    if tree.root.released:
        why = "it is released. Fork it instead"
    elif tree.root.phase == UNDO:
        why = "it is being undone"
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
    """A blocked or damaged run may be edited as it stands, since the edit may be what makes it fit."""
    try:
        visit = compatibility.visit_of(run, place=False)
    except _Misfit as error:
        raise Conflict(f"The run cannot go on as it stands. {error}") from None
    if visit.frame.version == visit.plan.version and (run.status == "blocked" or _has_altered_secret(visit)):
        return visit
    return upgrade.adopt_for_verb(tree, run, place=False)


def _has_altered_secret(visit: Visit) -> bool:
    try:
        sealing.check(visit)
    except _Misfit as error:
        return bool(error.key)  # with none it is the data key that is missing, which no edit mends
    return False


def _check_goto(visit: Visit, goto: str) -> None:
    plan, run = visit.plan, visit.run
    allowed = {*plan.nodes, END}
    if run.role in ("parallel", "map"):
        way = plan.split(run.split)
        allowed = {way.join, *plan.branch_nodes(way)}
    if goto not in allowed:
        raise InvalidState(f"goto cannot lead this run to {goto!r:.100}. {_suggest(goto, sorted(allowed))}", "goto")
