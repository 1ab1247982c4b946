"""Settles questions, by a person's answer or by their deadline. The caller holds the tree's lock."""

from dataclasses import replace
from typing import Any

from django.utils import timezone
from django.utils.translation import gettext as _

from agentflow.engine import db
from agentflow.engine.commands.answer_validation import vet
from agentflow.engine.state import drafts, reviews, visits
from agentflow.engine.state.visits import Visit, Way
from agentflow.engine.tree import checkpoints, notify, status
from agentflow.engine.tree.transaction import Tree
from agentflow.engine.waits import budgets, parking, questions, upgrade
from agentflow.errors import (
    AlreadyAnswered,
    Conflict,
    InvalidAnswer,
    InvalidState,
    MissingInput,
    NotAllowed,
    _Misfit,
    _suggest,
)
from agentflow.graph.annotations import append
from agentflow.graph.functions import evaluate, on_callers_values
from agentflow.graph.guest import Guest
from agentflow.graph.plain import dumps, dumps_exact, loads
from agentflow.graph.review import APPROVE, REJECT, Answer, Review
from agentflow.graph.secret import MASK, is_sealed, opened
from agentflow.graph.state import Delta
from agentflow.models import PendingResponse, Run, audience
from agentflow.models.decision import Decision
from agentflow.models.run import ENTER, MOVING

GATE = ""
"""The name of a gate's approval in a visit's memo. Those of `ctx.ask` are named by their keys."""


def answer(
    tree: Tree, run: Run, pending: PendingResponse, decision: str, changes: Any, comment: str
) -> PendingResponse:
    by, terms = tree.by, pending._terms
    check_answerer(pending, by)
    if not isinstance(decision, str) or decision not in terms.labels:
        raise InvalidAnswer({"decision": [f"{decision!r:.100} is not offered. {_suggest(decision, terms.labels)}"]})
    visit = upgrade.adopt_for_verb(tree, run)
    if run.status in MOVING:
        raise Conflict(_("A new version of the workflow has changed this question. Answer it when it is asked again."))
    review = _live_review(visit, terms.role)
    try:
        for name, plain in pending._plain_values().items():
            opened(name, plain)  # or its page showed the mask, and this would be decided blind
        own = vet(visit, review, terms, decision, changes)
        if decision == APPROVE and by is not None:
            if own and (reopened := _reopen(tree, visit, pending, review, own, comment)):
                return reopened
            if not own and pending.decisions.count() + 1 < terms.quorum:
                _record(tree, run, pending, decision, own, comment)
                if pending.claim_ends:
                    questions.hold(pending, None, None)
                return pending
        _settle(tree, visit, pending, "answered", _record(tree, run, pending, decision, own, comment), own)
    except _Misfit as error:
        raise Conflict(_("The run cannot go on as it stands. %s") % error) from None
    except (InvalidState, MissingInput) as error:
        raise InvalidAnswer({error.key if error.key in terms.edit else "__all__": [str(error)]}) from None
    return pending


def check_answerer(pending: PendingResponse, by: Any) -> None:
    row = PendingResponse.objects.filter(pk=pending.pk)
    is_open = pending.status == "open"
    if by is not None and not row.filter(audience.addressed_to(by, ever=not is_open)).exists():
        barred = not row.filter(audience.not_barred(by)).exists()
        message = _("%s cannot answer this question: it is not put to them.")
        if barred:
            message = _("%s cannot answer this question: whoever started, edited or forked the run may not answer it.")
        raise NotAllowed(message % by.get_username())
    check_open(pending)
    if by is not None and row.filter(audience.has_answered(by)).exists():
        raise AlreadyAnswered(_("%s has already approved this. It needs another person.") % by.get_username())
    if by is not None and (holder := pending.claimed_by) and holder != by:
        message = _("%s has claimed this. It is theirs until they answer or let go, or for four hours.")
        raise Conflict(message % holder.get_username())


def check_open(pending: PendingResponse) -> None:
    if pending.kind == "interrupt":
        raise Conflict("This is a pause, not a review. Continue it with runs.resume().")
    if pending.status == "open" or pending.closed_at is None:
        return
    moment = timezone.localtime(pending.closed_at) if timezone.is_aware(pending.closed_at) else pending.closed_at
    when = f"{moment:%Y-%m-%d %H:%M:%S %Z}".strip()
    if pending.status == "withdrawn":
        raise AlreadyAnswered(_("This question was withdrawn at %s, because its run or its values changed.") % when)
    facts = {"when": when, "what": repr(pending.outcome)}
    if pending.status == "expired":
        raise AlreadyAnswered(_("This question expired at %(when)s, with the decision %(what)s.") % facts)
    facts["who"] = pending.decisions.values_list("username", flat=True).last() or _("the application")
    raise AlreadyAnswered(_("This question was already answered %(what)s by %(who)s at %(when)s.") % facts)


def _live_review(visit: Visit, role: str) -> Review | None:
    """The review as the code has it now. One given to `ctx.ask` exists only as the question's stored terms."""
    review: Review | None = visit.plan.node(visit.run.node).review if role in ("node", "gate") else None
    return review


def _reopen(
    tree: Tree, visit: Visit, pending: PendingResponse, review: Review | None, own: dict[str, Any], comment: str
) -> PendingResponse | None:
    """After a change, asks again unless the changer can approve the new values alone."""
    terms, run = pending._terms, visit.run
    changes = {**terms.changes, **own}
    question = reviews.Question(pending.kind, pending.key, pending.title, pending.description)
    question.shown, question.terms = {**pending._plain_values(), **own}, terms
    changes_hands = False
    if review:
        state, shown = (visits.changed(visit, Delta(set=values)) for values in (changes, terms.changes))
        with on_callers_values("A function of the review"):
            question = reviews.compose(visit, review, pending.key, terms.role, state)
            before = reviews.assignees(evaluate(review.assign, visit.view(shown)))
        changes_hands = not reviews.are_same(question.assignees, before)
    is_beyond_them = changes_hands and not reviews.includes(question.assignees, tree.by)
    quorum = max(terms.quorum, question.terms.quorum)
    if quorum == 1 and not is_beyond_them:
        return None
    left = question.terms.escalations[-len(terms.escalations) :] if terms.escalations else []
    question.terms = replace(terms, quorum=quorum, changes=changes, labels=question.terms.labels, escalations=left)
    question.allow_starter = pending.allow_starter
    if changes_hands:
        question.terms = replace(question.terms, handed="", handed_by="", handed_at="")
    questions.close(tree, pending, "withdrawn", "changed")
    reopened = questions.ask_again(tree, run, question, pending, keep_assignees=not changes_hands)
    _record(tree, run, pending if is_beyond_them else reopened, APPROVE, own, comment)
    return reopened


def _record(
    tree: Tree, run: Run, pending: PendingResponse, decision: str, changes: dict[str, Any], comment: str
) -> Decision:
    tree.log(run, "answered", {"pending": pending.pk, "key": pending.key, "decision": decision})
    return Decision.objects.create(
        pending=pending,
        by_id=tree.user_id,
        is_guest=isinstance(tree.by, Guest),
        username=tree.username,
        decision=decision,
        comment=comment,
        changed=dumps_exact(changes),
        created_at=timezone.now(),
    )


def _settle(
    tree: Tree, visit: Visit, pending: PendingResponse, closed: str, made: Decision, own: dict[str, Any]
) -> None:
    run, plan, terms, decision = visit.run, visit.plan, pending._terms, made.decision
    questions.close(tree, pending, closed, decision)
    notify.answered(tree, pending)
    rejection = f"Rejected by {made.username or 'the application'}: {pending.title}"
    rejection = f"Nobody decided in time: {pending.title}" if closed == "expired" else rejection
    if terms.role == "budget":
        if decision == APPROVE:
            budgets.grant(tree, run)
            parking.unpark(tree, run)
        else:
            status.end(tree, run, "rejected", rejection)
        return
    changes = {} if decision == REJECT else {**terms.changes, **own}
    told = {name: MASK if is_sealed(plain) else plain for name, plain in changes.items()}  # it goes to a plain key
    given = Answer(decision, made.comment, loads(dumps(told)), made.username or None, made.created_at)
    writer = visit.writer()
    for name, plain in changes.items():
        writer.put(name, plain)
    if terms.into:
        writer.update({terms.into: [given] if plan.codec.key(terms.into).reducer is append else given})
    delta, node = writer.finish(), plan.node(run.node)
    if decision == APPROVE and (node.kind != "review" or terms.role == "ask"):
        name = pending.key if terms.role == "ask" else GATE
        approvals = {**run._memo.approvals, name: {"guards": terms.guards, "answer": given}}
        checkpoints.remember(tree, run, approvals=approvals)
        checkpoints.write_within_visit(tree, visit, "review", delta, answered=name)
        parking.unpark(tree, run)
        return
    state, review = visits.changed(visit, delta), _live_review(visit, terms.role)
    target = {**terms.routes, **(plan.routes(review) if review else {})}.get(decision)
    if decision == APPROVE:
        delta.guards = terms.guards
        way = visits.out_of_or_later(plan, node.name, state)
    else:
        way = visits.into(plan.current_name(target)) if target else Way(ENTER, node.name, (), (ENTER, node.name))
    checkpoints.write(tree, visit, drafts.draft(visit, "review", node.name, delta, state, way))
    if decision == APPROVE or target:
        parking.unpark(tree, run)
    else:
        status.end(tree, run, "rejected", rejection)


def expire(tree: Tree, visit: Visit, pending: PendingResponse) -> None:
    """Follows `on_deadline`: escalates, or decides."""
    terms = pending._terms
    if terms.escalations:
        to, terms.handed = terms.escalations.pop(0), "escalated"
        questions.move_deadline(pending, timezone.now(), to["deadline"])
        questions.hand_over(tree, visit.run, pending, to, terms)
        return
    decision, comment = terms.on_deadline, "The deadline passed."
    try:
        if decision != REJECT and terms.changes:
            raise InvalidAnswer({"__all__": ["One person had changed it, and nobody seconded that."]})
        vet(visit, _live_review(visit, terms.role), terms, decision, None)
    except InvalidAnswer as error:
        decision, comment = REJECT, db.clean(f"The deadline passed, and it could not go on. {error}")
    _settle(tree, visit, pending, "expired", _record(tree, visit.run, pending, decision, {}, comment), {})
