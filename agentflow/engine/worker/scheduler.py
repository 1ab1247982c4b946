"""Starts the runs of scheduled graphs. A tick, its run and the schedule's advance commit together."""

import logging
import time

from django.db import InterfaceError, InternalError, OperationalError

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.commands import arguments, starting
from agentflow.engine.execution.failure import describe
from agentflow.engine.worker import process
from agentflow.graph.codec import dumps
from agentflow.graph.plan import Plan
from agentflow.graph.registry import GRAPHS
from agentflow.graph.schedule import Rule, input_at
from agentflow.graph.state import State, Writer
from agentflow.models import Run
from agentflow.models.run import MOVING
from agentflow.models.schedule import Schedule, Tick

logger = logging.getLogger("agentflow")
KEPT_TICKS = 20
_SOONEST, _RETRY = 0.02, 0.5


def scheduled() -> dict[str, Plan]:
    return {name: graph._plan for name, graph in [*GRAPHS.items()] if graph._plan.schedule is not None}


def make_round() -> float:
    """Returns how long to sleep."""
    pause = beat = float(setting("LEASE")) / 3
    if not (plans := scheduled()) or process.is_stopping():
        return pause
    rows, now = Schedule.objects.in_bulk(list(plans)), _now()
    for name, plan in plans.items():
        row = rows.get(name)
        try:
            if row is None or (_may_keep(row, plan, now) and (row.due <= now or abs(now - row.seen) >= beat)):
                row = _keep(plan)
        except Exception as error:
            logger.warning("The schedule of %r failed (%s), and will be tried again.", name, type(error).__name__)
            row = None
        if row is None or _may_keep(row, plan, now):
            pause = min(pause, _RETRY if row is None else row.due - now)
    return max(pause, _SOONEST)


def forget_removed() -> None:
    """Or a schedule that comes back would take its absence for an outage, and run a missed tick."""
    Schedule.objects.exclude(graph__in=list(scheduled())).filter(seen__lt=_now() - setting("LEASE")).delete()


def _now() -> float:
    """One clock for all workers, so that one which runs fast can neither fire a tick early nor use up those to come."""
    if db.is_postgres():
        return float(db.query("SELECT extract(epoch FROM clock_timestamp())", [])[0][0])
    return time.time()


def _may_keep(row: Schedule, plan: Plan, now: float) -> bool:
    """The rule in force stays so while any worker has it. Taking turns would fire the ticks of both."""
    return bool(row.rule == str(Rule(plan.schedule)) or now - row.seen > setting("LEASE"))


def _keep(plan: Plan) -> Schedule | None:
    """None if another worker is at it."""
    rule = Rule(plan.schedule)
    with db.briefly():
        found = Schedule.objects.filter(pk=plan.name)
        row, now = found.select_for_update(skip_locked=True).first(), _now()
        if row is None:
            if not found.exists():
                Schedule.objects.bulk_create(
                    [Schedule(plan.name, str(rule), now, rule.after(now))], ignore_conflicts=True
                )
            return None
        if not _may_keep(row, plan, now):
            return row
        ticks = row._ticks
        if row.rule != str(rule):
            row.rule, row.due = str(rule), rule.after(max([row.seen, *(tick.at for tick in ticks)]))
        if row.due <= now:
            at = rule.latest(row.due, now)
            missed = [Tick(at=row.due, outcome="missed")] if at > row.due else []
            ticks = [_fire(row, plan, at), *missed, *ticks]
            row.ticks, row.due = dumps([vars(tick) for tick in ticks[:KEPT_TICKS]]), rule.after(at)
        row.seen = now
        row.save(force_update=True)
    return row


def _fire(row: Schedule, plan: Plan, at: float) -> Tick:
    if row.run_id and Run.objects.filter(pk=row.run_id, status__in=MOVING).exists():
        logger.warning("A tick of %r was skipped, since run %s is still going.", plan.name, row.run_id)
        return Tick(at=at, outcome="skipped", run=str(row.run_id))
    try:
        given = Writer(plan.codec, State(), None).update(input_at(plan, at)).finish()  # whatever `inputs` allows
        # With `at`, a router at START is left to the worker that claims the run, and so to the graph's timeout.
        budget, options = arguments.options(plan, given, None, pause_before=(), pause_after=(), at=0)
        row.run = starting.start(
            plan,
            given,
            {},
            thread=None,
            by=None,
            idempotency_key=None,
            if_busy="reject",
            budget=budget,
            options=options,
        )
    except (OperationalError, InterfaceError, InternalError):
        raise  # the tick is still due
    except Exception as error:
        logger.warning(
            "A tick of %r failed with %s. Its overview in the admin says why.", plan.name, type(error).__name__
        )
        return Tick(at=at, outcome="failed", error=describe(error))
    return Tick(at=at, outcome="started", run=str(row.run_id))
