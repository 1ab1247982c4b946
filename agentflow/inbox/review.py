"""The page on which a user claims and answers a question."""

from datetime import datetime
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db.models import QuerySet, prefetch_related_objects
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.translation import gettext as _
from django.views.decorators.http import require_http_methods

from agentflow import access, reviews
from agentflow.display.values import moment
from agentflow.errors import Conflict, NotAllowed
from agentflow.inbox import answering, changes, frame, listing, question
from agentflow.models import PendingResponse, Run, audience
from agentflow.models.run import UNDO


@frame.for_users
@require_http_methods(["GET", "HEAD", "POST"])
def review(request: HttpRequest, pk: UUID) -> HttpResponse:
    visible = access.own_responses(request.user).select_related("run", "root", "claimant")
    pending = get_object_or_404(visible, pk=pk)
    forms = answering.AnswerForms(request, pending)
    if request.method != "POST":
        return _page(request, pending, forms)
    if "claim" in request.POST:
        return _claim(request, pending, forms)
    try:
        if recorded := forms.send(request.user):
            return _onwards(request, recorded, pending.root)
    except (Conflict, NotAllowed) as error:
        forms.comment.add_error(None, str(error))
    pending.refresh_from_db()
    if made := answering.standing_answer(pending, request.user):
        return _page(request, pending, forms, closing="", hindrance=answering.already_said(pending, made))
    return _page(request, pending, forms, is_refused=True, refusal=_("Your answer was not recorded."))


def _page(request: HttpRequest, pending: PendingResponse, forms: answering.AnswerForms, **said: Any) -> HttpResponse:
    user, query = request.user, listing.query(request)
    may_answer = access.waiting(user).filter(pk=pending.pk).exists()
    following = listing.next_after(request, pending)
    context = question.describe(request, pending, access.own_responses(user), forms.readable if may_answer else [])
    context |= forms.context(may_answer=may_answer) | {
        "hindrance": "" if may_answer else _hindrances(user, [pending])[pending.pk],
        "is_mine": pending.claimed_by == user,
        "undoes": answering.undone_by_rejecting([pending])[pending.pk] if may_answer else [],
        "reject_text": question.button_text(question.terms_of(pending), "reject"),
        "next_url": reverse("agentflow:review", args=[following]) + query if following else "",
        "query": query,
        "is_decided": not may_answer and access.decided(user).filter(pk=pending.pk).exists(),
    }
    status = 409 if request.method == "POST" and not may_answer else 200
    return frame.render(request, "agentflow/review.html", context | said, status)


def _claim(request: HttpRequest, pending: PendingResponse, forms: answering.AnswerForms) -> HttpResponse:
    """Its buttons send the answer's form, so that nothing typed there is lost."""
    is_taking = request.POST["claim"] == "take"
    try:
        (reviews.claim if is_taking else reviews.unclaim)(pending, by=request.user)
    except (Conflict, NotAllowed) as error:
        forms.comment.is_valid()
        forms.comment.add_error(None, str(error))
        pending.refresh_from_db()
        refusal = _("You could not claim this.") if is_taking else _("You had no claim to let go of.")
        return _page(request, pending, forms, is_refused=True, refusal=refusal)
    if not forms.is_touched():
        return redirect(request.get_full_path())
    pending.refresh_from_db()
    return _page(request, pending, forms)


def _onwards(request: HttpRequest, recorded: PendingResponse, root: Run) -> HttpResponse:
    if recorded.status == "open":
        text = _("Your approval is recorded. This still needs another person: %(title)s")
    elif root._options.undoable and Run.objects.filter(pk=root.pk, phase=UNDO).exists():
        text = _("%(outcome)s, and its earlier steps are being undone: %(title)s")
    elif recorded.outcome in ("approve", "reject"):
        text = _("%(outcome)s: %(title)s")
    else:  # its label is an order, such as "Request changes"
        text = _("You chose “%(outcome)s”: %(title)s")
    title = changes.headlines([recorded], access.own_responses(request.user))[recorded.pk]
    facts = {"title": title, "outcome": question.outcome(recorded)["text"]}
    messages.success(request, text % facts, fail_silently=True)
    if shortage := question.shortage(recorded):
        messages.warning(request, shortage, fail_silently=True)
    following = listing.next_after(request, recorded)
    url = reverse("agentflow:review", args=[following]) if following else reverse("agentflow:inbox")
    return redirect(url + listing.query(request))


def why_not(user: Any, questions: list[PendingResponse]) -> dict[UUID, str]:
    """What keeps a user from answering each of these, which were put to them."""
    prefetch_related_objects(questions, "decisions")
    hindrances = _hindrances(user, questions)
    return {one.pk: question.closing(one, list(one.decisions.all())) or hindrances[one.pk] for one in questions}


def _hindrances(user: Any, questions: list[PendingResponse]) -> dict[UUID, str]:
    def those(rows: QuerySet[PendingResponse]) -> set[UUID]:
        return set(
            rows.filter(pk__in=[one.pk for one in questions if one.status == "open"]).values_list("pk", flat=True)
        )

    approved = those(PendingResponse.objects.filter(audience.has_answered(user)))
    allowed, taken = those(PendingResponse.objects.filter(audience.not_barred(user))), those(access.taken(user))
    return {
        one.pk: _hindrance(
            one, has_approved=one.pk in approved, is_barred=one.pk not in allowed, is_taken=one.pk in taken
        )
        for one in questions
    }


def _hindrance(pending: PendingResponse, *, has_approved: bool, is_barred: bool, is_taken: bool) -> str:
    if pending.status != "open":
        return ""
    if has_approved:
        return _("You have approved this. It still needs another person.")
    if pending.is_blocked:
        return _("This cannot be answered until a problem with its workflow is fixed. Nothing has been lost.")
    if is_barred:
        return _("You have edited this run, so someone else must decide.")
    holder, until = pending.claimed_by, pending.claimed_until
    if holder and until and is_taken:
        text = _("%(who)s has claimed this. It comes back to you on %(when)s if they have not answered by then.")
        return text % {"who": holder.get_username(), "when": moment(until)}
    terms = pending._terms
    if not terms.handed:
        return _("This is no longer put to you.")
    facts = {"who": terms.handed_by or _("the application"), "when": moment(datetime.fromisoformat(terms.handed_at))}
    if terms.handed == "escalated":
        return _("Nobody decided in time, so on %(when)s this was passed on to someone else.") % facts
    return _("On %(when)s, %(who)s handed this to someone else.") % facts
