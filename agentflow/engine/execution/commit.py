"""The fenced commit: a checkpoint is written only if its worker still owns the run."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, TypeVar

from django.db import transaction

from agentflow.engine import db
from agentflow.engine.db.connections import in_line
from agentflow.engine.db.errors import Fenced
from agentflow.engine.execution.side_writes import Journal
from agentflow.engine.execution.step_transaction import StepTransaction
from agentflow.engine.queue import broker
from agentflow.engine.state.drafts import Draft
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints, effects, gathering, status
from agentflow.engine.tree.transaction import Tree, fenced, patiently
from agentflow.graph.codec import dumps
from agentflow.models import Checkpoint, Run

T = TypeVar("T")
_FENCE = "id = %s AND token = %s AND head_id = %s"


def commit(visit: Visit, checkpoint: Draft, journal: Journal | None = None, *, can_undo: bool = False) -> Visit:
    """Joins the step's transaction if there is one. The run stays claimed for its next step, unless it completes."""
    run = visit.run
    is_plain = not (can_undo or (journal and journal.unwritten) or (run.join and gathering.growth(visit, checkpoint)))
    if checkpoint.is_event and is_plain:
        current = db.connection()
        if current.vendor == "postgresql" and not (checkpoint.completes and (run.parent_id is None or run.width)):
            if run.parent_id is None:
                return patiently(lambda: _in_one_statement(visit, checkpoint, current))
            with in_line(run.root_id):  # which may lend it another connection
                return patiently(lambda: _in_one_statement(visit, checkpoint, db.connection()))
        if run.parent_id is None and not checkpoint.completes:
            return _in_two_statements(visit, checkpoint, current)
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


def _in_one_statement(visit: Visit, checkpoint: Draft, current: Any) -> Visit:
    run, row = visit.run, checkpoint.row
    fields = _changed_fields(run, checkpoint)
    if checkpoint.completes:
        ended = {"status": "completed", "ended_at": row["created_at"], "error": "", "traceback": ""}
        fields |= {**ended, "due": None, "leased": False, "token": run.token + 1}
    params = [*fields.values(), run.pk, run.token, run.head_id]
    if run.parent_id:
        counted = run.parent_id if checkpoint.completes else None
        params = [run.root_id, *params, run.root_id, counted, counted, time.time(), run.root_id, counted]
    sql = _statement(tuple(fields), tuple(row), is_child=run.parent_id is not None)
    found = db.query(sql, [*params, dumps(row)], current)
    if not found:
        raise Fenced
    pausing, parent_is_due = found[0]
    if checkpoint.completes and parent_is_due:
        transaction.on_commit(lambda: broker.request(""), using=current.alias)
    return _moved(visit, checkpoint, {**fields, "pausing": pausing})


@lru_cache(maxsize=256)
def _statement(fields: tuple[str, ...], row: tuple[str, ...], *, is_child: bool) -> str:
    insert = f"INSERT INTO agentflow_checkpoint (seq, {db.quoted(row)}) SELECT counter.seq, {db.quoted(row)}"
    given = "json_populate_record(NULL::agentflow_checkpoint, %s)"
    if not is_child:
        return f"""WITH own AS (UPDATE agentflow_run SET seq = seq + 1, {db.assignments(fields)}
WHERE {_FENCE} RETURNING seq, pausing), new AS ({insert} FROM own counter, {given}) SELECT pausing, false FROM own"""
    # The root is locked first but changed last, so that a failed fence changes nothing even in autocommit.
    # A child's last step counts down on its parent and only makes it due: ending a run needs the thread's lock.
    return f"""WITH root AS (SELECT FROM agentflow_run WHERE id = %s FOR NO KEY UPDATE),
own AS (UPDATE agentflow_run SET {db.assignments(fields)} WHERE {_FENCE} AND EXISTS (SELECT FROM root)
    RETURNING pausing),
above AS (UPDATE agentflow_run SET seq = seq + (id = %s)::int, moving = moving - ((id = %s::uuid) IS TRUE)::int,
    due = CASE WHEN id = %s::uuid AND moving = 1 THEN %s ELSE due END,
    turn = CASE WHEN moving = 1 THEN rank ELSE turn END
    WHERE id IN (%s, %s::uuid) AND EXISTS (SELECT FROM own) RETURNING seq, parent_id IS NULL AS is_root, due),
new AS ({insert} FROM above counter, {given} WHERE is_root)
SELECT pausing, EXISTS (SELECT FROM above WHERE due IS NOT NULL) FROM own"""


def _in_two_statements(visit: Visit, checkpoint: Draft, current: Any) -> Visit:
    run, runs = visit.run, db.table(Run)
    fields = _changed_fields(run, checkpoint)
    sql = f"UPDATE agentflow_run SET seq = seq + 1, {db.assignments(fields)} WHERE {_FENCE} RETURNING seq, pausing"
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
