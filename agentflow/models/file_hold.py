from django.db import models

from agentflow.models.base import LINK, Primary


class FileHold(models.Model):
    """A top-level run stored or was given this file. Its forks and heirs keep that run, and so the file."""

    root = models.ForeignKey("agentflow.Run", related_name="+", **LINK)
    file = models.CharField(max_length=40)
    name = models.TextField()

    objects = Primary["FileHold"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        # Not unique, or two branches that hold one file would wait for each other's commits.
        indexes = (models.Index(name="agentflow_file_hold", fields=["file", "root"]),)

    def __str__(self) -> str:
        return self.file
