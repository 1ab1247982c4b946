from django.db import models

from agentflow.models.base import LINK, Primary, new_id


class DataKey(models.Model):
    """Encrypts the secrets of a started run, its children and its forks. Its forks and heirs keep that run."""

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    root = models.ForeignKey("agentflow.Run", related_name="+", **LINK)
    wrapped = models.TextField()  # a Fernet key, encrypted with one of KEYS

    objects = Primary["DataKey"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.pk)
