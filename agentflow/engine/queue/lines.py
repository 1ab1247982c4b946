"""A limit's lines: who waits in one, and when they are called.

A waiter is `queued` but not due, so no claim ever reads it. When a place comes free, the next is **called**: it becomes
due, and a place is kept from newcomers for a few seconds. Only `places.admit` lets it start.
Lock order: a run's own row, then lines by id. Whoever holds a line skips the runs that are locked.
"""

import hashlib
import json
import threading
import time
from collections.abc import Iterable, Mapping
from functools import partial
from math import inf
from typing import Any

from django.db import transaction
from django.db.models import F, Min, QuerySet
from django.db.models.expressions import RawSQL

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.queue import broker, heartbeats, turns
from agentflow.engine.queue.ready import Ready
from agentflow.graph.codec import dumps, loads
from agentflow.graph.limit import Limit
from agentflow.models import Run
from agentflow.models.base import alias
from agentflow.models.limits import Line, Place

_MOST_CALLED, _CALL_LASTS, _SOON, _SERVED_AT_ONCE = 100, 5.0, 0.05, 100
_WAITING = "wait = 'limit' AND due IS NULL AND wait_key = %s AND status = 'queued' AND held_by_id IS NULL"
_REASON = "CASE WHEN phase = 'undo' THEN 'Undoing ' || node ELSE '' END"
_CALLED = f"due = %s, wait = '', reason = {_REASON}, turn = {turns.CALLED}"


def needed(limits: Iterable[Limit], state: Mapping[str, Any]) -> list[Line]:
    """The lines that an attempt must pass, narrowest first."""
    found = []
    for limit in {limit.name: limit for limit in limits}.values():
        key = limit._key_in(state)
        for size, per in limit._bounds:
            pk = hashlib.sha256(json.dumps([limit.name, per is None, key]).encode()).hexdigest()[:32]
            found.append(Line(id=pk, limit=limit.name, is_keyed=key is not None, size=size, per=per))
    return sorted(found, key=lambda line: (not line.is_keyed, line.per is not None, line.limit))


def lock(wanted: list[Line]) -> list[Line]:
    """The same lines as they are stored, under this code's terms, and rid of the places that have run out."""
    table, current, found = db.table(Line), db.connection(), {}
    sql = f"""INSERT INTO agentflow_line ({table.columns}) VALUES ({", ".join(["%s"] * len(table.attnames))})
    ON CONFLICT (id) DO UPDATE SET size = excluded.size RETURNING {table.columns}"""
    for line in sorted(wanted, key=lambda line: line.pk):
        [row] = db.query(sql, [getattr(line, name) for name in table.attnames], current)
        stored = table.instance(row, current)
        if line.per and line.per != stored.per:
            Place.objects.filter(line=line.pk, is_call=False).update(until=F("until") + line.per - stored.per)
            Line.objects.filter(pk=line.pk).update(per=line.per)
            stored.per = line.per
        found[line.pk] = _expire(stored)
    return [found[line.pk] for line in wanted]


def _expire(line: Line) -> Line:
    now = time.time()
    if line.used and line.per is None and not db.is_postgres():
        for place in Place.objects.filter(line=line.pk, until__lte=now, is_call=False):
            if until := heartbeats.alive_until(place.holder):
                Place.objects.filter(pk=place.pk).update(until=until)
    _remove(line, "until <= %s", now)
    return line


def give_back(line: Line, holder: str) -> bool:
    """Says whether it had a place there."""
    return bool(_remove(line, "holder = %s", holder))


def _remove(line: Line, which: str, value: Any) -> int:
    sql = f"DELETE FROM agentflow_place WHERE line = %s AND {which} RETURNING is_call"
    gone = [is_call for (is_call,) in db.query(sql, [line.pk, value])] if line.used or line.called else []
    line.called, line.used = line.called - sum(gone), line.used - (len(gone) - sum(gone))
    return len(gone)


def give(line: Line, holders: list[str], until: float, *, is_call: bool) -> None:
    rows = [{"line": line.pk, "holder": holder, "is_call": is_call, "until": until} for holder in holders]
    db.execute_all(list(db.table(Place).inserts(rows)))
    line.called, line.used = line.called + len(rows) * is_call, line.used + len(rows) * (not is_call)


def serve(line: Line) -> None:
    """Calls as many waiters as a locked line has room for, and stores it."""
    now, due = time.time(), inf
    room = min(line.size - line.used, _MOST_CALLED) - line.called
    if line.is_wanted and room > 0 and _call(line, room) < room:
        if db.is_postgres():  # waits for those who are joining without the lock, and keeps out any more
            db.query("SELECT FROM agentflow_line WHERE id = %s FOR UPDATE", [line.pk])
        first = f"SELECT 1 FROM agentflow_run WHERE {_WAITING} ORDER BY turn LIMIT 1"  # the order holds it to the index
        line.is_wanted = bool(db.query(first, [line.pk]))
        due = now + _SOON  # those that are left were locked
    if line.is_wanted:
        [(first,)] = db.query("SELECT min(until) FROM agentflow_place WHERE line = %s", [line.pk])
        # A rate's place is held for too long until its attempt has said when it started.
        line.due = min(due, first or inf, now + (line.per or setting("LEASE")))
        transaction.on_commit(partial(alarm.ring_by, line.due), using=alias())
    elif line.used or line.called:
        line.due = now + (line.per or 0) + setting("LEASE")
    else:
        db.query("DELETE FROM agentflow_line WHERE id = %s", [line.pk])
        return
    stored = {name: getattr(line, name) for name in ("used", "called", "is_wanted", "rota", "due")}
    db.query(*db.table(Line).update(line.pk, stored))


def _call(line: Line, count: int) -> int:
    waiters, rota, now = Ready(_WAITING, [line.pk], "in_line_since"), turns.Rota(**loads(line.rota)), time.time()
    called = rota.serve(count, waiters.look, lambda dealt: waiters.take(dealt, _CALLED, [now]))
    line.rota = dumps(vars(rota))
    give(line, [run.pk.hex for run in called], now + min(_CALL_LASTS, setting("LEASE")), is_call=True)
    _wake(run.queue for run in called)
    return len(called)


def _wake(queues: Iterable[str]) -> None:
    for queue in set(queues):
        transaction.on_commit(partial(broker.request, queue), using=alias())


def serve_one(pk: str, *, without: str = "", skip_locked: bool = False) -> bool:
    """Serves a line under its stored terms, after taking back one holder's place."""
    with db.briefly():
        table, locking = db.table(Line), (" FOR NO KEY UPDATE" + " SKIP LOCKED" * skip_locked) * db.is_postgres()
        for row in db.query(f"SELECT {table.columns} FROM agentflow_line WHERE id = %s{locking}", [pk]):
            line = table.instance(row, db.connection())
            if without:
                give_back(line, without)
            serve(_expire(line))
            return True
    return False


def serve_due() -> float:
    """Returns when to do it again: 0 if it served any."""
    first = db.query(f"SELECT id, due FROM agentflow_line ORDER BY due LIMIT {_SERVED_AT_ONCE}", [])
    now = time.time()
    served = [serve_one(pk, skip_locked=True) for pk, due in first if due <= now]
    if any(served):
        return 0
    return min([now + _SOON if due <= now else due for _, due in first], default=inf)


def let_go(runs: QuerySet[Run]) -> None:
    """Makes those of them that stand in a line due within the last second, so that they ask again in order."""
    standing = runs.filter(wait=Run.Wait.LIMIT, due=None)
    if oldest := dict(standing.order_by().values_list("queue").annotate(Min("in_line_since"))):
        with db.briefly():
            now, free = time.time(), standing.select_for_update(skip_locked=True).values("pk")
            due = now + (F("in_line_since") - now) / max(now - min(oldest.values()), 1)
            Run.objects.filter(pk__in=free).update(due=due, turn=0, wait="", reason=RawSQL(_REASON, []))
            _wake(oldest)


def move_clocks(earlier: float) -> None:
    Place.objects.update(until=F("until") - earlier)
    Line.objects.update(due=F("due") - earlier)


class _Alarm:
    """Ends the sweeper's sleep early, when this process has made a line due before then."""

    def __init__(self) -> None:
        self._at, self._rung = inf, threading.Event()

    def ring_by(self, at: float) -> None:
        if at < self._at:
            self._rung.set()

    def sleep(self, seconds: float) -> None:
        self._at = time.time() + seconds
        self._rung.wait(seconds)
        self._at = inf
        self._rung.clear()


alarm = _Alarm()
