"""Finds the open questions for which nobody is `audience.able`, among thousands at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from django.db import connections, transaction
from django.db.models import (
    BooleanField,
    Case,
    Count,
    Exists,
    ExpressionWrapper,
    F,
    Max,
    OuterRef,
    Q,
    QuerySet,
    Subquery,
    When,
)
from django.db.models.lookups import Exact, IsNull

from agentflow.models import audience
from agentflow.models.assignee import Assignee
from agentflow.models.base import alias
from agentflow.models.decision import Decision
from agentflow.models.editor import Editor
from agentflow.models.pending import PendingResponse
from agentflow.models.planner import looked_up

_MOST_PARAMETERS = 10_000


def unanswerable(viewer: Any, limit: int, **only: Any) -> list[tuple[UUID, str]]:
    """The ids and titles of the oldest that are in the viewer's scope."""
    asked = PendingResponse.objects.filter(status="open", **only).exclude(audience="application")
    if not asked.exists():
        return []
    ways = [When(way, then=False) for way in _ways_to_an_answer(asked)]
    stuck = asked.filter(audience.in_scope(viewer, "root"), Case(*ways, default=True)).order_by("created_at")
    with _without_jit():
        return list(stuck.values_list("pk", "title")[:limit])


def _most_ruled_out(asked: QuerySet[PendingResponse]) -> int:
    """No question rules out more people than this, as its starter, its editors and those who have decided it."""
    editors = Editor.objects.filter(root__in=asked.values("root")).values("root")
    deciders = Decision.objects.filter(pending=OuterRef("pk")).values("pending").annotate(people=Count("pk"))
    most_editors = editors.annotate(people=Count("user", distinct=True)).aggregate(most=Max("people", default=0))
    most_deciders = asked.aggregate(most=Max(Subquery(deciders.values("people")), default=0))
    return int(1 + most_editors["most"] + most_deciders["most"])


def _ways_to_an_answer(asked: QuerySet[PendingResponse]) -> Iterator[Q | Exists]:
    """The cheapest first. An audience of more people than can be ruled out needs no look at who is in it."""
    active, most_ruled_out = audience.active_users(), _most_ruled_out(asked)
    assignees = Assignee.objects.filter(current=True)

    holders = audience.permission_holders()
    holding = active.none() if holders is None else active.filter(holders)
    few = list(holding.values_list("pk", flat=True).distinct()[: most_ruled_out + 1])
    if holders is None or len(few) > most_ruled_out:
        yield Q(audience="permission")
    else:
        yield Q(audience="permission") & Q(_any_free(active.filter(pk__in=few), "pk"))

    if has_groups := audience.users_have("groups"):
        members = active.filter(groups__name__in=assignees.filter(pending__in=asked).values("group"))
        sizes = members.values("groups__name").annotate(people=Count("pk", distinct=True))
        # Fetched now, or PostgreSQL may count the members again for each question.
        large = list(sizes.filter(people__gt=most_ruled_out).values_list("groups__name", flat=True)[:_MOST_PARAMETERS])
        is_large = Case(When(group__in=large, then=True), default=False)  # or it could start from the group's history
        yield looked_up(assignees.filter(is_large, pending=OuterRef("pk")))
    yield _any_free(assignees.filter(pending=OuterRef("pk"), user__in=active.values("pk")), "user")
    yield Exists(audience.able_guests().filter(pending=OuterRef("pk")))
    if has_groups:
        groups = assignees.filter(pending=OuterRef(OuterRef("pk"))).values("group")
        yield _any_free(active.filter(groups__name__in=groups), "pk")


def _any_free(people: QuerySet[Any], user: str) -> Exists:
    """Whether one of them has neither decided the outer question, nor is barred from it."""
    as_guest = Q(is_guest=True) & audience.with_address(OuterRef("username"), OuterRef(OuterRef(user)))
    decided = Decision.objects.filter(Q(by=OuterRef(user)) | as_guest, pending=OuterRef(OuterRef("pk")))
    edited = Editor.objects.filter(root=OuterRef(OuterRef("root")), user=OuterRef(user))
    did_not_start = Q(IsNull(OuterRef("started_by"), True)) | ~Q(Exact(F(user), OuterRef("started_by")))
    anyone_may = ExpressionWrapper(OuterRef("allow_starter"), BooleanField())
    return Exists(people.filter(~Exists(decided), Q(anyone_may) | did_not_start & ~Exists(edited)))


@contextmanager
def _without_jit() -> Iterator[None]:
    """For reading only. PostgreSQL prices each question as if it took every way, and would compile for seconds."""
    connection = connections[alias()]
    if connection.vendor != "postgresql":
        yield
        return
    with transaction.atomic(using=connection.alias), connection.cursor() as cursor:
        cursor.execute("SET LOCAL jit = off")
        yield
        transaction.set_rollback(True, using=connection.alias)  # gives a host's transaction its setting back
