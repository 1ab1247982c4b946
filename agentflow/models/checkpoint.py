from datetime import timedelta
from typing import Any

from django.db import models
from django.utils.translation import gettext_lazy as _

from agentflow.graph.annotations import append
from agentflow.graph.codec import loads
from agentflow.graph.registry import find_plan
from agentflow.graph.state import Delta
from agentflow.models import lineage
from agentflow.models.base import LINK, Primary, new_id, typed


class Checkpoint(models.Model):
    """One change to a run's state. It is never altered once written."""

    class Kind(models.TextChoices):
        INPUT = "input", _("Input")
        STEP = "step", _("Step")
        SKIP = "skip", _("Skipped")
        REVIEW = "review", _("Review")
        JOIN = "join", _("Join")
        EDIT = "edit", _("Edit")
        FORK = "fork", _("Fork")
        MESSAGE = "message", _("Message")
        UNDO = "undo", _("Undone")

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    run = models.ForeignKey("agentflow.Run", related_name="checkpoints", **LINK)
    parent = models.ForeignKey("self", null=True, related_name="+", db_index=False, **LINK)
    kind = models.CharField(_("kind"), max_length=10, choices=Kind)
    node = models.CharField(_("step"), max_length=100)
    path = models.TextField()
    created_at = models.DateTimeField(_("time"))

    # All the fields below are the engine's own, and may change in any release.
    root = models.ForeignKey("agentflow.Run", related_name="+", db_index=False, **LINK)
    seq = models.BigIntegerField(null=True)  # set when the checkpoint is also its step's event
    seconds = models.FloatField()
    attempt = models.IntegerField()
    cost = models.DecimalField(max_digits=25, decimal_places=10, null=True)  # of all the visit's attempts
    version = models.IntegerField()
    following = models.TextField()
    restart_phase = models.CharField(max_length=10)  # where an edit or a fork from here begins
    restart_node = models.CharField(max_length=100)
    # JSON as text, since jsonb refuses NUL and NaN, and reorders keys.
    delta = models.TextField()
    snapshot = models.TextField(null=True)  # noqa: DJ001  the whole state, where it shortens loading

    objects = Primary["Checkpoint"]()

    class Meta:
        verbose_name = _("checkpoint")
        verbose_name_plural = _("checkpoints")
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (models.Index(name="agentflow_checkpoint_seq", fields=["root", "seq"]),)

    def __str__(self) -> str:
        return f"{self.kind} {self.path}".strip()

    @property
    def next(self) -> list[str]:
        """The names of the nodes that were to run next."""
        return list(loads(self.following))

    @property
    def duration(self) -> timedelta:
        """How long the attempt that wrote it took."""
        return timedelta(seconds=self.seconds)

    @property
    def update(self) -> dict[str, Any]:
        """What the step returned, or what was changed."""
        return typed(self.run, self._plain_update())

    @property
    def state(self) -> dict[str, Any]:
        """The whole state after this checkpoint."""
        return typed(self.run, self._plain_state())

    def _plain_update(self) -> dict[str, Any]:
        return Delta.loads(self.delta).update

    def _plain_state(self) -> dict[str, Any]:
        if self.run.erased_at:
            return {}
        values = lineage.state_at(self.pk)
        if plan := find_plan(self.run.graph, self.run.scope):
            for key in plan.codec.stored.values():
                if key.reducer is append:
                    values.setdefault(key.name, [])
        return values

    def _history(self) -> list["Checkpoint"]:
        """The way here from the input of this run, or of the run that it was forked from."""
        ids = [Checkpoint._meta.pk.to_python(link.id) for link in lineage.line(self.pk, lineage.AT_INPUT)]
        found = Checkpoint.objects.defer("snapshot").prefetch_related("run").in_bulk(ids)
        return [found[pk] for pk in ids]
