"""What `run.delete()` and a queryset's `delete()` do: all of each run goes, or nothing does."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import QuerySet

from agentflow.engine import db
from agentflow.engine.commands.pruning import BATCH, TABLES
from agentflow.engine.queue import broker
from agentflow.engine.state import files
from agentflow.engine.tree import effects, threads
from agentflow.engine.tree.transaction import lock_thread
from agentflow.errors import Conflict
from agentflow.models import Run
from agentflow.models.base import alias
from agentflow.models.receipt import forget_what_was_said
from agentflow.models.run import BEGIN

MOST_THREADS = 2000
"""Each takes one of the few thousand locks that a PostgreSQL server has room for."""
_INSTEAD = "Nothing was deleted. To remove a run's values and keep the record that it ran, use runs.erase."


def delete(*, runs: QuerySet[Run], **_others: Any) -> dict[str, int]:
    """Returns how many rows of each model went. A host's foreign keys to ours follow their `on_delete`."""
    with db.writing():
        named = list(runs.using(alias()).values_list("pk", "root", "released", "graph", "thread"))
        roots = {pk for pk, root, *_ in named if pk == root}
        for pk, root, *_ in named:
            if root not in roots:
                raise Conflict(f"Run {pk} is a part of run {root}, and goes only with it: add parent=None. {_INSTEAD}")
        # A start may be about to remember one of these, or to get in line behind it.
        held = {(graph, thread): root for pk, root, released, graph, thread in named if pk == root and not released}
        shared = set(held)
        if len(shared) > MOST_THREADS:  # a thread that nobody named is seldom started on again
            shared = {place for place, root in held.items() if place[1] != str(root)}
        if len(shared) > MOST_THREADS and db.is_postgres():
            raise Conflict(f"Delete the unreleased runs of at most {MOST_THREADS:,} threads at a time. {_INSTEAD}")
        for graph, thread in sorted(shared):
            lock_thread(graph, thread)
        _lock_unneeded(roots)
        counts = Counter[str]()
        for batch in in_batches(sorted(roots, reverse=True)):
            effects.keep_for_good(batch)
            files.forget(batch)
            for model, field in TABLES:
                counts.update(QuerySet.delete(model.objects.filter(**{f"{field}__in": batch}))[1])
        for graph, thread in held:
            _call_next(graph, thread)
        forget_what_was_said()
    return dict(counts)


def in_batches(pks: Sequence[UUID]) -> Iterator[Sequence[UUID]]:
    return (pks[start : start + BATCH] for start in range(0, len(pks), BATCH))


def _lock_unneeded(roots: set[UUID]) -> None:
    """A fork locks its source too, so it is either seen here or finds the source gone."""
    for batch in in_batches(sorted(roots)):
        list(Run.objects.filter(pk__in=batch).order_by("pk").select_for_update().values_list("pk"))
        for pk, ancestor in Run.objects.filter(ancestor__in=batch).values_list("pk", "ancestor"):
            if pk not in roots:
                raise Conflict(f"Run {pk} is a fork of run {ancestor}, or remembers it, so delete both. {_INSTEAD}")


def _call_next(graph: str, thread: str) -> None:
    first = threads.holders(graph, thread).values_list("pk", flat=True).last()
    if first and Run.objects.filter(pk=first, phase=BEGIN, status="queued", due=None).update(
        due=time.time(), reason=""
    ):
        transaction.on_commit(partial(broker.request, ""), using=alias())
