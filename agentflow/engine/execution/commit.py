"""The fenced commit: a checkpoint is written only if its worker still owns the run."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from django.db import transaction

from agentflow.engine import db
from agentflow.engine.db.errors import Fenced
from agentflow.engine.execution.side_writes import Journal
from agentflow.engine.execution.step_transaction import StepTransaction
from agentflow.engine.state.drafts import Draft
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints, effects, gathering, plain_commit, status
from agentflow.engine.tree.transaction import Tree, fenced
from agentflow.models import Checkpoint, Run

T = TypeVar("T")


def commit(visit: Visit, checkpoint: Draft, journal: Journal | None = None, *, can_undo: bool = False) -> Visit:
    """Joins the step's transaction if there is one. The run stays claimed for its next step, unless it completes."""
    run = visit.run
    is_plain = not (can_undo or (journal and journal.unwritten) or (run.join and gathering.growth(visit, checkpoint)))
    if checkpoint.is_event and is_plain:
        if db.is_postgres() and not (checkpoint.completes and (run.parent_id is None or run.width)):
            return _in_one_statement(visit, checkpoint)
        if run.parent_id is None and not checkpoint.completes:
            return _in_two_statements(visit, checkpoint)
    with fenced(run) as (tree, locked):
        if journal:
            journal.write(tree, locked)
        if can_undo:
            effects.record(tree, run, checkpoint.row["node"], checkpoint.frame.id)
        return commit_locked(tree, visit.on(locked), checkpoint)


def commit_locked(tree: Tree, visit: Visit, checkpoint: Draft) -> Visit:
    moved = checkpoints.write(tree, visit, checkpoint)
    if grown := gathering.growth(visit, checkpoint):
        gathering.count(tree, moved.run, grown)
    if checkpoint.completes:
        status.complete(tree, moved.run)
    return moved


def in_step_transaction(run: Run, step: StepTransaction, work: Callable[[], T], finish: Callable[[T], Visit]) -> Visit:
    """Calls the graph's code, then a fenced `finish`, so that both commit or neither does."""
    moved, has_hooks = None, False
    with step.open():
        result = work()
        has_hooks = step.has_hooks
        if step.is_used or (step.is_sqlite and run.parent_id is None):  # there a second transaction would cost more
            step.lock(run)
            moved = finish(result)
    if moved and has_hooks:  # one may have paused or cancelled the run, or taken long enough for someone else to
        pausing = Run.objects.filter(pk=run.pk, token=moved.run.token).values_list("pausing", flat=True).first()
        moved.run.leased, moved.run.pausing = moved.run.leased and pausing is not None, bool(pausing)
    return moved or finish(result)


def _in_one_statement(visit: Visit, checkpoint: Draft) -> Visit:
    run, fields = visit.run, _changed_fields(visit.run, checkpoint)
    if checkpoint.completes:
        ended = {"status": "completed", "ended_at": checkpoint.row["created_at"], "error": "", "traceback": ""}
        fields |= {**ended, "due": None, "leased": False, "token": run.token + 1}
    pausing = plain_commit.commit(plain_commit.Change(run, fields, checkpoint.row))
    return _moved(visit, checkpoint, {**fields, "pausing": pausing})


def _in_two_statements(visit: Visit, checkpoint: Draft) -> Visit:
    run, runs, current = visit.run, db.table(Run), db.connection()
    fields = _changed_fields(run, checkpoint)
    sql = f"""UPDATE agentflow_run SET seq = seq + 1, {db.assignments(fields)}
    WHERE id = %s AND token = %s AND head_id = %s RETURNING seq, pausing"""
    params = [*runs.params(fields), *runs.params({"id": run.pk, "token": run.token, "head_id": run.head_id})]
    with nullcontext() if current.in_atomic_block else transaction.atomic(using=current.alias):
        found = db.query(sql, params, current)
        if not found:
            raise Fenced
        db.execute_all(list(db.table(Checkpoint).inserts([{**checkpoint.row, "seq": found[0][0]}])))
    return _moved(visit, checkpoint, {**fields, "pausing": bool(found[0][1])})


def _changed_fields(run: Run, checkpoint: Draft) -> dict[str, Any]:
    always = ("memo", "version")  # the attempt may have changed them on another connection
    return {name: value for name, value in checkpoint.fields.items() if name in always or getattr(run, name) != value}


def _moved(visit: Visit, checkpoint: Draft, fields: dict[str, Any]) -> Visit:
    """A copy, since the transaction may yet fail, and the failure is then recorded against the run as it was."""
    run = Run.__new__(Run)
    vars(run).update(vars(visit.run), **fields)
    return Visit(run, visit.plan, checkpoint.frame)
