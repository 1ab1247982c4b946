"""The one way in which a run starts to wait, and the one way in which it stops."""

from django.db.models import Q

from agentflow.engine.tree import checkpoints, status
from agentflow.engine.tree.transaction import Tree
from agentflow.models import Run

SHARED_BUDGET = "Waiting for more budget"


def park(tree: Tree, run: Run, wait: Run.Wait, reason: str, *, key: str = "", until: float | None = None) -> None:
    """The run gives up its worker. At `until`, one claims it to ring its timer."""
    status.rest(tree, run, "waiting", reason, due=until, wait=wait.value, wait_key=key)


def unpark(tree: Tree, run: Run, *, ahead: bool = True) -> None:
    """Queues the run at the place where it stopped. If it still lacks what it waited for, it parks again there.

    Someone who has just acted is watching for the result, so it goes `ahead`.
    """
    checkpoints.remember(tree, run, sharing=False)
    status.wake(tree, run, ahead=ahead)


def sharing_a_budget(tree: Tree) -> list[Run]:
    parked = Q(wait=Run.Wait.BUDGET) | Q(reason=SHARED_BUDGET)  # format 1 stores only the text
    found = tree.select(Run.objects.filter(parked, root=tree.root.pk, status="waiting"))
    return [run for run in found if run._memo.sharing]
