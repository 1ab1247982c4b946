from django.db import models

from agentflow.models.base import LINK, Primary


class StartKey(models.Model):
    """An idempotency key, and the run that its start made or joined."""

    key = models.CharField(primary_key=True, max_length=64)  # a hash of the graph, the user and the key
    request = models.CharField(max_length=64)  # a hash of the thread and the input
    run = models.ForeignKey("agentflow.Run", related_name="+", **LINK)

    objects = Primary["StartKey"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return self.key
