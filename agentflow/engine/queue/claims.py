"""Takes due runs, keeps their leases, and gives them back. None of it takes the tree's lock."""

import time
from collections.abc import Collection
from contextlib import nullcontext, suppress
from pathlib import Path
from uuid import UUID

from django.db import transaction

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.queue import broker
from agentflow.models import Run

# A lease that ran out is a crash. A waiting run is claimed only to ring its timer, and keeps its status.
_CLAIM = """UPDATE agentflow_run SET token = token + 1, due = %s, leased = status <> 'waiting',
crashes = crashes + CASE WHEN leased THEN 1 ELSE 0 END, attempt = attempt + CASE WHEN leased THEN 1 ELSE 0 END,
reason = CASE WHEN status = 'waiting' OR phase = 'undo' THEN reason ELSE '' END,
status = CASE WHEN status = 'waiting' THEN status ELSE 'running' END
WHERE id {among} RETURNING {columns}"""


def claim(limit: int, *, queue: str = "", root: UUID | None = None) -> list[Run]:
    """The runs that have been due longest, on one queue or in one tree."""
    now = time.time()
    where = "root_id = %s AND due <= %s" if root else "queue = %s AND due <= %s"
    params = [db.table(Run).param("id", root) if root else queue, now]
    due = f"SELECT id FROM agentflow_run WHERE {where} ORDER BY due LIMIT {limit}"
    if db.is_postgres():
        sql = _CLAIM.replace("{among}", f"= ANY(ARRAY({due} FOR NO KEY UPDATE SKIP LOCKED))")
        return db.fetch_runs(sql, [now + setting("LEASE"), *params])
    found = db.query(due.replace("SELECT id", "SELECT id, leased"), params)  # looking takes no write lock
    if not found:
        return []
    expired = [UUID(pk) for pk, leased in found if leased]
    among = f"IN ({', '.join(['%s'] * len(found))}) AND due <= %s"
    with db.writing() if expired else nullcontext():
        for pk in expired:
            _honour_heartbeat_file(pk)
        params = [time.time() + setting("LEASE"), *(pk for pk, _ in found), now]
        return db.fetch_runs(_CLAIM.replace("{among}", among), params)


def next_due(queue: str) -> float | None:
    """When there is next something to claim. An overdue run that someone has locked must not hide the others."""
    sql = "SELECT due FROM agentflow_run WHERE queue = %s AND due IS NOT NULL ORDER BY due LIMIT 1"
    found = db.query(sql, [queue])
    if found and found[0][0] <= time.time() and db.is_postgres():
        found = db.query(f"{sql} FOR NO KEY UPDATE SKIP LOCKED", [queue])
    return found[0][0] if found else None


def earliest_due() -> dict[str, float]:
    """`next_due` for every queue. It hops along the index, and so reads none of the runs that wait for days."""
    first = "(SELECT {} FROM agentflow_run WHERE due IS NOT NULL {} ORDER BY queue, due LIMIT 1)".format
    sql = f"""WITH RECURSIVE queues (name) AS (SELECT {first("queue", "")} UNION ALL
        SELECT {first("queue", "AND queue > name")} FROM queues WHERE name IS NOT NULL)
    SELECT name, {first("due", "AND queue = name")} FROM queues WHERE name IS NOT NULL"""
    return dict(db.query(sql, []))


def hand_back(run: Run, *, queue: str | None = None, delay: float = 0) -> None:
    """Gives up a claim between two steps. The run goes to the back of its queue."""
    if not run.leased:
        return
    moved = {} if queue is None else {"queue": queue}
    owned = Run.objects.filter(pk=run.pk, token=run.token)
    if owned.update(status="queued", leased=False, due=time.time() + delay, token=run.token + 1, **moved) and not delay:
        transaction.on_commit(lambda: broker.request(moved.get("queue", run.queue)), using=owned.db)


def renew(claimed: Collection[Run]) -> set[UUID]:
    """Extends leases without waiting for any lock, and returns the runs for which that worked."""
    if not db.is_postgres():
        for run in claimed:
            path = heartbeat_file(run.pk)
            path.parent.mkdir(exist_ok=True)
            path.touch()
        return {run.pk for run in claimed}
    sql = """UPDATE agentflow_run SET due = %s WHERE id = ANY(ARRAY(
        SELECT id FROM agentflow_run JOIN unnest(%s::uuid[], %s::int[]) AS owned (id, token) USING (id, token)
        WHERE leased FOR NO KEY UPDATE OF agentflow_run SKIP LOCKED)) RETURNING id"""
    params = [time.time() + setting("LEASE"), [run.pk for run in claimed], [run.token for run in claimed]]
    return {pk for (pk,) in db.query(sql, params)}


def heartbeat_file(pk: UUID) -> Path:
    """On SQLite one step's write lock would hold up everyone's heartbeats, so they touch files instead."""
    return Path(f"{db.connection().settings_dict['NAME']}-leases") / pk.hex


def _honour_heartbeat_file(pk: UUID) -> None:
    path = heartbeat_file(pk)
    with suppress(FileNotFoundError):
        until = path.stat().st_mtime + setting("LEASE")
        if until > time.time():
            Run.objects.filter(pk=pk, leased=True).update(due=until)
        else:
            path.unlink()
