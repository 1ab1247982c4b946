"""How much of each limit is in use, and who waits for it. It reads only, and sums a limit's keys."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from uuid import UUID

from django.core.exceptions import EmptyResultSet
from django.db import connections
from django.db.models import Count, Min, OuterRef, Q, QuerySet
from django.db.models.expressions import RawSQL

from agentflow.models.base import alias
from agentflow.models.limits import Line
from agentflow.models.planner import looked_up
from agentflow.models.run import Run

# Spelled out, since SQLite does not recognise a partial index's condition in a parameter.
_IN_LINE = Q(wait=RawSQL("'limit'", ()), due=None, status="queued", held_by=None)


@dataclass(frozen=True)
class Waiters:
    count: int
    since: float


def is_in_line(run: Run) -> bool:
    return run.wait == Run.Wait.LIMIT and run.due is None and run.status == "queued" and run.held_by_id is None


def waiters(among: QuerySet[Run]) -> dict[str, Waiters]:
    """By the limit's name."""
    by_line = among.filter(_IN_LINE).values("wait_key").annotate(number=Count("*"), since=Min("in_line_since"))
    try:
        inner, params = by_line.order_by().query.get_compiler(alias()).as_sql()
    except EmptyResultSet:
        return {}
    sql = f"""SELECT "limit", sum(number), min(since) FROM ({inner}) waiters
    JOIN agentflow_line ON id = wait_key GROUP BY 1 ORDER BY 1"""
    with connections[alias()].cursor() as cursor:
        cursor.execute(sql, params)
        return {name: Waiters(int(count), since) for name, count, since in cursor.fetchall()}


def reasons_below(roots: Iterable[Run]) -> dict[UUID, str]:
    """For top-level runs with branches in a line. Joining a line takes no lock on the tree, so theirs is not stored."""
    silent = [root.pk for root in roots if root.status == "running" and not root.reason]
    found = Run.objects.filter(_IN_LINE, root__in=silent).values_list("root").annotate(Min("reason"), Count("pk"))
    return {root: f"{reason}. Branches in line: {count:,}" for root, reason, count in found.order_by()}


def places_used() -> dict[tuple[str, bool], int]:
    """By the limit's name, and whether it is its rate. A rate's places run out before their line counts them again."""
    sql = """SELECT "limit", false, sum(used) FROM agentflow_line WHERE per IS NULL GROUP BY 1 UNION ALL
    SELECT "limit", true, count(*) FROM agentflow_line JOIN agentflow_place ON line = agentflow_line.id
    WHERE per IS NOT NULL AND until > %s AND NOT is_call GROUP BY 1"""
    with connections[alias()].cursor() as cursor:
        cursor.execute(sql, [time.time()])
        return {(name, bool(is_rate)): int(used) for name, is_rate, used in cursor.fetchall()}


def unserved() -> QuerySet[Line]:
    """The rates that have had room since `due`, with waiters whom no worker has called. The oldest is first.

    A concurrency needs no worker for that: the attempt that leaves calls the next, and one that died is overdue itself.
    """
    ripe = Line.objects.filter(due__gt=0, due__lte=time.time(), is_wanted=True, per__isnull=False)  # 0 has no age
    in_it = Run.objects.filter(_IN_LINE, wait_key=OuterRef("pk")).order_by("turn", "in_line_since")  # as its index
    return ripe.filter(looked_up(in_it)).order_by("due")
