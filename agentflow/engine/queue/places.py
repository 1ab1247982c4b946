"""An attempt's places in its limits: it gets all of them or none, and holds each for as long as that line counts it."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any
from uuid import uuid4

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db.errors import Contended, Fenced
from agentflow.engine.queue import heartbeats, lines, turns
from agentflow.models import Run
from agentflow.models.limits import Line, Place
from agentflow.models.run import UNDO

_LONGEST_KEPT_CALL = 60
_OUT_OF_LINE: dict[str, Any] = {"in_line_since": None, "wait_key": ""}
_LATEST_START = 0.02  # of a rate's period: how long after its call a step may really have begun


class Places:
    """A rate's place ends one period after the attempt's start. Any other ends with the attempt, or with its lease."""

    def __init__(self, held: list[Line]) -> None:
        self.holder, self._lines = uuid4().hex, held
        self._admitted = time.time()
        self._started: float | None = None
        self._unreported = [line for line in held if line.per]
        self._has_left = self._has_heartbeat = False

    def until(self, line: Line) -> float:
        """If nothing more is heard, the attempt may have started at any time in its lease."""
        lease: float = setting("LEASE")
        return self._admitted + lease + (line.per or 0)

    def catch_up(self) -> None:
        """The keeper has only now learnt of them. After a slow admission they could lapse before its next round."""
        if time.time() > self._admitted + setting("LEASE") / 6:
            renew([self])

    def start(self) -> None:
        if self._started is None:
            if time.time() > self._admitted + setting("LEASE") * 0.9:
                raise Contended("the step was held up for so long that its place in a limit ran out")
            self._started = time.time()

    def take_report(self) -> list[tuple[float, str, str]]:
        """The true ends of its rates' places, once it has started, for `report`."""
        if (started := self._started) is None:
            return []
        rates, self._unreported, now = self._unreported, [], time.time()
        ends = [(min(now, started + per * _LATEST_START) + per, line.pk) for line in rates if (per := line.per)]
        return [(until, line, self.holder) for until, line in ends]

    def leave(self) -> None:
        if self._has_left:
            return
        self._has_left = True
        report(self.take_report())
        for line in self._lines:
            if line.per is None or self._started is None:
                lines.serve_one(line.pk, without=self.holder)
        if self._has_heartbeat:
            heartbeats.stop(self.holder)


def report(ends: list[tuple[float, str, str]]) -> None:
    for end in ends:
        db.query("UPDATE agentflow_place SET until = %s WHERE line = %s AND holder = %s", end)


def renew(held: Collection[Places]) -> None:
    """For the keeper, so it waits for no lock. A cancelled run has no lease, but its attempt may still be going."""
    going = [one for one in held if not one._has_left and any(line.per is None for line in one._lines)]
    if going and db.is_postgres():
        ids = [line.pk for one in going for line in one._lines if line.per is None]
        places = Place.objects.filter(holder__in=[one.holder for one in going], line__in=ids)
        with db.briefly():
            free = list(places.select_for_update(skip_locked=True).values_list("pk", flat=True))
            Place.objects.filter(pk__in=free).update(until=time.time() + setting("LEASE"))
        return
    for one in going:
        one._has_heartbeat = True
        heartbeats.beat(one.holder)


def admit(run: Run, wanted: list[Line]) -> tuple[Places | None, dict[str, Any]]:
    """Gives the claimed run its places, or puts it in a line. Returns them, and what has changed on its row."""
    if run.in_line_since is None and db.is_postgres() and (changes := _join_waiters(run, wanted)):
        return None, changes
    own, was_called = db.table(Run).params({"id": run.pk, "token": run.token}), run.in_line_since is not None
    sql = "SELECT pausing FROM agentflow_run WHERE id = %s AND token = %s" + " FOR NO KEY UPDATE" * db.is_postgres()
    with db.briefly():
        if not (found := db.query(sql, own)):
            raise Fenced
        if found[0][0] and not run.pausing and run.phase != UNDO:  # it would not pause until its turn came
            return None, {"pausing": True}
        if was_called:  # now, so that the lines are held for one trip less
            db.query(*db.table(Run).update(run.pk, _OUT_OF_LINE))
        locked, places = lines.lock(wanted), None
        called_by = [line for line in locked if line.called and lines.give_back(line, run.pk.hex)]
        if full := next((line for line in locked if _is_full(line, was_called=was_called)), None):
            changes = _stand_in(full, run, [line for line in locked[: locked.index(full)] if line in called_by])
        else:
            places, changes = Places(wanted), _OUT_OF_LINE if was_called else {}
            for line in locked:
                lines.give(line, [places.holder], places.until(line), is_call=False)
        if places is None:
            db.query(*db.table(Run).update(run.pk, changes))
        for line in locked:
            lines.serve(line)
    return places, changes


def _join_waiters(run: Run, wanted: list[Line]) -> dict[str, Any]:
    """Without the line's lock, where others wait already. Or a backlog would hold up those who are called."""
    table, current = db.table(Line), db.connection()
    rows = db.query(f"SELECT {table.columns} FROM agentflow_line WHERE id = ANY(%s)", [[line.pk for line in wanted]])
    stored = {row[0]: table.instance(row, current) for row in rows}
    found = [(line, stored[line.pk]) for line in wanted if line.pk in stored]
    for ours, line in [pair for pair in found if _is_full(pair[1], was_called=False)][:1]:
        if line.is_wanted and (line.size, line.per) == (ours.size, ours.per):
            changes = _stand_in(line, run, [])
            sql = f"""UPDATE agentflow_run SET {db.assignments(changes)} WHERE id = (SELECT id FROM agentflow_run
                WHERE id = %s AND token = %s AND NOT pausing FOR NO KEY UPDATE SKIP LOCKED)
            AND EXISTS (SELECT FROM agentflow_line WHERE id = %s AND is_wanted FOR KEY SHARE SKIP LOCKED) RETURNING 1"""
            return changes if db.query(sql, [*changes.values(), run.pk, run.token, line.pk]) else {}
    return {}


def _is_full(line: Line, *, was_called: bool) -> bool:
    """One who was called may take a place that is kept for another. Else all might come too late for their own."""
    return line.used >= line.size or (not was_called and (line.is_wanted or line.used + line.called >= line.size))


def _stand_in(full: Line, run: Run, called_by: list[Line]) -> dict[str, Any]:
    """It keeps the calls of narrower lines for longer each time. Or two busy limits could trade it for ever."""
    now, memo = time.time(), run._memo
    for line in called_by if memo.moves else ():
        lines.give(line, [run.pk.hex], now + min(2 ** min(memo.moves - 1, 10), _LONGEST_KEPT_CALL), is_call=True)
    full.is_wanted = True
    return {
        "status": "queued",
        "reason": f"Undoing {run.node}. " * (run.phase == UNDO) + f"Waiting for the limit {full}",
        "due": None,
        "leased": False,
        "token": run.token + 1,
        "wait": Run.Wait.LIMIT.value,
        "wait_key": full.pk,
        "in_line_since": run.in_line_since or now,
        "turn": run.turn if run.turn == turns.front(run) else turns.usual(run),
        **({"memo": replace(memo, moves=memo.moves + 1).dumps()} if called_by else {}),
    }
