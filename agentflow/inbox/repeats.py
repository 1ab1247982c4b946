"""A fork or an edit asks again, so an approver must learn that the same thing may have been approved, and paid."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from django.db.models import Case, QuerySet, When

from agentflow.display import words
from agentflow.inbox import changes
from agentflow.models import PendingResponse, family
from agentflow.models.editor import Editor
from agentflow.models.family import Family

_MOST_LINKS = 3
Responses = QuerySet[PendingResponse]


def describe(pending: PendingResponse, visible: Responses) -> dict[str, Any]:
    return describe_each([pending], visible).get(pending.pk, {})


def describe_each(questions: Sequence[PendingResponse], visible: Responses) -> dict[UUID, dict[str, Any]]:
    """By question, for those that need a warning. Runs that were neither forked nor edited cost two queries in all."""
    questions = [one for one in questions if one.status == "open" and one.kind != "interrupt"]
    kin = family.kin([one.root for one in questions])
    edited = set(Editor.objects.filter(root__in=kin).values_list("root", flat=True))
    questions = [one for one in questions if len(kin[one.root_id]) > 1 or one.root_id in edited]
    if not questions:
        return {}
    families = family.families({kin[one.root_id] for one in questions})
    warnings: dict[UUID, dict[str, Any]] = {}
    alike = {one.pk: families[kin[one.root_id]].counterparts(one.run_id) for one in questions}
    first, *others = (_likest(one, visible.filter(run__in=alike[one.pk])) for one in questions)
    approved = set(first.union(*others, all=True))
    for one in questions:
        is_forked, steps = len(kin[one.root_id]) > 1, _steps(one, families[kin[one.root_id]])
        if is_forked or steps:
            theirs = [each for each in approved if each.run_id in alike[one.pk] and each.root_id != one.root_id]
            warnings[one.pk] = {"label": one.root.fork_label if is_forked else "", "steps": steps} | _links(one, theirs)
    linked = {each for warning in warnings.values() for each in warning["approved"]}
    titles = changes.headlines(linked, visible)
    for each in linked:
        each.title = titles[each.pk]  # on the row, which a host's own template may print
    return warnings


def _steps(pending: PendingResponse, relatives: Family) -> list[family.Repeat]:
    resumes = pending.path if pending._terms.role == "ask" else ""
    found = relatives.repeats(pending.run_id, approving=True, resumes=resumes)
    return [step._replace(path=words.place(step.path)) for step in found]


def _likest(pending: PendingResponse, among: Responses) -> Responses:
    """A loop asks many questions at one step."""
    likeness = Case(
        When(title=pending.title, shown=pending.shown, then=0), When(title=pending.title, then=1), default=2
    )
    approved = among.filter(path=pending.path, key=pending.key, outcome="approve").exclude(root=pending.root_id)
    # In a subquery, since SQLite allows no limit on a part of a union.
    likest = approved.order_by(likeness, "-closed_at").values("pk")[: _MOST_LINKS + 1]
    return PendingResponse.objects.filter(pk__in=likest)


def _links(pending: PendingResponse, approved: list[PendingResponse]) -> dict[str, Any]:
    def likeness(other: PendingResponse) -> tuple[Any, ...]:
        return (
            (other.title, other.shown) == (pending.title, pending.shown),
            other.title == pending.title,
            other.closed_at,
        )

    found = [one for one in approved if (one.path, one.key) == (pending.path, pending.key)]
    found.sort(key=likeness, reverse=True)
    return {"approved": found[:_MOST_LINKS], "has_more": len(found) > _MOST_LINKS}
