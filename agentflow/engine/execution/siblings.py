"""The plain commit of child runs on PostgreSQL. Siblings that would queue for their tree's lock share one statement."""

import os
import threading
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from uuid import UUID

from django.db import transaction

from agentflow.engine import db
from agentflow.engine.db.connections import current_loan, in_line
from agentflow.engine.queue import broker
from agentflow.engine.tree.transaction import patiently
from agentflow.graph.codec import dumps
from agentflow.models import Run

_LARGEST_SHARED = 64 * 1024


@dataclass(frozen=True)
class Change:
    run: Run
    fields: dict[str, Any]
    checkpoint: dict[str, Any]


@dataclass
class _Group:
    changes: list[Change] = field(default_factory=list)
    written: dict[UUID, bool] | None = None
    ended: threading.Event = field(default_factory=threading.Event)


class _Gathering:
    """By parent, the group whose first member still waits for its turn."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._groups: dict[Any, _Group] = {}
        self._lock = threading.Lock()

    def join(self, change: Change) -> _Group:
        with self._lock:
            group = self._groups.setdefault(change.run.parent_id, _Group())
            group.changes.append(change)
            return group

    def close(self, group: _Group) -> None:
        with self._lock:
            if self._groups.get(parent := group.changes[0].run.parent_id) is group:
                del self._groups[parent]


_gathering = _Gathering()
os.register_at_fork(after_in_child=_gathering.reset)


def commit(change: Change) -> bool | None:
    """Returns whether the run is pausing, or None if its fence failed."""
    loan, run, row = current_loan.get(), change.run, change.checkpoint
    if loan and not db.connection().in_atomic_block and len(row["snapshot"] or row["delta"]) < _LARGEST_SHARED:
        group = _gathering.join(change)
        if group.changes[0] is change:
            _lead(group)
        else:
            loan.give_back()
            group.ended.wait()
            loan.take()
        if group.written is not None:
            return group.written.get(run.pk)
    # After a group's error too: each member then meets its own, or its fence, if the group did commit.
    with in_line(run.root_id):
        return _write([change]).get(run.pk)


def _lead(group: _Group) -> None:
    try:
        with in_line(group.changes[0].run.root_id):
            _gathering.close(group)
            group.written = _write(group.changes)
    finally:
        _gathering.close(group)
        group.ended.set()


def _write(changes: list[Change]) -> dict[UUID, bool]:
    given = [
        {"pk": one.run.pk, "fence": one.run.token, "head": one.run.head_id, "run": one.fields, "new": one.checkpoint}
        for one in changes
    ]
    first = changes[0]
    sql = _statement(tuple(sorted({name for one in changes for name in one.fields})), tuple(first.checkpoint))
    params = {"root": first.run.root_id, "parent": first.run.parent_id, "ids": [one.run.pk for one in changes]}
    found = patiently(lambda: db.query(sql, {**params, "given": dumps(given), "now": time.time()}))
    if any(parent_is_due for _, _, parent_is_due in found):
        transaction.on_commit(lambda: broker.request(""), using=db.connection().alias)
    return {pk: pausing for pk, pausing, _ in found}


@lru_cache(maxsize=64)
def _statement(fields: tuple[str, ...], checkpoint: tuple[str, ...]) -> str:
    """The root is locked first but changed last, so that a failed fence changes nothing even in autocommit.

    The last child to end only makes its parent due: ending a run needs the thread's lock.
    """
    changed, row = db.quoted(fields), db.quoted(checkpoint)
    is_last = "id = %(parent)s AND ended > 0 AND moving = ended"
    return f"""WITH root AS (SELECT FROM agentflow_run WHERE id = %(root)s FOR NO KEY UPDATE),
own AS (UPDATE agentflow_run child SET ({changed}) = (SELECT {changed} FROM json_populate_record(child, given.run))
    FROM json_to_recordset(%(given)s) AS given (pk uuid, fence int, head uuid, run json, new json)
    WHERE id = ANY(%(ids)s) AND id = pk AND token = fence AND head_id = head AND EXISTS (SELECT FROM root)
    RETURNING id AS pk, pausing AS pauses, status = 'completed' AS has_ended, given.new AS checkpoint),
above AS (UPDATE agentflow_run SET seq = seq + written * (id = %(root)s)::int,
        moving = moving - ended * (id = %(parent)s)::int,
        due = CASE WHEN {is_last} THEN %(now)s ELSE due END, turn = CASE WHEN {is_last} THEN rank ELSE turn END
    FROM (SELECT count(*) AS written, count(*) FILTER (WHERE has_ended) AS ended FROM own) total
    WHERE id IN (%(root)s, %(parent)s) AND CASE WHEN id = %(root)s THEN written ELSE ended END > 0
    RETURNING seq - written AS last_seq, id = %(root)s AS is_root, ended > 0 AND due IS NOT NULL AS is_due),
added AS (INSERT INTO agentflow_checkpoint (seq, {row}) SELECT last_seq + row_number() OVER (), {row}
    FROM above, own, json_populate_record(NULL::agentflow_checkpoint, checkpoint) WHERE is_root)
SELECT pk, pauses, EXISTS (SELECT FROM above WHERE is_due) FROM own"""
