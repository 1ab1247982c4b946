"""The inbox's own frame and front door, which need nothing from the admin."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any
from urllib.parse import unquote, urlsplit

from django.conf import global_settings, settings
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import resolve_url
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, Resolver404, get_script_prefix, resolve
from django.utils.translation import get_language
from django.utils.translation import gettext as _
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_protect

from agentflow.inbox import posting, sites

TEMPLATE = "agentflow/standalone.html"


def render(request: HttpRequest, template: str, context: dict[str, Any], status: int = 200) -> HttpResponse:
    site = sites.site_for(request)
    admin = site.name if site and site.has_permission(request) else ""
    frame = {
        "af_base": TEMPLATE,
        "request": request,
        "inbox_url": sites.link("agentflow:inbox"),
        "username": request.user.get_username(),
        "admin_url": admin and sites.link(f"{admin}:index"),
        "logout_url": sites.link("logout") or (admin and sites.link(f"{admin}:logout")),
    }
    return TemplateResponse(request, template, frame | context, status=status)


def for_users(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Admits any active user. The view shows them only what is theirs."""

    @wraps(view)
    def guarded(request: HttpRequest, **arguments: Any) -> HttpResponse:
        if not request.user.is_authenticated:
            return _to_login(request)
        if not request.user.is_active:
            raise PermissionDenied
        try:
            return view(request, **arguments)
        except Http404:  # links are posted in channels and forwarded, and opened under another account
            if request.method == "POST":
                raise
            return render(request, "agentflow/missing.html", {"title": _("This is not in your inbox")}, status=404)

    page = never_cache(csrf_protect(guarded))
    return posting.guarded(page, lambda request: request.user.is_active, lambda request: _to_login(request).url)


def _to_login(request: HttpRequest) -> HttpResponseRedirect:
    return redirect_to_login(request.get_full_path(), _login_url(request))


def _login_url(request: HttpRequest) -> str | None:
    """The admin's login where LOGIN_URL leads nowhere. None stands for LOGIN_URL."""
    site = None if _has_own_login() else sites.site_for(request)
    return sites.link(f"{site.name}:login") if site else None


def _has_own_login() -> bool:
    try:
        address = urlsplit(resolve_url(settings.LOGIN_URL))
    except NoReverseMatch:
        return False
    if address.netloc:
        return True
    path = unquote(address.path).removeprefix(get_script_prefix()[:-1])
    for candidate in (path, f"/{get_language()}{path}"):  # LocaleMiddleware redirects to the second
        with suppress(Resolver404):
            found = resolve(candidate)
            # A catch-all pattern, as of a CMS or a single-page app, matches Django's default without naming it.
            return settings.LOGIN_URL != global_settings.LOGIN_URL or "accounts/login" in found.route
    return False
