"""Undoes one visit. The top-level run does it for its whole tree, each in a visit of its own."""

import time
from dataclasses import replace
from decimal import Decimal
from typing import Any

from agentflow.engine.execution import failure
from agentflow.engine.execution.admission import when_admitted
from agentflow.engine.execution.attempt import Attempt
from agentflow.engine.execution.lease import Lease, go_to_its_queue
from agentflow.engine.state import compatibility, drafts
from agentflow.engine.state.drafts import Draft
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints, effects, status
from agentflow.engine.tree.transaction import fenced
from agentflow.errors import InvalidGraph
from agentflow.graph.context import Pause, Undoing
from agentflow.graph.nodes import Node
from agentflow.graph.state import Delta
from agentflow.models.effect import Effect


def undo(top: Visit, lease: Lease) -> Visit:
    effect = Effect.objects.get(pk=top.run._memo.undoing or 0)
    if effect.busy_until and effect.busy_until > time.time():
        with fenced(top.run) as (tree, run):
            effect.refresh_from_db()
            status.wake(tree, run, due=effect.busy_until, reason="Waiting for its last attempt to end")
        return top.on(run)
    then, node = compatibility.undo_of(top.run, effect)
    go_to_its_queue(top.run, node, lease)
    lease.watch.timeout = then.plan.timeout_of(node)
    moved = when_admitted(then, node, lease, lambda then: _Undo(top.on(then.run), then, node, effect, lease).run())
    return top.on(moved.run) if moved.frame is then.frame else moved


class _Undo(Attempt):
    """It reads the state of the visit that it reverses, and adds its checkpoint to the top-level run's head."""

    def __init__(self, top: Visit, then: Visit, node: Node, effect: Effect, lease: Lease) -> None:
        super().__init__(then, replace(node, action=node.undo, undo=None), lease, Decimal(0))
        self._top, self._undone = top, effect
        self._ctx.path, self._ctx.undoing = effect.path, Undoing(effect.key, effect.in_doubt)

    def _draft(self, update: Any) -> Draft:
        """What it returns is dropped: it has acted by now, so refusing a stray value would help nobody."""
        top, figures = self._top, {**self._figures(), "version": self._top.frame.version}
        made = drafts.draft(top, "undo", self._node.name, Delta(), top.frame.state, None, **figures)
        return replace(made, row={**made.row, "path": self._undone.path, "following": "[]"})

    def _commit(self, checkpoint: Draft) -> Visit:
        with fenced(self._top.run) as (tree, run):
            self.journal.write(tree, run)
            moved = checkpoints.write(tree, self._top.on(run), checkpoint)
            effects.mark_undone(self._undone)
            status.go_on_undoing(tree)
        return moved

    def _pause(self, pause: Pause) -> Visit:
        error = InvalidGraph("An undo cannot ask or pause. Raise an error instead, and retry the run when it is ready.")
        return self._visit.on(failure.stop(self._visit.run, error, self.journal))
