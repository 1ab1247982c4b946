"""Takes due runs, keeps their leases, and gives them back. None of it takes the tree's lock."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import nullcontext
from uuid import UUID

from django.db import transaction

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.queue import broker, heartbeats, turns
from agentflow.engine.queue.ready import Ready
from agentflow.models import Run

# A lease that ran out is a crash. A waiting run is claimed only to ring its timer, and keeps its status.
_CLAIMED = """token = token + 1, due = %s, turn = 0, leased = status <> 'waiting',
crashes = crashes + CASE WHEN leased THEN 1 ELSE 0 END, attempt = attempt + CASE WHEN leased THEN 1 ELSE 0 END,
reason = CASE WHEN status = 'waiting' OR phase = 'undo' THEN reason ELSE '' END,
status = CASE WHEN status = 'waiting' THEN status ELSE 'running' END"""
_TIMERS_AT_ONCE = 1000
_rotas: defaultdict[str, turns.Rota] = defaultdict(turns.Rota)
os.register_at_fork(after_in_child=_rotas.clear)


def claim(limit: int, *, queue: str = "") -> list[Run]:
    """The due runs whose turn it is."""
    now = time.time()
    ready = due_on(queue, now)

    def look(start: int, count: int) -> tuple[int | None, list[int]]:
        lowest, ahead = ready.look(start, count)
        if lowest == 0:
            _give_turns(queue, now)
            lowest, ahead = ready.look(start, count)
        return lowest, ahead

    def take(dealt: Counter[int]) -> list[tuple[int, Run]]:
        taken = ready.take(dealt, _CLAIMED, [time.time() + setting("LEASE")])
        for turn, run in taken:
            run.turn = turn  # one that was at the front stays there if a limit makes it wait
        return taken

    return _rotas[queue].serve(limit, look, take)


def due_on(queue: str, now: float) -> Ready:
    # Only the head of the index is read. A walk from there would pass every timer that has yet to ring,
    # and with `turn = 0` the planner may scan the table, since nearly every row has that.
    head = "SELECT turn, due FROM agentflow_run WHERE queue = %s AND due IS NOT NULL ORDER BY turn, due LIMIT 1"
    rung = f"(SELECT turn FROM ({head}) AS head WHERE turn = 0 AND due <= %s)"
    return Ready("queue = %s AND due <= %s", [queue, now], "due", (rung, [queue, now]))


def claim_in_tree(root: UUID) -> list[Run]:
    """The run of one tree that has been due longest, if any is."""
    now = time.time()
    due = "root_id = %s AND due <= %s", [db.table(Run).param("id", root), now]
    return _change_first(due, 1, (_CLAIMED, [now + setting("LEASE")]), returning="{columns}")


def _give_turns(queue: str, now: float) -> None:
    """To runs whose timer or lease has ended. Until then they stay out of the way, however many lanes they are in."""
    due = "queue = %s AND turn = 0 AND due <= %s", [queue, now]
    _change_first(due, _TIMERS_AT_ONCE, (f"turn = {turns.USUAL}", []))


def _change_first(due: db.Statement, limit: int, changes: db.Statement, *, returning: str = "") -> list[Run]:
    (where, params), (assignments, values) = due, changes
    first = f"SELECT id FROM agentflow_run WHERE {where} ORDER BY due LIMIT {limit}"
    update = f"UPDATE agentflow_run SET {assignments} WHERE id {{among}}" + (returning and f" RETURNING {returning}")
    if db.is_postgres():
        among = f"= ANY(ARRAY({first} FOR NO KEY UPDATE SKIP LOCKED))"
        return db.fetch_runs(update.replace("{among}", among), [*values, *params])
    found = db.query(first.replace("SELECT id", "SELECT id, leased"), params)  # looking takes no write lock
    if not found:
        return []
    expired = [UUID(pk) for pk, leased in found if leased]
    with db.writing() if expired else nullcontext():
        for pk in expired:
            if until := heartbeats.alive_until(pk.hex):
                Run.objects.filter(pk=pk, leased=True).update(due=until)
        among = f"IN ({', '.join(['%s'] * len(found))}) AND {where}"
        return db.fetch_runs(update.replace("{among}", among), [*values, *(pk for pk, _ in found), *params])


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
    queued = {"status": "queued", "leased": False, "due": time.time() + delay, "turn": 0 if delay else turns.usual(run)}
    owned = Run.objects.filter(pk=run.pk, token=run.token)
    if owned.update(**queued, token=run.token + 1, **moved) and not delay:
        transaction.on_commit(lambda: broker.request(moved.get("queue", run.queue)), using=owned.db)


def renew(claimed: Collection[Run]) -> set[UUID]:
    """Extends leases without waiting for any lock, and returns the runs for which that worked."""
    if not db.is_postgres():
        for run in claimed:
            heartbeats.beat(run.pk.hex)
        return {run.pk for run in claimed}
    sql = """UPDATE agentflow_run SET due = %s WHERE id = ANY(ARRAY(
        SELECT id FROM agentflow_run JOIN unnest(%s::uuid[], %s::int[]) AS owned (id, token) USING (id, token)
        WHERE leased FOR NO KEY UPDATE OF agentflow_run SKIP LOCKED)) RETURNING id"""
    params = [time.time() + setting("LEASE"), [run.pk for run in claimed], [run.token for run in claimed]]
    return {pk for (pk,) in db.query(sql, params)}
