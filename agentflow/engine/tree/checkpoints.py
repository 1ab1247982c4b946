"""Adds checkpoints to a locked run, and changes its memo."""

from dataclasses import replace
from typing import Any

from agentflow.engine.state.drafts import Draft, draft
from agentflow.engine.state.visits import Visit, changed, timer_after
from agentflow.engine.tree.transaction import Tree
from agentflow.graph.state import Delta
from agentflow.models import Checkpoint, Run


def write(tree: Tree, visit: Visit, checkpoint: Draft) -> Visit:
    """Adds the checkpoint to a run that the tree has locked."""
    tree.insert(Checkpoint, {**checkpoint.row, "seq": tree.next_seq() if checkpoint.is_event else None})
    tree.set(visit.run, **checkpoint.fields)
    return replace(visit, frame=checkpoint.frame)


def remember(tree: Tree, run: Run, **notes: Any) -> None:
    """Changes fields of the visit's memo."""
    tree.set(run, memo=replace(run._memo, **notes).dumps())


def write_within_visit(tree: Tree, visit: Visit, kind: str, delta: Delta, *, answered: str | None = None) -> Visit:
    """Changes the state under a visit that goes on. Approvals of the old values, but for `answered`, are void."""
    run = visit.run
    standing = {
        name: approval
        for name, approval in run._memo.approvals.items()
        if name == answered or set(approval["guards"]).isdisjoint(delta.keys)
    }
    remember(tree, run, approvals=standing, until=timer_after(visit, delta.keys))
    node = run.node if kind == "review" else ""
    return write(tree, visit, draft(visit, kind, node, delta, changed(visit, delta), None))
