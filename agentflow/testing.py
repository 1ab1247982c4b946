"""Helpers for a host's own tests. They run the real engine, on the test's connection."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from agentflow.agents.override import override_model
from agentflow.engine.worker import inline
from agentflow.graph.nodes import Target, name_of
from agentflow.graph.policies import seconds
from agentflow.models import Checkpoint, Run

__all__ = ["assert_path", "drain", "override_model"]


def drain(*, advance: timedelta | float = timedelta(0)) -> None:
    """Moves every stored due time earlier by `advance`, then does all the work that is due."""
    inline.refuse_transaction("drain")
    inline.drain(seconds(advance, "advance"))


def assert_path(run: Run, expected: Sequence[Target]) -> None:
    """Compares the names of the steps that ran, children's included. Reviews and skipped steps do not count."""
    run = Run.objects.get(pk=run.pk)
    found = [one.node for one in sorted(_steps(run), key=lambda one: (one.created_at, one.pk))]
    wanted = [name_of(one) for one in expected]
    if found != wanted:
        stopped = f"{run.status}. {run.reason}".strip()
        raise AssertionError(f"The run took another path.\nWanted: {wanted}\nFound:  {found}\nIt is {stopped}")


def _steps(run: Run) -> Iterator[Checkpoint]:
    history = run.history()
    yield from (one for one in history if one.kind in ("step", "message"))
    splits = [(one.run_id, one.parent_id) for one in history if one.kind == "join"]
    for parent, origin in [*splits, (run.pk, run.head_id)]:
        for child in Run.objects.filter(parent=parent, origin=origin):
            yield from _steps(child)
