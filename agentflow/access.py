"""What each user may see. Every page and route starts from these querysets."""

from typing import Any

from django.db.models import QuerySet

from agentflow import reviews
from agentflow.models import Checkpoint, PendingResponse, Run, Tag, audience
from agentflow.models.audience import in_scope


def may(user: Any, codename: str) -> bool:
    """Whether an active user holds one of our permissions, such as "view_run"."""
    return audience.has_perm(user, f"agentflow.{codename}")


def runs(user: Any) -> QuerySet[Run]:
    """The runs in this user's scope, children included. The caller checks the permission for what it does."""
    return Run.objects.filter(in_scope(user, "root"))


def checkpoints(user: Any) -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(in_scope(user, "root"))


def tags(user: Any) -> QuerySet[Tag]:
    return Tag.objects.filter(in_scope(user, "run"))


def responses(user: Any) -> QuerySet[PendingResponse]:
    """Every response in this user's scope, whoever it is put to."""
    return PendingResponse.objects.filter(in_scope(user, "root"))


def own_responses(user: Any) -> QuerySet[PendingResponse]:
    """The responses that this user may answer, or once could."""
    if not audience.is_active(user):
        return PendingResponse.objects.none()
    return responses(user).filter(audience.addressed_to(user, ever=True) | audience.decided_by(user))


def waiting(user: Any) -> QuerySet[PendingResponse]:
    """The responses that this user may answer now."""
    return reviews.waiting_for(user).filter(in_scope(user, "root"))
