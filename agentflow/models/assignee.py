from django.conf import settings
from django.db import models

from agentflow.models.base import LINK, Primary


class Assignee(models.Model):
    """A user or a group that may answer a question or, if not `current`, once could.

    A group is kept by name, as the graph names it, so one that is created later still gets its questions.
    """

    pending = models.ForeignKey("agentflow.PendingResponse", related_name="assignees", **LINK)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+")
    group = models.CharField(max_length=150, default="", db_index=True)
    current = models.BooleanField(default=True)

    objects = Primary["Assignee"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return self.group or str(self.user)
