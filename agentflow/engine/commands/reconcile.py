"""Blocks the runs that a deploy has left behind, and frees those that fit again."""

from collections.abc import Iterator
from uuid import UUID

from django.db.models import QuerySet

from agentflow.engine.queue import lines
from agentflow.engine.state import compatibility
from agentflow.engine.tree import status
from agentflow.engine.tree.transaction import locked
from agentflow.engine.waits import questions, upgrade
from agentflow.errors import _Misfit
from agentflow.graph.registry import GRAPHS
from agentflow.models import Run
from agentflow.models.run import ENTER, JOIN, RETURN, UNFINISHED


def follow_deploy() -> None:
    """Upgrades or blocks the waiting runs that a deploy has left behind, so that nobody answers a stale question.

    Those in a limit's line ask for their places again, since its terms may have changed.
    """
    for waiting in _under_other_code("waiting"):
        _upgrade_or_block(waiting.filter(phase=ENTER))
    for queued in _under_other_code("queued"):
        lines.let_go(queued)


def _under_other_code(of_status: str) -> Iterator[QuerySet[Run]]:
    """Hops along the status index, so that the runs which wait under this very code are never read."""
    waiting = Run.objects.filter(status=of_status)
    graphs, graph = waiting.order_by("graph").values_list("graph", flat=True), ""
    while graph := graphs.filter(graph__gt=graph).first() or "":
        digest = GRAPHS[graph]._plan.digest if graph in GRAPHS else ""
        yield waiting.filter(graph=graph, structure__lt=digest)
        yield waiting.filter(graph=graph, structure__gt=digest)


def _upgrade_or_block(waiting: QuerySet[Run]) -> None:
    for place in list(waiting.values("graph", "scope", "version", "role", "split", "join", "node").distinct()):
        try:
            plan = compatibility.plan_for(sample := Run(phase=ENTER, **place))
        except _Misfit as error:
            for found in waiting.filter(**place):
                _block(found, str(error))
            continue
        for found in waiting.filter(**place) if sample._version < plan.version else ():
            if reason := compatibility.misfit(found):
                _block(found, reason)
            else:
                upgrade.upgrade_if_old(found)


def _block(found: Run, reason: str) -> None:
    with locked(found) as (tree, run):
        if run.token == found.token:
            status.block(tree, run, reason)


def unblock(root: UUID | None = None) -> None:
    """Lets the blocked runs that fit this code go on."""
    for run in blocked_but_fitting(Run.objects.filter(root=root) if root else Run.objects.all(), set()):
        free(run)


def blocked_but_fitting(runs: QuerySet[Run], misfits: set[tuple[UUID, int]]) -> Iterator[Run]:
    """`misfits` holds those that need no second look until they change, and is kept up to date."""
    blocked = set(runs.filter(status="blocked").values_list("pk", "token"))
    misfits &= blocked
    for pk, token in sorted(blocked - misfits):
        for run in Run.objects.filter(pk=pk, token=token):
            if _is_blocked_by_child(run) or compatibility.misfit(run):
                misfits.add((pk, token))
            else:
                yield run


def free(found: Run, *, patience: str = "") -> None:
    with locked(found, patience=patience) as (tree, run):
        if run.token == found.token:
            tree.log(run, "resumed", {"reason": "The code fits again"})
            if pending := questions.open_on(run):
                questions.wait_for(tree, run, pending)
                upgrade.adopt(tree, compatibility.visit_of(run))
            else:
                status.wake(tree, run)


def _is_blocked_by_child(run: Run) -> bool:
    return run.phase in (JOIN, RETURN) and Run.objects.filter(parent=run.pk, status__in=UNFINISHED).exists()
