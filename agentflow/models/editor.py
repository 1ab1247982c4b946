from django.conf import settings
from django.db import models

from agentflow.models.base import LINK, Primary


class Editor(models.Model):
    """Someone who edited or forked a top-level run or its sources, and whom `allow_starter=False` therefore bars."""

    root = models.ForeignKey("agentflow.Run", related_name="+", **LINK)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+", db_index=False)
    created_at = models.DateTimeField()

    objects = Primary["Editor"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (models.Index(name="agentflow_editor_user", fields=["user", "root"]),)

    def __str__(self) -> str:
        return str(self.user)
