"""The pages of a reviewer who has no account, and holds a signed link."""

from collections.abc import Callable
from functools import wraps
from typing import Any
from urllib.parse import urlencode
from uuid import uuid4

from django.contrib.auth.models import AnonymousUser
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.http.response import HttpResponseBase
from django.shortcuts import redirect, render
from django.utils.translation import gettext as _
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.debug import sensitive_variables
from django.views.decorators.http import require_http_methods, require_safe

from agentflow import access, reviews
from agentflow.errors import Conflict, NotAllowed
from agentflow.inbox import answering, downloads, frame, posting, sites, unsent
from agentflow.inbox.showing import Shower, public
from agentflow.models.links import Invitation


def _for_guests(view: Callable[..., HttpResponseBase]) -> Callable[..., HttpResponseBase]:
    """Passes the view the invitation that the link's key signs, and keeps the key from going further."""

    @wraps(view)
    @sensitive_variables()
    def guarded(request: HttpRequest, pk: str, **arguments: Any) -> HttpResponseBase:
        request.user = AnonymousUser()  # whoever is signed in on this browser lends the guest nothing
        try:
            if invitation := access.invitation(pk, request.GET.get("key", "").strip()):
                response = view(request, invitation, **arguments)
            else:
                text = _("Check that you copied the whole link from the email, or ask its sender for a new one.")
                response = _note(request, _("This link does not work"), text, status=404, typed=unsent.typed(request))
        finally:
            _forget_key(request)
        response["Referrer-Policy"], response["X-Robots-Tag"] = "no-referrer", "noindex, nofollow"
        return response

    guarded.login_required = False  # type: ignore[attr-defined]  # for LoginRequiredMiddleware
    # No cookie grants anything here, so there is nothing to forge. Django's check would also refuse the
    # `Origin: null` that browsers send under no-referrer.
    return never_cache(csrf_exempt(guarded))


def _forget_key(request: HttpRequest) -> None:
    """Django's log records and error mails carry the request."""
    request.GET, request.META["QUERY_STRING"] = QueryDict(), ""
    for name in {"RAW_URI", "REQUEST_URI"} & request.META.keys():
        request.META[name] = request.META[name].partition("?")[0]


@_for_guests
@posting.once
@require_http_methods(["GET", "HEAD", "POST"])
def review(request: HttpRequest, invitation: Invitation) -> HttpResponse:
    pending, guest, is_post = invitation.pending, invitation.guest, request.method == "POST"
    forms = answering.AnswerForms(request, pending)
    if is_post and invitation.is_live:
        try:
            if forms.send(guest):
                return redirect(request.get_full_path())
        except (Conflict, NotAllowed):  # their messages name colleagues
            forms.comment.add_error(None, _("This cannot be answered just now. Please try again later."))
            invitation = access.invitation(str(pending.pk), request.GET["key"].strip()) or invitation
            pending = invitation.pending
    if made := answering.standing_answer(pending, guest):
        text = answering.confirmation(pending, made, is_another=is_post)
        return _note(request, _("Your answer is recorded"), text, typed=unsent.typed(request))
    if not invitation.is_live:
        return _closed(request, typed=forms.typed(is_blind=True))
    may_answer = reviews.waiting_for(guest).filter(pk=pending.pk).exists()
    signed = urlencode({"key": request.GET["key"]})
    vars(request)["agentflow_file_url"] = lambda id: f"{sites.link('agentflow:guest-file', pending.pk, id)}?{signed}"
    shower = Shower(request, pending.run, downloads.links(request, pending), reads_secrets=lambda: True)
    values = pending._plain_values()
    context = forms.context(may_answer=may_answer) | {
        "title": pending.title,
        "description": pending.description,
        "due_at": pending.due_at,
        "address": guest.email,
        "rows": shower.rows(values, [name for name in public(values) if not may_answer or name not in forms.readable]),
        "is_cut": shower.is_cut,
        "is_refused": is_post,
        "drawn": uuid4(),
    }
    return _page(request, "agentflow/guest.html", context, 409 if is_post and not may_answer else 200)


@_for_guests
@require_safe
def file(request: HttpRequest, invitation: Invitation, id: str) -> HttpResponseBase:
    if not invitation.is_live:
        return _closed(request)
    try:
        return downloads.of_question(invitation.pending, id)
    except Http404:  # the host's own page for it would lack our headers
        return _note(request, _("This file is not here"), _("Go back to the review, and load it again."), status=404)


def _closed(request: HttpRequest, **more: Any) -> HttpResponse:
    title = _("Your answer was not recorded") if request.method == "POST" else _("This review is closed")
    text = _("It no longer waits for your answer. If you are needed again, you will get a new link.")
    return _note(request, title, text, status=410, **more)


def _note(request: HttpRequest, title: str, text: str, status: int = 200, **more: Any) -> HttpResponse:
    return _page(request, "agentflow/guest_note.html", {"title": title, "text": text, **more}, status)


def _page(request: HttpRequest, template: str, context: dict[str, Any], status: int) -> HttpResponse:
    """Rendered at once, while the request has its key. The messages belong to the browser's session."""
    return render(request, template, {"af_base": frame.TEMPLATE, "messages": [], **context}, status=status)
