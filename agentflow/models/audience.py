"""Who may answer which questions, as queries."""

from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils.module_loading import import_string

from agentflow.conf import setting
from agentflow.models.assignee import Assignee
from agentflow.models.decision import Decision
from agentflow.models.editor import Editor
from agentflow.models.pending import PendingResponse
from agentflow.models.run import Run

ANSWER = "agentflow.answer_pendingresponse"


def is_active(user: Any) -> bool:
    return bool(user is not None and user.is_authenticated and user.is_active)


def has_perm(user: Any, permission: str) -> bool:
    return is_active(user) and hasattr(user, "has_perm") and bool(user.has_perm(permission))


def in_scope(user: Any, root: str) -> Q:
    """The host's VISIBLE_RUNS, as a filter on the field `root`, which leads to a top-level run."""
    if not (path := setting("VISIBLE_RUNS")):
        return Q()
    narrowed = import_string(path)(user, Run.objects.filter(parent=None))
    return Q(**{f"{root}__in": narrowed.values("pk")})


def addressed_to(user: Any, *, ever: bool = False) -> Q:
    """Questions that are put to this active user or, with `ever`, that once were."""
    named = Q(user=user.pk)
    if hasattr(user, "groups"):
        named |= Q(group__in=user.groups.values("name").using(PendingResponse.objects.all().db))
    assignees = Assignee.objects.filter(named) if ever else Assignee.objects.filter(named, current=True)
    found = Q(pk__in=assignees.values("pending"))
    if has_perm(user, ANSWER):
        found |= Q(audience="permission") | Q(was_unassigned=True) if ever else Q(audience="permission")
    return found & ~barred(user)


def barred(user: Any) -> Q:
    edited = Exists(Editor.objects.filter(root=OuterRef("root"), user=user.pk))
    started = Exists(Run.objects.filter(pk=OuterRef("root"), started_by=user.pk))  # a join would read every run
    return Q(allow_starter=False) & (Q(started) | Q(edited))


def decided_by(user: Any) -> Q:
    return Q(pk__in=Decision.objects.filter(by=user.pk).values("pending"))


def answerers(pending: PendingResponse) -> QuerySet[Any]:
    """The active users who can still answer. Permissions count only as far as Django's own tables record them."""
    users: Any = get_user_model()._default_manager.db_manager(pending._state.db)
    fields = {field.name for field in users.model._meta.get_fields()}
    current = pending.assignees.filter(current=True)
    found = Q(pk__in=current.exclude(user=None).values("user"))
    if "groups" in fields:
        found |= Q(groups__name__in=current.filter(user=None).values("group"))
    if pending.audience == "permission" and {"groups", "user_permissions", "is_superuser"} <= fields:
        app, codename = ANSWER.split(".")
        found |= Q(is_superuser=True)
        for path in ("user_permissions", "groups__permissions"):
            found |= Q(**{f"{path}__codename": codename, f"{path}__content_type__app_label": app})
    able: QuerySet[Any] = users.filter(pk__in=users.filter(found).values("pk"))
    able = able.exclude(pk__in=pending.decisions.exclude(by=None).values("by"))
    if not pending.allow_starter:
        editors = Editor.objects.filter(root_id=pending.root_id).values("user")
        able = able.exclude(pk__in=editors).exclude(pk=pending.root.started_by_id)
    return able.filter(is_active=True) if "is_active" in fields else able
