"""The page for a form that could not be taken. It shows nothing but what was posted, since anyone may get it."""

import re
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.cache import add_never_cache_headers
from django.utils.translation import gettext_lazy as _

from agentflow.display import words
from agentflow.graph.secret import MASK
from agentflow.inbox import sites

_DRAWN, _TOKEN = "drawn", "csrfmiddlewaretoken"
_STATE, _CONCEALED = "value-", "concealed-"
_LABELS = {
    "comment": _("Comment"),
    "people": _("People"),
    "guests": _("Guests"),
    "thread": _("Thread"),
    "match": _("For"),
    "budget": _("New budget"),
}
_TITLES = {"done": _("This was already recorded"), "unknown": _("This may have been recorded")}


def drawn(request: HttpRequest) -> str:
    """Tells one drawing of a form from the next. Django masks its CSRF token afresh for each response."""
    return request.POST.get(_DRAWN) or request.POST.get(_TOKEN, "")


def posted(request: HttpRequest) -> list[tuple[str, str]]:
    return [(name, text) for name, texts in request.POST.lists() if name not in (_DRAWN, _TOKEN) for text in texts]


def uploads(request: HttpRequest) -> list[tuple[str, Any]]:
    return [(name, upload) for name in request.FILES for upload in request.FILES.getlist(name)]


def typed(request: HttpRequest) -> list[tuple[Any, str]]:
    filled = [(name, text) for name, text in posted(request) if text.strip() and _label(name)]
    return [(_label(name), MASK if _concealed_as(request, name) else text) for name, text in filled]


def concealment(field: forms.BoundField) -> str:
    """Either "password", "secret" or nothing. A form posts it beside the field, since this page knows no forms."""
    if isinstance(field.field.widget, forms.PasswordInput):
        return "password"
    return "secret" if getattr(field.field, "is_secret", False) else ""


def _concealed_as(request: HttpRequest, name: str) -> str:
    whole = re.sub(r"_\d+$", "", name)  # a MultiWidget numbers its parts
    return request.POST.get(_CONCEALED + name) or request.POST.get(_CONCEALED + whole, "")


def page(request: HttpRequest, why: str, login_url: str = "") -> HttpResponse:
    """`why` is "signed_out", "new_session" or "no_access"; or, of an earlier sending, "done" or "unknown"."""
    passwords = [name for name, text in posted(request) if text and _concealed_as(request, name) == "password"]
    context = {
        "af_base": "agentflow/standalone.html",
        "messages": [],
        "title": _TITLES.get(why, _("Nothing was recorded")),
        "why": why,
        "about": request.POST.get("about", ""),
        "may_send": why not in _TITLES,
        "account": request.user.get_username(),
        "login_url": login_url,
        "here": request.get_full_path(),
        "home": sites.link("agentflow:inbox"),
        "fields": [(_DRAWN, drawn(request)), *(one for one in posted(request) if one[0] not in passwords)],
        "passwords": [(name, _label(name)) for name in passwords],
        "typed": [*_decision(request), *typed(request)],
        "uploads": [(name, upload.name) for name, upload in uploads(request)],
    }
    response = render(request, "agentflow/unsent.html", context, status=409 if why in _TITLES else 403)
    add_never_cache_headers(response)
    return response


def _decision(request: HttpRequest) -> list[tuple[Any, Any]]:
    """Whoever sends it again must see which way it goes. The review's own labels were not posted."""
    name, usual = request.POST.get("decision"), {"approve": _("Approve"), "reject": _("Reject")}
    return [(_("Your decision"), usual.get(name) or words.label(name))] if name else []


def _label(name: str) -> Any:
    """None for what nobody typed: ids, seals, buttons and files' tick boxes."""
    if name.startswith(_STATE) and not name.endswith(("-kept", "-remove")):
        return words.label(name.removeprefix(_STATE))
    return _LABELS.get(name)
