"""The page on which several reviews are read, and approved or rejected at once."""

import logging
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import prefetch_related_objects
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext
from django.views.decorators.http import require_http_methods

from agentflow import access, reviews
from agentflow.display import words
from agentflow.errors import AgentflowError, InvalidAnswer
from agentflow.inbox import answering, changes, downloads, frame, listing, question, repeats, review
from agentflow.inbox.forms import CommentForm
from agentflow.inbox.showing import Shower, preloaded
from agentflow.models import PendingResponse
from agentflow.streaming.stream import without_atomic_requests

MOST = listing.PAGE_SIZE
logger = logging.getLogger("agentflow")


class Result(NamedTuple):
    pending: PendingResponse | None
    text: str
    verdict: dict[str, str] | None = None
    """None for a refusal."""
    title: str = ""


# One transaction for the request would hold every run's lock to its end, and lose every answer with one.
@without_atomic_requests
@frame.for_users
@require_http_methods(["GET", "HEAD", "POST"])
def together(request: HttpRequest) -> HttpResponse:
    is_post = request.method == "POST"
    listed, decision = _ids(request.GET.getlist("id")), request.POST.get("decision")
    ticked = _ids(request.POST.getlist("id")) if is_post else listed
    comment = CommentForm(request.POST if is_post else None)
    if max(len(listed), len(ticked)) > MOST:
        too_many = _("Choose at most %d reviews at a time. Nothing was decided.") % MOST
        return _page(request, [], [], comment, too_many, status=400)
    if not is_post:
        return _page(request, listed, ticked, comment, "")
    if not ticked or decision not in ("approve", "reject"):
        return _page(request, listed, ticked, comment, _("Tick at least one review, then approve or reject."))
    if not comment.is_valid():
        return _page(request, listed, ticked, comment, _("Nothing was decided. Please correct the comment."))
    found, text = _own(request.user, ticked), comment.cleaned_data["comment"]
    results = _titled(request.user, [_answer(request, found.get(pk), decision, text) for pk in ticked])
    refused = [one for one in results if one.verdict is None]
    summary = ngettext(
        "%(done)d of %(all)d answer is recorded", "%(done)d of %(all)d answers are recorded", len(ticked)
    )
    context = {
        "title": summary % {"done": len(results) - len(refused), "all": len(results)},
        "refused": refused,
        "recorded": [one for one in results if one.verdict],
        "typed": [(_("Comment"), text)] if refused and text else [],
        "query": listing.query(request),
    }
    page = frame.render(request, "agentflow/together_result.html", context)
    vars(page)["has_acted"] = len(refused) < len(results)
    return page


def _titled(user: Any, results: list[Result]) -> list[Result]:
    titles = changes.headlines([one.pending for one in results if one.pending], access.own_responses(user))
    return [one._replace(title=titles[one.pending.pk]) if one.pending else one for one in results]


def _ids(texts: list[str]) -> list[UUID]:
    found = []
    for text in texts:
        with suppress(ValueError):
            found.append(UUID(text.strip()))
    return list(dict.fromkeys(found))


def _own(user: Any, ids: list[UUID]) -> dict[UUID, PendingResponse]:
    return access.own_responses(user).select_related("run", "root", "claimant").in_bulk(ids)


def _page(
    request: HttpRequest, listed: list[UUID], ticked: list[UUID], comment: CommentForm, error: str, status: int = 200
) -> HttpResponse:
    user = request.user
    found = _own(user, listed)
    able = set(access.waiting(user).filter(pk__in=found, bulk=True).values_list("pk", flat=True))
    shown = [found[pk] for pk in listed if pk in able]
    prefetch_related_objects(shown, "decisions")
    forked, undone = repeats.describe_each(shown, access.own_responses(user)), answering.undone_by_rejecting(shown)
    load, titles = preloaded(shown), changes.headlines(shown, access.own_responses(user))
    showers = [
        Shower(request, one.run, downloads.links(request, one), reads_secrets=lambda: True, load=load) for one in shown
    ]
    items = [
        {
            "pending": pending,
            "title": titles[pending.pk],
            "workflow": words.label(pending.graph),
            "is_ticked": pending.pk in ticked,
            "rows": shower.rows(pending._plain_values()),
            "approvals": len(pending.decisions.all()),
            "quorum": pending._terms.quorum,
            "repeat": forked.get(pending.pk),
            "undoes": undone[pending.pk],
            "labels": question.terms_of(pending).labels,
        }
        for pending, shower in zip(shown, showers, strict=True)
    ]
    context = {
        "title": _("Decide together"),
        "error": error,
        "items": items,
        "refused": _titled(user, _refusals(user, [found.get(pk) for pk in listed if pk not in able])),
        "comment": comment,
        "typed": [(_("Comment"), text)] if not items and (text := request.POST.get("comment")) else [],
        "is_cut": any(shower.is_cut for shower in showers),
        "query": listing.query(request),
    }
    return frame.render(request, "agentflow/together.html", context, status)


def _answer(request: HttpRequest, pending: PendingResponse | None, decision: str, comment: str) -> Result:
    user = request.user
    if pending is None or not pending.bulk:
        return _refusals(user, [pending])[0]
    try:
        blanks = answering.left_blank(request, pending) if decision == "approve" else {}
        recorded = reviews.answer(pending, decision, by=user, changes=blanks, comment=comment)
    except InvalidAnswer as error:
        labelled = {key if key == "__all__" else words.label(key): reasons for key, reasons in error.fields.items()}
        return Result(pending, str(InvalidAnswer(labelled)))
    except AgentflowError as error:
        pending.refresh_from_db()
        if made := answering.standing_answer(pending, user):
            verdict = question.verdict(pending._terms, made.decision) if made.decision == decision else None
            return Result(pending, answering.already_said(pending, made), verdict)
        can_answer = access.waiting(user).filter(pk=pending.pk).exists()
        return Result(pending, str(error) if can_answer else review.why_not(user, [pending])[pending.pk])
    except Exception:  # an error page would hide which of the others were recorded
        logger.exception("Answering the question %s failed.", pending.pk)
        return Result(pending, _("Something went wrong. Open it to see where it stands."))
    text = _("This still needs another person.") if recorded.status == "open" else ""
    return Result(recorded, text, question.verdict(pending._terms, decision))


def _refusals(user: Any, questions: list[PendingResponse | None]) -> list[Result]:
    why = review.why_not(user, [pending for pending in questions if pending and pending.bulk])
    alone, gone = _("This must be decided on its own page."), _("It no longer exists, or it was not put to you.")
    return [Result(pending, why.get(pending.pk, alone) if pending else gone) for pending in questions]
