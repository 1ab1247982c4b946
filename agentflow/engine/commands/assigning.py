"""Changes who has a question: reassignments and claims. The caller holds the tree's lock."""

import time
from dataclasses import replace
from typing import Literal

from django.utils.translation import gettext as _

from agentflow.engine import db
from agentflow.engine.commands import answering
from agentflow.engine.state import reviews
from agentflow.engine.state.reviews import People
from agentflow.engine.tree.transaction import Tree
from agentflow.engine.waits import questions
from agentflow.errors import Conflict, InvalidAnswer, NotAllowed
from agentflow.models import PendingResponse, Run, audience

CLAIMED_FOR = 4 * 3600
Right = Literal["application", "operator", "assignee"]
"""By which a question is reassigned."""


def reassign(tree: Tree, run: Run, pending: PendingResponse, to: People, assignment: str | None, right: Right) -> None:
    answering.check_open(pending)
    if pending.audience == "application":
        raise Conflict("Only the application answers this question, so it cannot be handed to a person.")
    terms = pending._terms
    if assignment is not None and assignment != pending.assignment:
        is_a_repeat = (terms.handed, terms.handed_by) == ("reassigned", tree.username)
        if is_a_repeat and reviews.are_same(to, reviews.put_to(pending)):
            return
        if terms.handed == "reassigned":
            who = terms.handed_by or _("the application")
            raise Conflict(_("Meanwhile, %s reassigned this. Look at who has it now, and try again.") % who)
        raise Conflict(_("Meanwhile, this was passed on to others. Look at who has it now, and try again."))
    if right == "assignee":
        if not pending.delegate:
            raise NotAllowed(_("This review cannot be handed on by its assignees."))
        answering.check_answerer(pending, tree.by)
        if reviews.are_same(to, {"users": [str(tree.user_id)]}):
            raise InvalidAnswer({"to": [_("This is already with you. Name someone else, or claim it to keep it.")]})
    if right != "application":
        _check_guests(pending, to)
    questions.hand_over(tree, run, pending, to, replace(terms, handed="reassigned"))
    may_fill_later = tree.by is None and to["groups"]  # as with `assign`, code may name a group before it has members
    if not may_fill_later and not audience.count_able(pending, 1):  # raising rolls it back
        why = _(
            "Nobody whom you named could answer this. They are inactive or in an empty group, cannot see the run, "
            "have approved already, or may not because they started or edited it."
        )
        raise InvalidAnswer({"to": [why]})


def _check_guests(pending: PendingResponse, to: People) -> None:
    """Or one person could make up a quorum, or approve their own run, from other addresses of theirs."""
    added = set(to.get("guests", ())) - reviews.known_guests(pending)
    if added and reviews.keeps_people_apart(pending):
        message = _(
            "This review may need several approvals, or bars whoever started it, so only the application can add "
            "the guest %s. Name someone who has an account."
        )
        raise NotAllowed(message % min(added))


def claim(tree: Tree, run: Run, pending: PendingResponse) -> None:
    answering.check_answerer(pending, tree.by)
    if pending.is_blocked:
        raise Conflict(_("This cannot be claimed until a problem with its workflow is fixed."))
    if not pending.claimed_by:
        tree.log(run, "claimed", {"pending": pending.pk, "key": pending.key})
    questions.hold(pending, tree.by, time.time() + CLAIMED_FOR)
    questions.keep_from_format_1(tree, run)


def unclaim(tree: Tree, pending: PendingResponse) -> None:
    """The application may end anyone's claim."""
    holder = pending.claimed_by
    if holder and tree.by and holder != tree.by:
        row = PendingResponse.objects.filter(audience.addressed_to(tree.by, ever=True), pk=pending.pk)
        if not row.exists():
            raise NotAllowed(_("This question is not put to %s.") % tree.username)
        raise Conflict(_("%s has claimed this, and only they can let it go.") % holder.get_username())
    if holder:
        questions.hold(pending, None, None)
        data = {"pending": pending.pk, "key": pending.key, "holder": db.clean(holder.get_username())}
        tree.log(tree.get(pending.run_id), "unclaimed", data)
