from django.db import models
from django.db.models import Q

from agentflow.models.base import LINK, Primary
from agentflow.models.planner import UNRELEASED, spelled_out
from agentflow.models.run import BEGIN, UNDO, UNFINISHED, Run


class Message(models.Model):
    """What `runs.send` was given. It never changes."""

    family = models.ForeignKey("agentflow.Run", related_name="+", **LINK)  # a started run, for it and for its forks
    run = models.ForeignKey("agentflow.Run", related_name="+", db_index=False, **LINK)  # which `send` returned
    key = models.CharField(max_length=64, null=True, unique=True)  # noqa: DJ001  a hash; "" could not repeat
    path = models.TextField()
    match = models.TextField()
    slot = models.CharField(max_length=64)  # a hash of those two
    value = models.TextField()  # JSON
    username = models.TextField()
    created_at = models.DateTimeField()

    objects = Primary["Message"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ("add",)

    def __str__(self) -> str:
        return self.path


class Delivery(models.Model):
    """A message in one top-level run: unread, or taken by a run of its tree at a checkpoint."""

    message = models.ForeignKey(Message, related_name="+", db_index=False, **LINK)
    root = models.ForeignKey("agentflow.Run", related_name="+", **LINK)
    slot = models.CharField(max_length=64)
    run = models.ForeignKey("agentflow.Run", null=True, related_name="+", db_index=False, **LINK)
    checkpoint = models.ForeignKey("agentflow.Checkpoint", null=True, related_name="+", db_index=False, **LINK)

    objects = Primary["Delivery"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (
            models.Index(name="agentflow_unread", fields=["root", "slot", "message"], condition=Q(checkpoint=None)),
        )

    def __str__(self) -> str:
        return str(self.message_id)


def addressees(graph: str, thread: str) -> list[Run]:
    """The runs on a thread that can take a message, or else the one that must refuse it.

    One that is being undone still holds the thread. What was meant for it must not reach the run behind it.
    """
    on_thread = Run.objects.filter(graph=graph, thread=thread, parent=None)
    holders = on_thread.filter(UNRELEASED, status__in=spelled_out(UNFINISHED)).order_by("position", "id")
    return list(holders.exclude(phase__in=(BEGIN, UNDO)) or holders[:1] or on_thread.order_by("-id")[:1])
