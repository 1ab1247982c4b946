"""Trouble that no single run reports: work that is not being taken, and questions that nobody can answer."""

from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import BooleanField, Exists, ExpressionWrapper, OuterRef, Q, QuerySet

from agentflow import access
from agentflow.display import words
from agentflow.health import health
from agentflow.models import PendingResponse, Run, audience
from agentflow.models.assignee import Assignee
from agentflow.models.decision import Decision
from agentflow.models.editor import Editor

_NAMED = 3


def alerts(user: Any, run: Run | None = None) -> dict[str, Any]:
    questions = access.responses(user)
    stuck = list(unanswerable(questions.filter(root=run.pk) if run else questions).values_list("pk", "title")[:100])
    found = health()
    return {
        "overdue": "" if found.ok else words.span(found.overdue),
        "unanswerable": stuck[:_NAMED],
        "more_unanswerable": len(stuck) > _NAMED,
    }


def unanswerable(questions: QuerySet[PendingResponse]) -> QuerySet[PendingResponse]:
    """Those for which `audience.answerers` is empty, in one query."""
    users: Any = get_user_model()._base_manager.all()
    fields = {field.name for field in users.model._meta.get_fields()}
    active = users.filter(is_active=True) if "is_active" in fields else users
    asked = questions.filter(status="open").exclude(audience="application").order_by()
    assignees = Assignee.objects.filter(current=True)
    able = Q(Exists(_free(assignees.filter(pending=OuterRef("pk"), user__in=active.values("pk")), "user")))
    if "groups" in fields:
        groups = assignees.filter(pending=OuterRef(OuterRef("pk")), user=None).values("group")
        able |= Q(Exists(_free(active.filter(groups__name__in=groups), "pk")))
    if {"groups", "user_permissions", "is_superuser"} <= fields:
        app, codename = audience.ANSWER.split(".")
        holds = Q(is_superuser=True)
        for path in ("user_permissions", "groups__permissions"):
            granted = users.filter(**{f"{path}__codename": codename, f"{path}__content_type__app_label": app})
            holds |= Q(pk__in=granted.values("pk"))
        holders = list(active.filter(holds).values_list("pk", flat=True)[:100])
        able |= Q(audience="permission") & Q(Exists(_free(users.filter(pk__in=holders), "pk")))
    else:  # permissions come from somewhere that no query can see
        able |= Q(audience="permission")
    return asked.exclude(able)


def _free(people: QuerySet[Any], user: str) -> QuerySet[Any]:
    """Leaves out those who have decided the outer question, or are barred from it."""
    decided = Decision.objects.filter(pending=OuterRef(OuterRef("pk")), by=OuterRef(user))
    edited = Editor.objects.filter(root=OuterRef(OuterRef("root")), user=OuterRef(user))
    started = Run.objects.filter(pk=OuterRef(OuterRef("root")), started_by=OuterRef(user))
    anyone_may = ExpressionWrapper(OuterRef("allow_starter"), BooleanField())
    return people.filter(~Exists(decided), Q(anyone_may) | ~Exists(edited) & ~Exists(started))
