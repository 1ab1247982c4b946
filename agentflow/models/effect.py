from typing import Any
from uuid import UUID

from django.db import models
from django.db.models import Exists, OuterRef, QuerySet

from agentflow.models.base import LINK, Primary
from agentflow.models.run import Run


class Effect(models.Model):
    """A visit of a step that has an undo, as one top-level run holds it. Each fork that builds on it has its own row.

    Ids are given under the tree's lock, so they are in the order of the commits.
    """

    class Status(models.TextChoices):
        HELD = "held"  # in force, and this run builds on it
        KEPT = "kept"  # in force for good: a fork that completed on it has been pruned
        LEFT = "left"  # this run has given up, and left it to another fork, or in force
        UNDOING = "undoing"
        UNDONE = "undone"

    root = models.ForeignKey(Run, related_name="+", db_index=False, **LINK)
    run = models.ForeignKey(Run, related_name="+", db_index=False, **LINK)  # the one that made the visit
    key = models.CharField(max_length=32)  # the visit's idempotency key
    scope = models.TextField()
    node = models.CharField(max_length=100)
    checkpoint = models.ForeignKey("agentflow.Checkpoint", related_name="+", db_index=False, **LINK)
    in_doubt = models.BooleanField()  # it never committed, and `checkpoint` is the one before it
    status = models.CharField(max_length=10, choices=Status, default="held")
    busy_until = models.FloatField(null=True)  # an attempt may still act, and counts as dead unless this is renewed

    objects = Primary["Effect"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (models.Index(name="agentflow_effect_order", fields=["root", "status", "id"]),)
        constraints = (models.UniqueConstraint(name="agentflow_effect_key", fields=["key", "root"]),)

    def __str__(self) -> str:
        return self.path

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.scope, self.node)))


def holders_of(key: Any, but: UUID | OuterRef) -> QuerySet[Effect]:
    """The rows by which other forks build on an effect."""
    return Effect.objects.filter(key=key, status__in=("held", "kept")).exclude(root=but)


def to_undo(*roots: Run) -> QuerySet[Effect]:
    """What would be undone, in order, if one of these top-level runs gave up now. With nothing, it makes no query."""
    undoable = [root for root in roots if root._options.undoable and root.status != "completed"]
    if not undoable:
        return Effect.objects.none()
    shared = holders_of(OuterRef("key"), OuterRef("root"))
    held = Effect.objects.filter(~Exists(shared), root__in=[root.pk for root in undoable], status="held")
    return (held | Effect.objects.filter(pk__in=[root._memo.undoing or 0 for root in undoable])).order_by("-id")
