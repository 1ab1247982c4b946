from django.db import models

from agentflow.models.base import Primary


class Structure(models.Model):
    """A graph's `to_json()`, stored once by content, so that old runs are drawn as they were."""

    digest = models.CharField(primary_key=True, max_length=32)
    content = models.TextField()

    objects = Primary["Structure"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest
