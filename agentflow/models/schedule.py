from dataclasses import dataclass

from django.db import models

from agentflow.graph.codec import loads
from agentflow.models.base import LINK, Primary


@dataclass(frozen=True, kw_only=True)
class Tick:
    at: float
    outcome: str
    """One of "started", "skipped", "failed" and "missed", which stands for all up to the next in the list."""
    run: str | None = None
    """The run that it started, or that it was skipped for."""
    error: str = ""


class Schedule(models.Model):
    """Where a graph's schedule stands. Its times are Unix times, by the database's clock."""

    graph = models.CharField(primary_key=True, max_length=100)
    rule = models.TextField()  # the one in force, while workers with different rules run side by side
    seen = models.FloatField()  # when a worker with that rule last looked
    due = models.FloatField()  # the next tick
    run = models.ForeignKey("agentflow.Run", null=True, related_name="+", db_index=False, **LINK)  # may be pruned
    ticks = models.TextField(default="[]")  # the latest, newest first

    objects = Primary["Schedule"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.graph}: {self.rule}"

    @property
    def _ticks(self) -> list[Tick]:
        return [Tick(**tick) for tick in loads(self.ticks)]
