"""Helpers for a host's own tests. They run the real engine, on the test's connection."""

from collections.abc import Sequence
from datetime import timedelta

from django.db.models import F

from agentflow.engine import inline
from agentflow.graph.nodes import Target, name_of
from agentflow.graph.policies import seconds
from agentflow.models import Checkpoint, PendingResponse, Run

__all__ = ["assert_path", "drain"]


def drain(*, advance: timedelta | float = timedelta(0)) -> None:
    """Moves every stored due time earlier by `advance`, then does all the work that is due."""
    inline.refuse_transaction("drain")
    if earlier := seconds(advance, "advance"):
        Run.objects.exclude(due=None).update(due=F("due") - earlier)
        PendingResponse.objects.filter(status="open").update(due_at=F("due_at") - timedelta(seconds=earlier))
    inline.drain()


def assert_path(run: Run, expected: Sequence[Target]) -> None:
    """Compares the names of the steps that ran, children's included. Reviews and skipped steps do not count."""
    run = Run.objects.get(pk=run.pk)
    inherited = [one for one in run.history() if one.run_id != run.pk]
    own = Checkpoint.objects.filter(run__in=run._family()).order_by("seq")
    found = [one.node for one in (*inherited, *own) if one.kind == "step"]
    wanted = [name_of(one) for one in expected]
    if found != wanted:
        stopped = f"{run.status}. {run.reason}".strip()
        raise AssertionError(f"The run took another path.\nWanted: {wanted}\nFound:  {found}\nIt is {stopped}")
