"""A fork asks its questions again, so an approver must learn that the same thing may have been approved, and paid."""

from typing import Any
from uuid import UUID

from django.db.models import Case, QuerySet, When
from django.db.models.functions import Length

from agentflow.models import PendingResponse, Run

_MOST_LINKS = 3


def describe(pending: PendingResponse, visible: QuerySet[PendingResponse]) -> dict[str, Any]:
    if pending.status != "open" or pending.kind == "interrupt" or not (others := _relatives(pending.root)):
        return {}
    approved = visible.filter(root__in=others, path=pending.path, key=pending.key, outcome="approve")
    # A loop or a map asks many questions at one step.
    likeness = Case(
        When(title=pending.title, shown=pending.shown, then=0), When(title=pending.title, then=1), default=2
    )
    found = list(approved.order_by(likeness, "-closed_at").only("title", "closed_at")[: _MOST_LINKS + 1])
    return {"label": pending.root.fork_label, "approved": found[:_MOST_LINKS], "has_more": len(found) > _MOST_LINKS}


def _relatives(root: Run) -> list[UUID]:
    """The other runs in its tree of forks."""
    forks = Run.objects.filter(graph=root.graph, thread=root.thread, parent=None).exclude(fork_label="a")
    originals: dict[UUID, UUID] = {}
    for pk, source in forks.order_by(Length("fork_label"), "fork_label").values_list("pk", "ancestor"):  # sources first
        originals[pk] = originals.setdefault(source, source)
    own = originals.get(root.pk)
    return [pk for pk, original in originals.items() if original == own and pk != root.pk]


def on_forked_threads(questions: list[PendingResponse]) -> list[PendingResponse]:
    """Those that `describe` may have something to say about, found in one query."""
    roots = [pending.root for pending in questions]
    near = Run.objects.filter(graph__in={one.graph for one in roots}, thread__in={one.thread for one in roots})
    forked = set(near.filter(parent=None).exclude(fork_label="a").values_list("graph", "thread"))
    return [pending for pending in questions if (pending.root.graph, pending.root.thread) in forked]
