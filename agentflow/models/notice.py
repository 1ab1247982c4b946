import time

from django.db import models
from django.utils.translation import gettext_lazy as _

from agentflow.models.base import LINK, Primary, new_id

_TRIED_FOR = 86400


def a_day_of_tries() -> dict[str, float]:
    """The fields that make a notice due now, and keep it in play for a day."""
    now = time.time()
    return {"due": now, "give_up_at": now + _TRIED_FOR}


class Notice(models.Model):
    """An email that has not gone yet. It is stored with the change that caused it, and deleted once it is sent."""

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    root = models.ForeignKey("agentflow.Run", related_name="+", **LINK)
    pending = models.ForeignKey("agentflow.PendingResponse", related_name="+", db_index=False, **LINK)
    handed_at = models.TextField(default="")  # the question's, so that a later reassignment makes this one stale
    recipient = models.TextField(_("recipient"), default="")  # if empty, a worker makes a notice for each
    created_at = models.DateTimeField(_("queued"))
    attempts = models.IntegerField(_("attempts"), default=0)
    error = models.TextField(_("error"), default="")
    due = models.FloatField(null=True)  # the next attempt, or none if it was given up
    give_up_at = models.FloatField()

    objects = Primary["Notice"]()

    class Meta:
        verbose_name = _("unsent email")
        verbose_name_plural = _("unsent emails")
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (models.Index(name="agentflow_notice_due", fields=["due"]),)

    def __str__(self) -> str:
        return self.recipient
