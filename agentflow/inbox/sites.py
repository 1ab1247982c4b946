"""Finds the admin site, if there is one, that serves our admin pages and that the inbox links to."""

from typing import Any

from django.contrib.admin.sites import AdminSite, all_sites
from django.contrib.admin.utils import quote
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, get_script_prefix, resolve, reverse

from agentflow.models import Run


def link(name: str, *arguments: Any) -> str:
    """A URL, or "" where the host has not mounted it."""
    try:
        return reverse(name, args=arguments)
    except NoReverseMatch:
        return ""


def site_for(request: HttpRequest) -> AdminSite | None:
    """The site that is being served; else a mounted one, at best one that admits the user and shows runs."""
    mounted = [site for site in all_sites if link(f"{site.name}:index")]
    served = request.resolver_match.namespace if request.resolver_match else ""

    def rank(site: AdminSite) -> tuple[bool, bool, bool, bool, str]:
        admits = site.has_permission(request)
        return site.name != served, not admits, not site.is_registered(Run), site.name != "admin", site.name

    # A project that mounts a site of its own may have two named "admin". Only one of them serves the URLs.
    return min(filter(_is_served, mounted), key=rank, default=None)


def _is_served(site: AdminSite) -> bool:
    view = resolve(reverse(f"{site.name}:index").removeprefix(get_script_prefix()[:-1])).func
    return getattr(view, "admin_site", site) is site


def admin_link(request: HttpRequest, site: AdminSite | None, row: Model) -> str:
    """The row's page in the admin, if this user may open it."""
    if site is None or not site.is_registered(type(row)) or not site.has_permission(request):
        return ""
    if not site.get_model_admin(type(row)).has_view_or_change_permission(request, row):
        return ""
    return link(f"{site.name}:{row._meta.app_label}_{row._meta.model_name}_change", quote(row.pk))


def render(request: HttpRequest, template: str, context: dict[str, Any], status: int = 200) -> HttpResponse:
    """One of our pages in the admin."""
    frame: dict[str, Any] = {"af_base": "admin/base_site.html", "inbox_url": link("agentflow:inbox"), "subtitle": None}
    if site := site_for(request):
        request.current_app = site.name
        frame = {**site.each_context(request), **frame, "is_nav_sidebar_enabled": False}
        frame["home_url"] = link(f"{site.name}:index")
    return TemplateResponse(request, template, frame | context, status=status)
