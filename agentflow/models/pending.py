import time
from contextlib import suppress
from datetime import datetime
from typing import Any, Self

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.db.models.signals import post_delete
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from agentflow.errors import _Misfit
from agentflow.graph import clock
from agentflow.graph.codec import loads
from agentflow.graph.registry import find_plan
from agentflow.graph.review import Review
from agentflow.graph.terms import Terms
from agentflow.models.base import LINK, Primary, new_id, typed


class PendingResponse(models.Model):
    """A question that a run waits on. The first answer to settle it wins."""

    class Kind(models.TextChoices):
        REVIEW = "review", _("Review")
        INTERRUPT = "interrupt", _("Pause")
        BUDGET = "budget", _("Budget")

    class Status(models.TextChoices):
        OPEN = "open", _("Open")
        ANSWERED = "answered", _("Answered")
        EXPIRED = "expired", _("Expired")
        WITHDRAWN = "withdrawn", _("Withdrawn")

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    run = models.ForeignKey("agentflow.Run", related_name="responses", **LINK)
    key = models.CharField(_("key"), max_length=100)
    path = models.TextField()
    kind = models.CharField(_("kind"), max_length=10, choices=Kind)
    status = models.CharField(_("status"), max_length=10, choices=Status, default="open")
    title = models.TextField(_("title"))
    due_at = models.DateTimeField(_("deadline"), null=True)

    # All the fields below are the engine's own, and may change in any release.
    root = models.ForeignKey("agentflow.Run", related_name="+", **LINK)
    # Copied from the run. A join to it is slow, and quadratic when a burst of questions outruns the statistics.
    is_blocked = models.BooleanField(default=False)
    graph = models.CharField(_("workflow"), max_length=100)
    started_by = models.ForeignKey(settings.AUTH_USER_MODEL, null=True, related_name="+", **LINK)
    description = models.TextField(_("description"), default="")
    created_at = models.DateTimeField(_("asked"))
    closed_at = models.DateTimeField(_("closed"), null=True)
    closed_by = models.TextField(default="")  # a username
    outcome = models.CharField(_("decision"), max_length=100, default="")  # or why it was withdrawn
    audience = models.CharField(max_length=12)  # "permission", "assigned" or "application"
    allow_starter = models.BooleanField(default=True)
    shown = models.TextField(default="{}")
    terms = models.TextField(default="{}")
    # Under USE_TZ=False: whether `due_at` is in the second pass of an hour that repeats. No database keeps that.
    due_fold = models.BooleanField(null=True, db_default=None)
    delegate = models.BooleanField(default=False, db_default=False)
    bulk = models.BooleanField(default=False, db_default=False)
    # JSON: whom the review itself named, wherever the question has gone since. Empty in format 1.
    assigned = models.TextField(default="", db_default="")
    # It had changed hands, and closed in a way that asks again. The next question with its key takes its people.
    stays = models.BooleanField(default=False, db_default=False)
    # It had too few people when they were last counted. `shortage.of` says whether it has now.
    was_short = models.BooleanField(default=False, db_default=False)
    claimant = models.ForeignKey(
        settings.AUTH_USER_MODEL, null=True, db_default=None, related_name="+", db_index=False, **LINK
    )
    claim_ends = models.FloatField(null=True, db_default=None)

    objects = Primary["PendingResponse"]()

    class Meta:
        verbose_name = _("response")
        verbose_name_plural = _("responses")
        base_manager_name = "objects"
        default_permissions = ("change",)
        permissions = (("answer_pendingresponse", "Can answer unassigned reviews"),)
        indexes = (
            models.Index(name="agentflow_response_status", fields=["status", "created_at"]),
            models.Index(name="agentflow_response_urgent", fields=["status", "due_at", "id"]),
            models.Index(name="agentflow_response_by_status", fields=["status", "id"]),
            models.Index(name="agentflow_response_by_graph", fields=["graph", "status", "id"]),
            models.Index(name="agentflow_response_closed", fields=["closed_at", "id"]),
            models.Index(name="agentflow_response_closed_in", fields=["graph", "closed_at", "id"]),
            models.Index(name="agentflow_response_stays", fields=["run"], condition=Q(stays=True)),
            models.Index(name="agentflow_response_short", fields=["status", "id"], condition=Q(was_short=True)),
        )
        constraints = (
            models.UniqueConstraint(name="agentflow_response_one_open", fields=["run"], condition=Q(status="open")),
        )

    def __str__(self) -> str:
        return self.title

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        pending = super().from_db(*args, **kwargs)
        due_at, fold = vars(pending).get("due_at"), vars(pending).get("due_fold")  # either may be deferred
        if due_at and fold is not None:
            pending.due_at = due_at.replace(fold=fold)
        return pending

    @property
    def values(self) -> dict[str, Any]:
        """What the reviewer is shown, as it was when the question was asked."""
        return typed(self.run, self._plain_values())

    @property
    def claimed_until(self) -> datetime | None:
        """When the claim on it lapses, if there is one."""
        ends = self.claim_ends if self.status == "open" else None
        return clock.moment(ends) if ends and ends > time.time() else None

    @property
    def claimed_by(self) -> Any:
        """The user who has claimed it, or None."""
        return self.claimant if self.claimed_until else None

    @property
    def assignment(self) -> str:
        """Opaque text that changes whenever the question changes hands."""
        return self._terms.handed_at or "first"

    def _as_coded(self) -> Review | None:
        """The review as today's code has it, if it is a node or a gate."""
        if self._terms.role in ("node", "gate") and (plan := find_plan(self.run.graph, self.run.scope)):
            with suppress(_Misfit):
                asked: Review | None = plan.node(self.path.rpartition("/")[2]).review
                return asked
        return None

    def _plain_values(self) -> dict[str, Any]:
        return dict(loads(self.shown))

    @property
    def _terms(self) -> Terms:
        return Terms.loads(self.terms)


@receiver(post_delete, sender=settings.AUTH_USER_MODEL)
def _forget_user(instance: Any, **_others: Any) -> None:
    """SET_NULL would lock the questions before their runs, and so deadlock with the engine."""
    PendingResponse.objects.filter(started_by=instance.pk).update(started_by=None)
    PendingResponse.objects.filter(status="open", claimant=instance.pk).update(claimant=None, claim_ends=None)
