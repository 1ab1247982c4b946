from typing import Any

from django.apps import apps
from django.contrib.admin import AdminSite
from django.http import HttpRequest
from django.utils.translation import gettext as _

from agentflow import access
from agentflow.admin.lists.notices import NoticeAdmin
from agentflow.admin.lists.responses import ResponseAdmin
from agentflow.admin.lists.runs import RunAdmin
from agentflow.admin.lists.tags import TagAdmin
from agentflow.admin.posting import guarded
from agentflow.display import words
from agentflow.inbox import sites
from agentflow.models import PendingResponse, Run, Tag
from agentflow.models.notice import Notice
from agentflow.models.planner import along_indexes


def register(site: AdminSite) -> None:
    """Adds our lists to an admin site, and the inbox to its index. A second call does nothing."""
    if site.is_registered(Run):
        return
    site.register(Run, guarded(RunAdmin))
    site.register(PendingResponse, guarded(ResponseAdmin))
    site.register(Tag, guarded(TagAdmin))
    site.register(Notice, guarded(NoticeAdmin))
    listed = site.get_app_list

    # The index has no other hook that works whatever the order of INSTALLED_APPS, and under a host's own template.
    def get_app_list(request: HttpRequest, *label: Any, **named: Any) -> list[Any]:
        found = listed(request, *label, **named)
        is_ours = next(iter((*label, *named.values())), None) in (None, "agentflow")
        return _with_our_pages(request, site, found) if is_ours else found

    site.get_app_list = get_app_list  # type: ignore[method-assign]


def _with_our_pages(request: HttpRequest, site: AdminSite, found: list[Any]) -> list[Any]:
    if not (request.user.is_active and getattr(request.user, "is_staff", False)):
        return found
    pages = []
    if inbox := sites.link("agentflow:inbox"):
        name = _("Inbox")
        # The sidebar lists the apps on every page of the host's admin, where a query of ours has no place.
        if request.resolver_match and request.resolver_match.url_name in ("index", "app_list"):
            if not hasattr(request, "_agentflow_waiting"):
                with along_indexes():
                    vars(request)["_agentflow_waiting"] = access.waiting(request.user).count()
            name = _("Inbox (%s waiting)") % words.number(vars(request)["_agentflow_waiting"])
        pages.append(_entry(name, "Inbox", inbox))
    ours = next((app for app in found if app["app_label"] == "agentflow"), None)
    if ours and site.is_registered(Run) and access.may(request.user, "view_run"):
        pages.append(_entry(_("Overview"), "Overview", sites.link(f"{site.name}:agentflow_run_graphs")))
    if ours:
        ours["models"] = [*pages, *ours["models"]]
        return found
    app = {"name": apps.get_app_config("agentflow").verbose_name, "app_label": "agentflow", "app_url": inbox}
    return [*found, {**app, "has_module_perms": True, "models": pages}] if pages else found


def _entry(name: str, object_name: str, url: str) -> dict[str, Any]:
    perms = {"add": False, "change": False, "delete": False, "view": True}
    entry = {"name": name, "object_name": object_name, "perms": perms, "admin_url": url, "add_url": None}
    return {**entry, "model": PendingResponse if object_name == "Inbox" else Run, "view_only": True}
