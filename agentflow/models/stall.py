from django.db import models

from agentflow.models.base import Primary


class Stall(models.Model):
    """Where a worker has been for a long time. Its keeper rewrites the row for as long as that lasts."""

    worker = models.CharField(primary_key=True, max_length=100)
    place = models.TextField()
    is_step = models.BooleanField()  # a step may be slow by design
    since = models.FloatField()
    until = models.FloatField()  # after this, the worker has moved on or died

    objects = Primary["Stall"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return f"The worker on {self.worker} is in {self.place}"
