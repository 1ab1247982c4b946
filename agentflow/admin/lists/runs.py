"""The list of runs, and the addresses of their pages."""

import re
from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.auth import get_user_model
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from agentflow import access
from agentflow.admin import bulk, controls, downloads, erasing, overview, run_page, sending, starting, travel
from agentflow.admin.alerts import alerts
from agentflow.admin.common import listed_name
from agentflow.admin.lists.base import GraphFilter, ReadOnlyAdmin, badge, labelled, time_column
from agentflow.display import words
from agentflow.models import Run
from agentflow.models.run import UNDO
from agentflow.models.usage import reasons_below

_ID = re.compile(r"[0-9a-fA-F-]{8,36}")


class RunAdmin(ReadOnlyAdmin):
    actions = ("retry", "cancel")
    list_display = ("name", "workflow", "state", "why", "starter", "started")
    list_filter = ("status", GraphFilter, "created_at")
    list_select_related = False
    ordering = ("-created_at", "-id")
    search_fields = ("about", "thread", "graph", "reason", "error")
    search_help_text = _("Search by what it is about, thread, workflow, status, reason, starter or run id.")
    sortable_by = ("started",)
    started = staticmethod(time_column("created_at", _("started")))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        return access.runs(request.user).filter(parent=None).defer("traceback", "memo").prefetch_related("started_by")

    def _also_matching(self, word: str) -> Q:
        users = get_user_model()._base_manager
        named = users.filter(**{f"{users.model.USERNAME_FIELD}__icontains": word})
        found = labelled("status", Run.Status.choices, word) | Q(started_by__in=named.values("pk"))
        return found | Q(id__iendswith=word) if _ID.fullmatch(word) else found

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        changelist = super().get_changelist_instance(request)
        below = reasons_below(changelist.result_list)
        for run in changelist.result_list:
            run.reason = below.get(run.pk, run.reason)
        return changelist

    def has_add_permission(self, request: HttpRequest) -> bool:
        return access.may(request.user, "add_run")

    def has_control_permission(self, request: HttpRequest) -> bool:
        return access.may(request.user, "change_run")

    def get_urls(self) -> list[URLPattern]:
        pages: dict[str, tuple[str, Callable[..., HttpResponse]]] = {
            "graphs": ("overview/", overview.graphs),
            "compare": ("compare/", run_page.compare),
            "file": ("<uuid:pk>/files/<str:id>/", downloads.run_file),
            "edit": ("<uuid:pk>/edit/", travel.edit),
            "fork": ("<uuid:pk>/fork/<uuid:at>/", travel.fork),
            "send": ("<uuid:pk>/send/", sending.send),
            "erase": ("<uuid:pk>/erase/", erasing.erase),
            "act": ("<uuid:pk>/act/<slug:verb>/", controls.act),
        }
        guard = self.admin_site.admin_view
        ours = [path(route, guard(view), name=f"agentflow_run_{name}") for name, (route, view) in pages.items()]
        return [*ours, *super().get_urls()]

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        return starting.start(request)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        return run_page.show(request, object_id)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        warnings = alerts(request.user) if self.has_view_permission(request) else {}
        return super().changelist_view(request, warnings | (extra_context or {}))

    @admin.display(description=_("run"))
    def name(self, run: Run) -> str:
        return listed_name(run)

    @admin.display(description=_("workflow"))
    def workflow(self, run: Run) -> str:
        return words.label(run.graph)

    @admin.display(description=_("status"))
    def state(self, run: Run) -> str:
        status = badge(run.status, Run.Status(run.status).label)
        if run.phase == UNDO:
            return format_html("{} {}", status, badge("undone", _("Undoing")))
        if run.status == "failed" and run.released:
            return format_html("{} {}", status, badge("cancelled", _("Released")))
        if controls.has_failed_branch(run):
            return format_html("{} {}", status, badge("failed", _("A branch has failed")))
        return status

    @admin.display(description=_("reason"))
    def why(self, run: Run) -> str:
        return Truncator(run.reason[:200]).chars(90)

    @admin.display(description=_("started by"))
    def starter(self, run: Run) -> str:
        return run.started_by.get_username() if run.started_by else ""

    @admin.action(description=_("Retry the selected runs"), permissions=["control"])
    def retry(self, request: HttpRequest, queryset: QuerySet[Run]) -> HttpResponse | None:
        return bulk.retry(request, queryset)

    @admin.action(description=_("Cancel the selected runs"), permissions=["control"])
    def cancel(self, request: HttpRequest, queryset: QuerySet[Run]) -> HttpResponse | None:
        return bulk.cancel(request, queryset)
