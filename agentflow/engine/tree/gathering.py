"""Counts what a split's branches will add at their join, and stops the rest once that is certain to be refused."""

import operator

from django.db.models import F

from agentflow.conf import setting
from agentflow.engine.state.drafts import Draft
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints
from agentflow.engine.tree.transaction import Tree
from agentflow.graph.annotations import append
from agentflow.models import Run
from agentflow.models.run import JOIN, RETURN

_WORTH_COUNTING = 4096  # smaller updates keep the quick commit, and even MAX_BRANCHES of them take little memory
_ONLY_GROW = (append, operator.add, operator.concat)


def growth(visit: Visit, checkpoint: Draft) -> int:
    """The bytes that this checkpoint of a branch is certain to add to its parent's state."""
    before, after = visit.frame.state, checkpoint.frame.state
    if not visit.run.join or after.size - before.size < _WORTH_COUNTING:
        return 0
    keys = visit.plan.codec.stored
    growing = [name for name in after.sizes if name in keys and keys[name].reducer in _ONLY_GROW]
    return sum(max(after.sizes[name] - before.sizes.get(name, 1), 0) for name in growing)


def count(tree: Tree, branch: Run, grown: int) -> None:
    """What the branch did is kept. Those that have not started fail, and a retry starts them."""
    parent, limit = tree.get(branch.parent_id), setting("MAX_STATE_BYTES")
    gathered = parent._memo.gathered + grown
    checkpoints.remember(tree, parent, gathered=gathered)
    if gathered <= limit:
        return
    error = (
        f"InvalidState: The branches of this split have already returned {gathered:,} bytes, so their join "
        f"would be past MAX_STATE_BYTES ({limit:,}). Keep large values in a model or a file, and refer to them."
    )
    ahead = Run.objects.filter(parent=parent.pk, status="queued").exclude(phase__in=(JOIN, RETURN))
    moving = tree.select(ahead.filter(held_by=None))  # locked first, or a claim could take one in between
    doomed = ahead.exclude(held_by=None) | Run.objects.filter(pk__in=[run.pk for run in moving])
    failed = {"status": "failed", "error": error, "reason": f"Failed: {error}", "due": None, "held_by_id": None}
    tree.set_all(doomed, **failed, token=F("token") + 1)
    tree.set(parent, moving=parent.moving - len(moving))
