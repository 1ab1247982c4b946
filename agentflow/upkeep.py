"""The verbs with which operators look after the tables. They are not public."""

import time
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

from django.db.models import QuerySet
from django.utils import timezone

from agentflow.engine.commands import pruning, reconcile, rekeying
from agentflow.engine.queue import broker, claims, lines
from agentflow.engine.state import compatibility, forecast
from agentflow.engine.waits import questions
from agentflow.engine.worker import scheduler
from agentflow.models import Run
from agentflow.models.notice import Notice, a_day_of_tries
from agentflow.models.run import UNDO, UNFINISHED


def sweep() -> int:
    """Blocks and frees runs to match this code, and wakes workers. Returns how many runs are overdue."""
    reconcile.follow_deploy()
    reconcile.unblock()
    scheduler.forget_removed()
    lines.serve_due()
    now, overdue = time.time(), 0
    for queue, due in claims.earliest_due().items():
        if due <= now:
            overdue += Run.objects.filter(queue=queue, due__lte=now).count()
            broker.send(queue)
    return overdue


def misfits() -> Iterator[tuple[Run, str]]:
    """The live runs, children included, that this code would block, each with the reason."""
    for run in _live(UNFINISHED):
        if reason := compatibility.misfit(run) or compatibility.undo_misfit(run):
            yield run, reason


def forecasts() -> Iterator[tuple[Run, str, bool]]:
    """The resting runs that fit this code and still need a look: each with why, and whether it is bound to fail."""
    for run in _live(("waiting", "queued", "blocked")):
        if run.phase == UNDO or compatibility.misfit(run):
            continue
        if reason := forecast.missing_input(run):
            yield run, reason, True
        if (pending := questions.open_on(run)) and (reason := forecast.stale_terms(run, pending)):
            yield run, reason, False


def _live(statuses: tuple[str, ...]) -> Iterator[Run]:
    live = Run.objects.filter(status__in=statuses, root__released=False).order_by("pk")
    batch = list(live[:500])
    while batch:
        yield from batch
        batch = list(live.filter(pk__gt=batch[-1].pk)[:500])


def prune(older_than: timedelta, keep_tags: int = 0, dry_run: bool = False) -> Iterator[int]:
    """Deletes released runs that ended long enough ago, and yields how many top-level runs each batch held."""
    return pruning.prune(timezone.now() - older_than, keep_tags, dry_run=dry_run)


def rekey() -> Iterator[Counter[str]]:
    """Wraps every data key with the first of KEYS, and yields each batch's outcomes."""
    yield from rekeying.rekey()
    reconcile.unblock()  # a worker that had only the new key does not look at the runs that it blocked again


def send_again(notices: QuerySet[Notice]) -> int:
    """Gives the notices among these that were given up another day of attempts, and returns their number."""
    return notices.filter(due=None).update(**a_day_of_tries())
