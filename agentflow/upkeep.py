"""The verbs behind `manage.py agentflow sweep`, `check` and `prune`. They are not public."""

import time
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

from django.utils import timezone

from agentflow.engine import fit, pruning, wake
from agentflow.engine import sweep as sweeper
from agentflow.models import Run
from agentflow.models.run import UNFINISHED


def sweep() -> int:
    """Blocks and frees runs to match this code, and wakes workers. Returns how many runs are overdue."""
    sweeper.block_waiting()
    sweeper.unblock()
    overdue = Counter(Run.objects.filter(due__lte=time.time()).values_list("queue", flat=True))
    for queue in overdue:
        wake.send(queue)
    return overdue.total()


def misfits() -> Iterator[tuple[Run, str]]:
    """The live runs, children included, that this code would block, each with the reason."""
    live = Run.objects.filter(status__in=UNFINISHED, root__released=False).order_by("pk")
    batch = list(live[:500])
    while batch:
        yield from ((run, reason) for run in batch if (reason := fit.misfit(run)))
        batch = list(live.filter(pk__gt=batch[-1].pk)[:500])


def prune(older_than: timedelta, keep_tags: int = 0, dry_run: bool = False) -> Iterator[int]:
    """Deletes released runs that ended long enough ago, and yields how many top-level runs each batch held."""
    return pruning.prune(timezone.now() - older_than, keep_tags, dry_run=dry_run)
