from django.db import models

from agentflow.models.base import LINK, Primary


class OnceResult(models.Model):
    """What `ctx.once` returned in one visit of a run."""

    root = models.ForeignKey("agentflow.Run", related_name="+", **LINK)
    run = models.ForeignKey("agentflow.Run", related_name="+", db_index=False, **LINK)
    visit = models.IntegerField()
    key = models.CharField(max_length=64)  # a hash of the name, which may be any text
    content = models.TextField()  # JSON: the name, and the result

    objects = Primary["OnceResult"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        constraints = (models.UniqueConstraint(name="agentflow_once_key", fields=["run", "visit", "key"]),)

    def __str__(self) -> str:
        return self.key
