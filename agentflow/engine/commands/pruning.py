"""Deletes old, released runs, unless another run or a row of the host's needs them."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.db.models import OuterRef, Q, QuerySet, Subquery
from django.utils import timezone

from agentflow.engine import db
from agentflow.engine.state import files
from agentflow.engine.tree import effects
from agentflow.models import Checkpoint, PendingResponse, Run, Tag, family, references
from agentflow.models.assignee import Assignee
from agentflow.models.data_key import DataKey
from agentflow.models.decision import Decision
from agentflow.models.editor import Editor
from agentflow.models.effect import Effect
from agentflow.models.event import Event
from agentflow.models.message import Delivery, Message
from agentflow.models.notice import Notice
from agentflow.models.once_result import OnceResult
from agentflow.models.planner import along_indexes
from agentflow.models.receipt import Receipt, forget_what_was_said
from agentflow.models.start_key import StartKey
from agentflow.models.subject import Subject

BATCH = 200
_RECEIPTS_LAST = timedelta(days=7)
TABLES: list[tuple[Any, str]] = [
    (Decision, "pending__root"),
    (Assignee, "pending__root"),
    (PendingResponse, "root"),
    (Effect, "root"),
    (Delivery, "root"),
    (Message, "family"),
    (Notice, "root"),
    (OnceResult, "root"),
    (Editor, "root"),
    (Subject, "root"),
    (StartKey, "run"),
    (DataKey, "root"),
    (Event, "root"),
    (Tag, "run"),
    (Checkpoint, "root"),
    (Run, "root"),
]


def prune(before: datetime, keep_tags: int, *, dry_run: bool) -> Iterator[int]:
    """Works from the newest back, so that a fork goes before the run that it keeps alive."""
    old = Run.objects.filter(parent=None, released=True, ended_at__lt=before).order_by("-created_at", "-id")
    spared: set[UUID] = set()  # what a dry run would have deleted, of the runs that keep others alive
    after = Q()
    while True:
        with along_indexes():
            rows = list(old.filter(after).values_list("created_at", "pk", "graph", "thread", "ancestor")[:BATCH])
        if not rows:
            break
        after = Q(created_at__lte=rows[-1][0]) & (Q(created_at__lt=rows[-1][0]) | Q(pk__lt=rows[-1][1]))
        with db.writing(), along_indexes():
            # A fork locks its source too, so it is either seen below or finds the source gone.
            batch = Run.objects.filter(pk__in=[row[1] for row in rows])
            free = set(batch.select_for_update(skip_locked=True).values_list("pk", flat=True))
            free -= _kept_tags(rows, keep_tags) | references.referred_to(TABLES, free)
            free -= _with_recent_kin(batch, before)
            doomed = _unneeded([row[1] for row in rows if row[1] in free], spared)
            if dry_run:
                spared |= {row[1] for row in rows if row[4] and row[1] in doomed}
            else:
                effects.keep_for_good(doomed)
                files.forget(doomed)
                references.clear(TABLES, doomed)
                for model, root in TABLES:
                    rows_of = model.objects.filter(**{f"{root}__in": doomed})
                    rows_of._raw_delete(rows_of.db)
        yield len(doomed)
    if not dry_run:
        forget_what_was_said()
        Receipt.objects.filter(created_at__lt=min(before, timezone.now() - _RECEIPTS_LAST)).delete()
        files.delete_leftovers()


def _unneeded(newest_first: list[UUID], gone: set[UUID]) -> list[UUID]:
    heirs: dict[UUID, set[UUID]] = {}
    for pk, ancestor in Run.objects.filter(ancestor__in=newest_first).values_list("pk", "ancestor"):
        if pk not in gone:
            heirs.setdefault(ancestor, set()).add(pk)
    doomed: set[UUID] = set()
    for pk in newest_first:
        if heirs.get(pk, set()) <= doomed:
            doomed.add(pk)
    return list(doomed)


def _with_recent_kin(batch: QuerySet[Run], before: datetime) -> set[UUID]:
    """A fork's record is all that warns the rest of its family of what it has paid, so it stays until they are old."""
    forks = list(batch.exclude(fork_label="a").only("graph", "thread"))
    if not forks:
        return set()
    kin = family.kin(forks)
    relatives = Run.objects.filter(pk__in=set().union(*kin.values()))
    recent = set(relatives.exclude(released=True, ended_at__lt=before).values_list("pk", flat=True))
    return {pk for pk, members in kin.items() if members & recent}


def _kept_tags(rows: list[Any], count: int) -> set[UUID]:
    """The runs that hold the latest tags of these runs' threads."""
    if not count:
        return set()
    tags = list(Tag.objects.filter(run__in=[row[1] for row in rows]).only("graph", "thread", "version", "run"))
    latest = Tag.objects.filter(graph=OuterRef("graph"), thread=OuterRef("thread")).order_by("-version")
    one_each = Tag.objects.filter(pk__in={(tag.graph, tag.thread): tag.pk for tag in tags}.values())
    found = one_each.values_list("graph", "thread", Subquery(latest.values("version")[count - 1 : count]))
    oldest_kept = {(graph, thread): version or 0 for graph, thread, version in found}
    return {tag.run_id for tag in tags if tag.version >= oldest_kept.get((tag.graph, tag.thread), 0)}
