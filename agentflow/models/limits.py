from django.db import models

from agentflow.models.base import Primary


class Line(models.Model):
    """One bound of a limit, for one key. It exists only while it has places or waiters, and its lock guards both."""

    id = models.CharField(primary_key=True, max_length=32)  # a hash, since a key is state
    limit = models.CharField(max_length=100)
    is_keyed = models.BooleanField()
    size = models.IntegerField()
    per = models.FloatField(null=True)  # none for a concurrency

    used = models.IntegerField(default=0)  # its places that are not calls
    called = models.IntegerField(default=0)
    is_wanted = models.BooleanField(default=False)  # runs may be waiting in it
    rota = models.TextField(default="{}")  # whose turn is next
    due = models.FloatField(default=0)  # when a place may be free, or else when to tidy up

    objects = Primary["Line"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (models.Index(name="agentflow_line_due", fields=["due"]),)

    def __str__(self) -> str:
        bound = f"{self.size:,} at once" if self.per is None else f"{self.size:,} in {self.per:g} s"
        return f"{self.limit} ({bound}{' for each key' if self.is_keyed else ''})"


class Place(models.Model):
    """Counts against a line until it is given back or runs out."""

    id = models.BigAutoField(primary_key=True)
    line = models.CharField(max_length=32)
    holder = models.CharField(max_length=32)  # an attempt, or a run for a call
    is_call = models.BooleanField()  # it is kept for a waiter that has been woken
    until = models.FloatField()

    objects = Primary["Place"]()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = (
            models.Index(name="agentflow_place_until", fields=["line", "until"]),
            models.Index(name="agentflow_place_holder", fields=["holder"]),
        )

    def __str__(self) -> str:
        return f"{self.holder} in {self.line}"
