import time

from django.db import models
from django.utils.translation import gettext_lazy as _

from agentflow.models.base import LINK, Primary, new_id

_TRIED_FOR = 86400
FOR_EVERYONE = models.Q(recipient="", function="")


def a_day_of_tries(after: float = 0) -> dict[str, float]:
    """The fields that make a notice due in so many seconds, and keep it in play for a day from then."""
    due = time.time() + after
    return {"due": due, "give_up_at": due + _TRIED_FOR}


class Notice(models.Model):
    """An email or a call of NOTIFY that has not gone yet. It is stored with its cause, and deleted once it has gone.

    One with neither a recipient nor a function stands for all of them: when it is due, a worker makes one for each.
    """

    class Kind(models.TextChoices):
        REQUESTED = "requested", _("Request")
        REMINDER = "reminder", _("Reminder")
        FINISHED = "finished", _("End of a run")

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    root = models.ForeignKey("agentflow.Run", related_name="+", **LINK)
    pending = models.ForeignKey("agentflow.PendingResponse", null=True, related_name="+", **LINK)
    kind = models.CharField(_("kind"), max_length=10, choices=Kind, default="requested")
    handed_at = models.TextField(default="")  # the question's, so that a later reassignment makes this one stale
    recipient = models.TextField(_("recipient"), default="")
    function = models.TextField(default="")  # one of NOTIFY
    created_at = models.DateTimeField(_("queued"))
    attempts = models.IntegerField(_("attempts"), default=0)
    error = models.TextField(_("error"), default="")
    due = models.FloatField(null=True)  # the next attempt, or none if it was given up
    give_up_at = models.FloatField()

    objects = Primary["Notice"]()

    class Meta:
        verbose_name = _("unsent notice")
        verbose_name_plural = _("unsent notices")
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (models.Index(name="agentflow_notice_due", fields=["due"]),)

    def __str__(self) -> str:
        return self.recipient or self.function
