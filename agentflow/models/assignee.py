from django.conf import settings
from django.db import models

from agentflow.graph.guest import LONGEST_ADDRESS
from agentflow.models.base import LINK, Primary


class Assignee(models.Model):
    """A user, group, guest or the permission's holders, who may answer a question or, if not `current`, once could.

    A group is kept by name, as the graph names it, so one that is created later still gets its questions.
    """

    pending = models.ForeignKey("agentflow.PendingResponse", related_name="assignees", db_index=False, **LINK)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+")
    group = models.CharField(max_length=150, null=True, db_index=True)  # noqa: DJ001  "" could match a group's name
    guest = models.CharField(max_length=LONGEST_ADDRESS, null=True, db_default=None)  # noqa: DJ001
    by_permission = models.BooleanField(default=False)
    current = models.BooleanField(default=True)

    objects = Primary["Assignee"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (
            models.Index(name="agentflow_assignee_of", fields=["pending", "current", "user", "group", "by_permission"]),
            models.Index(name="agentflow_assignee_anyone", fields=["pending"], condition=models.Q(by_permission=True)),
        )

    def __str__(self) -> str:
        return self.group or self.guest or str(self.user or "anyone with the permission")
