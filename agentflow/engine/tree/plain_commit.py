"""On PostgreSQL, one statement for checkpoints that change nothing beyond their runs and their ancestors' counters."""

import time
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from django.db import DataError, transaction

from agentflow.engine import db
from agentflow.engine.db.connections import current_loan, in_line
from agentflow.engine.db.errors import Fenced
from agentflow.engine.db.groups import groups
from agentflow.engine.queue import broker
from agentflow.engine.tree.transaction import patiently
from agentflow.graph.codec import dumps
from agentflow.models import Run

_LARGEST_SHARED = 64 * 1024
_GIVEN = """given AS (SELECT * FROM json_to_recordset(%(given)s)
    AS one (pk uuid, fence int, head uuid, changes json, checkpoint json))"""
_OWN = """UPDATE agentflow_run run SET {also} ({fields}) = (SELECT {fields} FROM json_populate_record(run, changes))
    FROM given WHERE id = ANY(ARRAY({ids})) AND id = pk AND token = fence AND head_id = head"""
_FREE = "SELECT pk FROM given, LATERAL (SELECT FROM agentflow_run WHERE id = pk FOR NO KEY UPDATE SKIP LOCKED) free"
_TOP_LEVEL = """WITH {given}, own AS ({own} RETURNING pk, pausing, seq AS number, checkpoint),
added AS (INSERT INTO agentflow_checkpoint (seq, {row}) SELECT number, {row}
    FROM own, json_populate_record(NULL::agentflow_checkpoint, checkpoint))
SELECT pk, pausing, false FROM own"""
# The root is locked first but changed last, so that a failed fence changes nothing even in autocommit.
# The last child to end only makes its parent due: ending a run needs the thread's lock.
_SIBLINGS = """WITH {given}, root AS (SELECT FROM agentflow_run WHERE id = %(root)s FOR NO KEY UPDATE),
own AS ({own} AND EXISTS (SELECT FROM root) RETURNING pk, pausing, status, checkpoint),
above AS (UPDATE agentflow_run SET seq = seq + written * (id = %(root)s)::int,
        moving = moving - ended * (id = %(parent)s)::int,
        due = CASE WHEN id = %(parent)s AND moving = ended THEN %(now)s ELSE due END,
        turn = CASE WHEN id = %(parent)s AND moving = ended THEN rank ELSE turn END
    FROM (SELECT count(*) AS written, count(*) FILTER (WHERE status = 'completed') AS ended FROM own) total
    WHERE id IN (%(root)s, %(parent)s) AND CASE WHEN id = %(root)s THEN written ELSE ended END > 0
    RETURNING seq - written AS last_seq, id = %(root)s AS is_root, due IS NOT NULL AS is_due),
added AS (INSERT INTO agentflow_checkpoint (seq, {row}) SELECT last_seq + row_number() OVER (), {row}
    FROM above, own, json_populate_record(NULL::agentflow_checkpoint, checkpoint) WHERE is_root)
SELECT pk, pausing, EXISTS (SELECT FROM above WHERE is_due) FROM own"""


@dataclass(frozen=True)
class Change:
    run: Run
    fields: dict[str, Any]
    checkpoint: dict[str, Any]


def commit(change: Change) -> bool:
    """Returns whether the run is pausing. Outside a transaction it shares a statement, with siblings if it has any."""
    loan, run, row, pausing = current_loan.get(), change.run, change.checkpoint, None
    if loan and len(row["snapshot"] or row["delta"]) < _LARGEST_SHARED and not db.connection().in_atomic_block:
        turn = in_line(run.root_id if run.parent_id else None, size=1)
        pausing = groups.share(run.parent_id, change, _write_together, turn, loan)
    if pausing is None:  # if its group did commit, and only the answer was lost, the fence now says so
        with in_line(run.root_id):
            [pausing] = _write([change], skip_locked=False)
    if pausing is None:
        raise Fenced
    return pausing


def _write_together(changes: list[Change]) -> list[bool | None]:
    try:
        return _write(changes, skip_locked=True)
    except DataError:  # each then finds out alone whether it was at fault
        return []


def _write(changes: list[Change], *, skip_locked: bool) -> list[bool | None]:
    first = changes[0].run
    fields = tuple(sorted({name for one in changes for name in one.fields}))
    sql = _statement(fields, tuple(changes[0].checkpoint), bool(first.parent_id), skip_locked)
    given = [
        {"pk": run.pk, "fence": run.token, "head": run.head_id, "changes": one.fields, "checkpoint": one.checkpoint}
        for one in changes
        if (run := one.run)
    ]
    params = {"given": dumps(given), "root": first.root_id, "parent": first.parent_id, "now": time.time()}
    found = patiently(lambda: db.query(sql, params))
    if found and found[0][2]:
        transaction.on_commit(partial(broker.request, ""), using=db.connection().alias)
    pausing = {pk: pauses for pk, pauses, _ in found}
    return [pausing.get(one.run.pk) for one in changes]


@lru_cache(maxsize=256)
def _statement(fields: tuple[str, ...], row: tuple[str, ...], are_siblings: bool, skip_locked: bool) -> str:
    """Top-level runs have nothing to do with each other, so one that is locked must not hold up the rest."""
    ids = _FREE if skip_locked and not are_siblings else "SELECT pk FROM given"
    own = _OWN.format(also="" if are_siblings else "seq = seq + 1,", fields=db.quoted(fields), ids=ids)
    return (_SIBLINGS if are_siblings else _TOP_LEVEL).format(given=_GIVEN, own=own, row=db.quoted(row))
