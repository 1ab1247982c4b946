from collections.abc import Mapping
from functools import cached_property
from typing import Any

from django.conf import settings
from django.db import models

from agentflow.graph.codec import dumps, loads
from agentflow.graph.secret import MASK
from agentflow.models import masking
from agentflow.models.base import LINK, Primary
from agentflow.models.checkpoint import Checkpoint
from agentflow.models.run import ENDED, Run

AT_REST = (*ENDED, "failed", "waiting", "blocked")
EMITTED = ("custom", "reasoning")
_EVENT_KINDS = {"input": "started", "skip": "skipped", "message": "received", "undo": "undone"}


class Event(models.Model):
    """An entry in a top-level run's log. A step's event is not a row here: its checkpoint stands for it."""

    root = models.ForeignKey(Run, related_name="+", db_index=False, **LINK)
    run = models.ForeignKey(Run, related_name="+", db_index=False, **LINK)
    seq = models.BigIntegerField()
    kind = models.CharField(max_length=10)
    node = models.CharField(max_length=100)
    path = models.TextField()
    attempt = models.IntegerField()
    type = models.TextField()
    payload = models.TextField()
    by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+", db_index=False)
    created_at = models.DateTimeField()

    objects = Primary["Event"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        constraints = (models.UniqueConstraint(name="agentflow_event_seq", fields=["root", "seq"]),)
        indexes = (models.Index(name="agentflow_event_by", fields=["by"], condition=models.Q(by__isnull=False)),)

    def __str__(self) -> str:
        return f"{self.seq} {self.kind} {self.path}".strip()

    @property
    def data(self) -> Any:
        """Plain JSON."""
        return loads(self.payload)

    _secrets: Mapping[str, Any] = {}
    """The stored form of what a step's `update` masks."""

    @cached_property
    def _revealed(self) -> Any:
        """`data`, with its secrets."""
        data = self.data
        if self._secrets:
            data["update"] |= masking.opened(self._secrets)
        return data


def read_events(run: Run, after: int, limit: int = 500) -> tuple[list[Event], int, bool]:
    """Up to `limit` of the run's events after a number; the number to go on from; and whether no more are coming.

    No more are coming when the log has been read to its end, and the run has ended, failed, is blocked or waits.
    """
    # Numbers are given under the root's row lock, so all up to the root's own have been committed.
    row = Run.objects.filter(pk=run.pk).values_list("root__seq", "status").first()
    last, status = row or (after, "cancelled")
    upto = min(last, after + limit)
    events: list[Event] = []
    if upto > after:
        window = {"root_id": run.root_id, "seq__gt": after, "seq__lte": upto}
        events += Event.objects.filter(**window)
        events += (_step_event(one, run.graph) for one in Checkpoint.objects.filter(**window).defer("snapshot"))
    if events and run.parent_id:
        family = run._family()
        events = [event for event in events if event.run_id in family]
    return sorted(events, key=lambda event: event.seq), max(upto, after), upto >= last and status in AT_REST


def _step_event(checkpoint: Checkpoint, graph: str = "") -> Event:
    shared = ("root_id", "run_id", "seq", "node", "path", "attempt", "created_at")
    update = checkpoint._plain_update()
    secrets = {name: update[name] for name in masking.secrets_among(graph, update)}
    update |= dict.fromkeys(secrets, MASK)
    event = Event(
        **{name: getattr(checkpoint, name) for name in shared},
        kind=_EVENT_KINDS.get(checkpoint.kind, "step"),
        payload=dumps({"checkpoint": checkpoint.pk, "next": checkpoint.next, "update": update}),
    )
    event._secrets = secrets
    return event
