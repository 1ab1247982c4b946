"""Stores messages, and finds the one that a Wait takes. Sending and taking both hold the thread's lock."""

import hashlib
import json
from typing import Any

from django.db.models import Model

from agentflow.conf import setting
from agentflow.engine.state.history import History
from agentflow.engine.tree.transaction import Tree
from agentflow.engine.waits import parking
from agentflow.errors import Conflict
from agentflow.graph.plan import Plan
from agentflow.models import Run
from agentflow.models.message import Delivery, Message
from agentflow.models.planner import spelled_out


def as_text(match: Any) -> str:
    return str(match.pk if isinstance(match, Model) else match).strip()


def slots(top: Plan, path: str, match: str) -> list[str]:
    """What a message and the run that waits for it have in common: today's first, then those under former names."""
    return [hashlib.sha256(json.dumps([one, match]).encode()).hexdigest() for one in top.spellings(path)]


def family_of(root: Run) -> Run:
    """The started run that this is, or is a fork of."""
    while root.fork_label != "a" and root.ancestor:
        root = root.ancestor
    return root


def deliver(tree: Tree, message: Message, among: list[str]) -> None:
    """Gives a top-level run the message, and wakes the first of its runs that waits for one of these slots."""
    root = tree.root
    if root.unread >= (limit := setting("MAX_MESSAGES")):
        raise Conflict(f"Run {root.pk} has MAX_MESSAGES ({limit:,}) unread. Send this one when it has taken some.")
    tree.insert(Delivery, vars(Delivery(message_id=message.pk, root_id=root.pk, slot=message.slot)))
    tree.set(root, unread=root.unread + 1)
    listening = Run.objects.filter(root=root.pk, wait__in=spelled_out([Run.Wait.MESSAGE]), wait_key__in=among)
    while found := tree.select(listening.filter(status="waiting").order_by("id")[:1]):
        parking.unpark(tree, found[0])
        if not found[0].pausing:  # or else it will pause, and take nothing yet
            break


def oldest_unread(run: Run, among: list[str]) -> Delivery | None:
    unread = Delivery.objects.filter(root=run.root_id, slot__in=among, checkpoint=None)
    return unread.select_related("message").order_by("message_id").first()


def take(tree: Tree, run: Run, delivery: Delivery, checkpoint: Any) -> bool:
    """False if another branch was quicker."""
    if not Delivery.objects.filter(pk=delivery.pk, checkpoint=None).update(run=run.pk, checkpoint=checkpoint):
        return False
    tree.set(tree.root, unread=tree.root.unread - 1)
    return True


def inherit(fork: Tree, source: Run, history: History) -> None:
    """A fork gets all of its family's messages, and has taken those that its history took."""
    taken = {
        one.message_id: {"run_id": one.run_id, "checkpoint_id": one.checkpoint_id}
        for one in Delivery.objects.filter(root=history.root_id)
        if one.run_id and one.checkpoint_id and history.holds(one.run_id, one.checkpoint_id)
    }
    sent = list(Message.objects.filter(family=family_of(source)).values_list("pk", "slot"))
    for pk, slot in sent:
        fork.insert(Delivery, vars(Delivery(message_id=pk, root_id=fork.root.pk, slot=slot, **taken.get(pk, {}))))
    fork.set(fork.root, unread=len(sent) - len(taken))
