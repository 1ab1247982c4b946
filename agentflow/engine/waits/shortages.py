"""Counts a question's people whenever they change, so that no question waits unseen in nobody's inbox."""

import logging
from collections.abc import Iterator
from typing import Any

from django.db import transaction
from django.db.models import Count

from agentflow.conf import setting
from agentflow.engine.tree.transaction import Tree
from agentflow.graph import host
from agentflow.models import PendingResponse, shortage
from agentflow.models.base import alias
from agentflow.models.shortage import Shortage

logger = logging.getLogger("agentflow")


def count(pending: PendingResponse) -> Shortage:
    """An error in the host's VISIBLE_RUNS costs the warning, and never the run."""
    if pending.audience == "application" or not setting("VISIBLE_RUNS"):
        return shortage.of(pending)
    try:
        with transaction.atomic(using=alias()):
            found: Shortage = host.call_as("VISIBLE_RUNS", shortage.of, pending)
            return found
    except Exception as error:
        logger.warning("Could not count who can answer question %s (%s).", pending.pk, type(error).__name__)
        return ""


def mark(pending: PendingResponse, short: Shortage) -> None:
    if short:
        logger.warning("Question %s of run %s has too few people who can answer it.", pending.pk, pending.root_id)
    if pending.was_short != bool(short):
        pending.was_short = bool(short)
        pending.save(update_fields=["was_short"])


def after_barring(tree: Tree) -> Iterator[tuple[PendingResponse, Shortage]]:
    """The tree's open questions that bar its editors, and that are short for the first time."""
    tree.flush()
    strict = PendingResponse.objects.filter(root=tree.root.pk, status="open", allow_starter=False, was_short=False)
    counted: dict[Any, Shortage] = {}
    for pending in strict.defer("shown", "description").annotate(answers=Count("decisions")).order_by("pk"):
        # A map asks thousands of questions of the same people.
        is_as_asked = pending.assigned and not (pending.answers or pending._terms.handed)
        people = (pending.assigned, pending._terms.quorum) if is_as_asked else pending.pk
        if people not in counted:
            counted[people] = count(pending)
        if counted[people]:
            yield pending, counted[people]
