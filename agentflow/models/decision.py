from typing import Any

from django.conf import settings
from django.db import models
from django.utils.translation import gettext_lazy as _

from agentflow.graph.codec import loads
from agentflow.models.base import LINK, Primary, typed


class Decision(models.Model):
    """One person's answer. `username` outlives the user, and is empty for the application or a deadline."""

    pending = models.ForeignKey("agentflow.PendingResponse", related_name="decisions", **LINK)
    by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+", db_index=False)
    username = models.TextField(_("who"))
    is_guest = models.BooleanField(default=False, db_default=False)  # then `username` is their address
    decision = models.CharField(_("decision"), max_length=100)
    comment = models.TextField(_("comment"))
    created_at = models.DateTimeField(_("time"))
    changed = models.TextField(default="{}")

    objects = Primary["Decision"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        ordering = ("id",)
        indexes = (models.Index(name="agentflow_decision_by", fields=["by", "pending"]),)

    def __str__(self) -> str:
        return f"{self.decision} {self.username}".strip()

    @property
    def changes(self) -> dict[str, Any]:
        return typed(self.pending.run, self._plain_changes())

    def _plain_changes(self) -> dict[str, Any]:
        return dict(loads(self.changed))
