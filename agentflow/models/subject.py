import hashlib
from typing import Any

from django.db import models

from agentflow.models.base import LINK, Primary


class Subject(models.Model):
    """One of the host's rows that a top-level run is about."""

    root = models.ForeignKey("agentflow.Run", related_name="+", **LINK)
    row = models.CharField(max_length=32)

    objects = Primary["Subject"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (models.Index(name="agentflow_subject_row", fields=["row", "root"]),)

    def __str__(self) -> str:
        return self.row


def row_key(row: models.Model) -> str:
    """The same for a row, its proxies, and the parents whose primary key it shares."""
    options: Any = row._meta.concrete_model._meta  # type: ignore[union-attr]
    while options.pk.remote_field and options.pk.remote_field.parent_link:
        options = options.pk.related_model._meta.concrete_model._meta
    return hashlib.sha256(f"{options.label_lower}:{options.pk.to_python(row.pk)}".encode()).hexdigest()[:32]
