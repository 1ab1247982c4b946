"""What the runs at the ends of a tree are doing, or waiting for."""

import time
from typing import Any

from django.db.models import Case, When
from django.http import HttpRequest

from agentflow import access
from agentflow.admin import limits
from agentflow.admin.activity import Happening
from agentflow.display import words
from agentflow.errors import ConflictingWrites
from agentflow.inbox import sites
from agentflow.models import Checkpoint, Run
from agentflow.models.event import Event
from agentflow.models.run import ENDED, JOIN, MOVING, RETURN, UNDO, UNFINISHED

_FIRST_PAGE, _LATER_PAGES = 6, 25


def is_editable(run: Run) -> bool:
    return not (run.released or run.leased or run.head_id is None or run.phase in (JOIN, RETURN, UNDO))


def describe(request: HttpRequest, run: Run, activity: list[Happening]) -> dict[str, Any]:
    """The first few, or a page of those after the first `?branches=`."""
    if run.status in ENDED or run.erased_at:
        return {}
    ends = Run.objects.filter(root=run.pk, status__in=UNFINISHED)
    if run.phase == UNDO:  # it undoes its branches' steps too
        ends = ends.filter(pk=run.pk)
    # NOT IN is hashed. An anti-join would be quadratic, since the planner has no statistics on a new tree.
    ends = ends.exclude(pk__in=ends.exclude(parent=None).values("parent"))
    total, asked_for = ends.count(), request.GET.get("branches", "")[:9]
    start = int(asked_for) if asked_for.isdecimal() and int(asked_for) < total else 0
    stopped_first = Case(When(status__in=("failed", "blocked"), then=0), When(status="queued", then=2), default=1)
    ordered = ends.order_by(stopped_first, "depth", "position", "pk")
    shown = list(ordered[start : start + (_LATER_PAGES if start else _FIRST_PAGE)])
    more = total - start - len(shown)
    return {
        "shown": _places(request, run, shown, activity),
        "before": start,
        "next": start + len(shown),
        "more": more,
        "in_line": limits.branches_in_line(run) if more > 0 else [],
    }


def _places(request: HttpRequest, run: Run, shown: list[Run], activity: list[Happening]) -> list[dict[str, Any]]:
    asked = {one.run_id: one for one in run.pending.filter(run__in=shown).exclude(kind="interrupt").defer("shown")}
    mine = set(access.waiting(request.user).filter(root=run.pk, run__in=shown).values_list("pk", flat=True))
    backing_off = [one.pk for one in shown if one.error and one.status in MOVING]
    retries = Event.objects.filter(root=run.pk, run__in=backing_off, kind="retry").order_by("-seq")[:100]
    left = {event.run_id: event.data.get("attempts_left") for event in reversed(retries)}
    places, in_line = [], limits.awaited(shown)
    for one in shown:
        pending = asked.get(one.pk)
        emitted = (each for each in activity if each.event.kind == "custom" and each.event.run_id == one.pk)
        progress = next(emitted, None) if one.status == "running" else None
        places.append(
            {
                "run": one,
                "path": "" if one.node.startswith("__") else one._path(one.node),
                "item": one.position + 1 if one.role == "map" else None,
                "pending": pending,
                "limit": in_line.get(one.pk),
                "review_url": sites.link("agentflow:review", pending.pk) if pending and pending.pk in mine else "",
                "attempts_left": left.get(one.pk),
                "due_in": words.span(one.due - time.time()) if one.due and one.due > time.time() + 1 else "",
                "progress": progress if progress and progress.event.node == one.node else None,
                "may_edit": one.parent_id is not None and not run.released and is_editable(one),
                "rivals": [] if run.released else _rivals(one),
            }
        )
    return places


def _rivals(run: Run) -> list[tuple[Run, str]]:
    """The branches of a join that found them to disagree, each with the node at which it began."""
    if not (run.status == "failed" and run.phase == JOIN and run.error.startswith(ConflictingWrites.__name__)):
        return []
    branches = Run.objects.filter(parent=run.pk, batch=run.visit).order_by("position")
    began = dict(
        Checkpoint.objects.filter(run__in=branches.values("pk"))
        .exclude(node="")
        .order_by("-pk")
        .values_list("run", "path")
    )
    return [(branch, began.get(branch.pk) or f"#{branch.position + 1}") for branch in branches]
