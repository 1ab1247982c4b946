from django.db import models
from django.utils.translation import gettext_lazy as _

from agentflow.models.base import LINK, Primary
from agentflow.models.checkpoint import Checkpoint
from agentflow.models.run import Run


class Tag(models.Model):
    """A numbered pointer to a run's last checkpoint, left when the run released its thread."""

    graph = models.CharField(_("workflow"), max_length=100)
    thread = models.CharField(_("thread"), max_length=200)
    version = models.IntegerField(_("version"))
    outcome = models.CharField(_("outcome"), max_length=10, choices=Run.Status)
    error = models.TextField(_("error"))
    reason = models.TextField(_("reason"))
    run = models.ForeignKey(Run, related_name="tags", **LINK)
    checkpoint = models.ForeignKey(Checkpoint, related_name="+", db_index=False, **LINK)
    created_at = models.DateTimeField(_("time"))
    # The last of the later versions that were erased, and so left the thread. Their numbers are not given out again.
    erased_up_to = models.IntegerField(null=True)

    objects = Primary["Tag"]()

    class Meta:
        verbose_name = _("tag")
        verbose_name_plural = _("tags")
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (
            models.Index(name="agentflow_tag_by_graph", fields=["graph", "id"]),
            models.Index(name="agentflow_tag_by_thread", fields=["thread", "id"]),
        )
        constraints = (models.UniqueConstraint(name="agentflow_tag_version", fields=["thread", "graph", "version"]),)

    def __str__(self) -> str:
        return f"{self.graph} {self.thread} v{self.version}"

    def history(self) -> list[Checkpoint]:
        """The checkpoints that lead to the tagged one, oldest first."""
        return list(self.checkpoint._history())
