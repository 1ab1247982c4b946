"""Records the visits that can be undone, and chooses which is next. Forks share their thread's lock, which is held."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any
from uuid import UUID

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.state.history import History
from agentflow.engine.tree.transaction import Tree
from agentflow.errors import Conflict
from agentflow.models import Run
from agentflow.models.effect import Effect, holders_of


def record(tree: Tree, visiting: Run, node: str, checkpoint: Any, *, in_doubt: bool = False) -> Effect:
    """Before an `atomic=False` attempt, and with any commit. `visiting` is the run as it was during the visit."""
    root, key = tree.root, visiting._visit_key
    if earlier := Effect.objects.filter(key=key, root=root.pk).first():
        checkpoint = earlier.checkpoint_id if in_doubt else checkpoint  # a service honours a key's first request
        Effect.objects.filter(pk=earlier.pk).delete()  # so that the new row's id puts it in order
    tree.set(root, options=replace(root._options, undoable=True).dumps())
    effect = Effect(root_id=root.pk, run_id=visiting.pk, key=key, scope=visiting.scope, node=node)
    effect.checkpoint_id, effect.in_doubt = checkpoint, in_doubt
    if in_doubt:
        effect.busy_until = time.time() + setting("LEASE")
    effect.save()
    return effect


def renew(pks: Collection[int]) -> None:
    """Says that these attempts are still alive. A cancelled run has no lease that could."""
    with db.writing():
        busy = Effect.objects.filter(pk__in=pks, busy_until__isnull=False)
        free = list(busy.select_for_update(skip_locked=True).values_list("pk", flat=True))
        busy.filter(pk__in=free).update(busy_until=time.time() + setting("LEASE"))


def settle(tree: Tree, pk: int) -> None:
    """The attempt has returned or timed out, so an undo that waits for it may start."""
    was_busy = Effect.objects.filter(pk=pk, busy_until__isnull=False).update(busy_until=None)
    if was_busy and tree.root.status == "queued" and tree.root._memo.undoing == pk:
        tree.set(tree.root, due=time.time())


def take_next(root: Run) -> Effect | None:
    """The newest that is this run's to undo. Those that another fork builds on are left to that fork."""
    held = Effect.objects.filter(root=root.pk, status="held").order_by("-id")
    before = root._memo.undoing  # so that no search passes again over the index entries of those that are done
    while effect := (held.filter(pk__lt=before) if before else held).first():
        if not holders_of(effect.key, root.pk).exists():
            break
        Effect.objects.filter(pk=effect.pk).update(status="left")
        before = effect.pk
    if effect:
        Effect.objects.filter(key=effect.key).update(status="undoing")
    return effect


def mark_undone(effect: Effect) -> None:
    Effect.objects.filter(key=effect.key).update(status="undone")


def leave_all(root: Run) -> bool:
    """Whether it held anything. An undo that was attempted may have acted, so its effect stays `undoing`."""
    current = root._memo.undoing
    if current and not (root.attempt or root.leased):
        Effect.objects.filter(key=Effect.objects.get(pk=current).key, status="undoing").update(status="left")
    return bool(Effect.objects.filter(root=root.pk, status="held").update(status="left"))


def inherit(fork: Tree, history: History) -> None:
    """A fork builds on every effect in its history, so none of them may have been undone."""
    found = Effect.objects.filter(root=history.root_id).order_by("id")
    inherited = [
        one for one in found if history.holds(one.run_id, one.checkpoint_id, attempted=one.node if one.in_doubt else "")
    ]
    for effect in inherited:
        if effect.status in ("undoing", "undone"):
            raise Conflict(
                f"The step {effect.path!r}, on which this checkpoint builds, "
                f"{'has' if effect.status == 'undone' else 'may have'} been undone. "
                f"Fork from before it, at checkpoint {_before(effect)}."
            )
        status = "kept" if effect.status == "kept" else "held"
        own = {"root_id": fork.root.pk, "status": status, "busy_until": None}
        fork.insert(Effect, {**vars(effect), **own})


def _before(effect: Effect) -> UUID | None:
    """Outside any branch, since a fork inside one takes the others as they stand."""
    run, before = effect.run, effect.checkpoint_id if effect.in_doubt else effect.checkpoint.parent_id
    while run.parent:
        run, before = run.parent, run.origin_id
    return before


def keep_for_good(pruned: Collection[UUID]) -> None:
    """What a completed run built on must stay in force, though its own rows go."""
    built_on = Effect.objects.filter(root__in=pruned, status="held").values("key")
    Effect.objects.filter(key__in=built_on, status__in=("held", "left")).exclude(root__in=pruned).update(status="kept")
