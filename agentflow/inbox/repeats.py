"""A fork asks its questions again, so an approver must learn that the same thing may have been approved, and paid."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from django.db.models import Case, QuerySet, When
from django.db.models.functions import Length

from agentflow.models import PendingResponse, Run

_MOST_LINKS = 3
Responses = QuerySet[PendingResponse]


def describe(pending: PendingResponse, visible: Responses) -> dict[str, Any]:
    return describe_each([pending], visible).get(pending.pk, {})


def describe_each(questions: Sequence[PendingResponse], visible: Responses) -> dict[UUID, dict[str, Any]]:
    """By question, for those that have been forked. It makes two queries however many there are."""
    questions = [one for one in questions if one.status == "open" and one.kind != "interrupt"]
    relatives = _relatives([one.root for one in questions])
    forked = [one for one in questions if relatives[one.root_id]]
    if not forked:
        return {}
    first, *others = (_likest(one, visible.filter(root__in=relatives[one.root_id])) for one in forked)
    approved = set(first.union(*others, all=True))
    return {
        one.pk: _warning(one, [each for each in approved if each.root_id in relatives[one.root_id]]) for one in forked
    }


def _likest(pending: PendingResponse, among: Responses) -> Responses:
    """A loop or a map asks many questions at one step."""
    likeness = Case(
        When(title=pending.title, shown=pending.shown, then=0), When(title=pending.title, then=1), default=2
    )
    approved = among.filter(path=pending.path, key=pending.key, outcome="approve").order_by(likeness, "-closed_at")
    # In a subquery, since SQLite allows no limit on a part of a union.
    return PendingResponse.objects.filter(pk__in=approved.values("pk")[: _MOST_LINKS + 1])


def _warning(pending: PendingResponse, approved: list[PendingResponse]) -> dict[str, Any]:
    def likeness(other: PendingResponse) -> tuple[Any, ...]:
        return (
            (other.title, other.shown) == (pending.title, pending.shown),
            other.title == pending.title,
            other.closed_at,
        )

    found = [one for one in approved if (one.path, one.key) == (pending.path, pending.key)]
    found.sort(key=likeness, reverse=True)
    return {"label": pending.root.fork_label, "approved": found[:_MOST_LINKS], "has_more": len(found) > _MOST_LINKS}


def _relatives(roots: list[Run]) -> dict[UUID, set[UUID]]:
    """For each, the other runs in its tree of forks."""
    near = Run.objects.filter(graph__in={one.graph for one in roots}, thread__in={one.thread for one in roots})
    forks = near.filter(parent=None).exclude(fork_label="a")
    originals: dict[UUID, UUID] = {}
    for pk, source in forks.order_by(Length("fork_label"), "fork_label").values_list("pk", "ancestor"):  # sources first
        originals[pk] = originals.setdefault(source, source)
    return {
        root.pk: {pk for pk, original in originals.items() if original == originals.get(root.pk)} - {root.pk}
        for root in roots
    }
