"""The admin's lists. Rows are read-only: every change is a verb."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils.html import format_html
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from agentflow import access, runs, upkeep
from agentflow.admin import controls, downloads, erasing, exporting, overview, run_page, sending, starting, travel
from agentflow.admin.alerts import alerts
from agentflow.admin.common import find, name_of, thread_name, url
from agentflow.display import words
from agentflow.errors import AgentflowError
from agentflow.graph.registry import GRAPHS
from agentflow.inbox import question, sites, undoing
from agentflow.models import PendingResponse, Run, Tag
from agentflow.models.audience import in_scope
from agentflow.models.notice import FOR_EVERYONE, Notice
from agentflow.models.run import ENDED, UNDO
from agentflow.models.unanswerable import unanswerable

MOST_AT_ONCE = 100
MOST_LISTED_STUCK = 1000
_MOST_MATCHES_KEPT = 500
_ID = re.compile(r"[0-9a-fA-F-]{8,36}")

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin


def _badge(tone: str, text: Any) -> str:
    return format_html('<span class="af-badge af-{}">{}</span>', tone, text)


class GraphFilter(admin.SimpleListFilter):
    """Lists the registered graphs, since asking the table would read all of it. Search finds the others."""

    title, parameter_name = _("workflow"), "graph"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, words.label(name)) for name in sorted({*GRAPHS, *filter(None, [self.value()])})]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(graph=name.replace("\x00", "")) if (name := self.value()) else queryset


class UnanswerableFilter(admin.SimpleListFilter):
    title, parameter_name = _("who can answer"), "answerers"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("nobody", _("Nobody"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not self.value():
            return queryset
        graph = request.GET.get(GraphFilter.parameter_name, "").replace("\x00", "")
        stuck = unanswerable(request.user, MOST_LISTED_STUCK + 1, **({"graph": graph} if graph else {}))
        if len(stuck) > MOST_LISTED_STUCK:
            text = _("Only the oldest %s questions that nobody can answer are searched and listed.")
            messages.warning(request, text % words.number(MOST_LISTED_STUCK))
        return queryset.filter(pk__in=[pk for pk, _title in stuck[:MOST_LISTED_STUCK]])


class ReadOnlyAdmin(_ModelAdmin):
    change_list_template = "admin/agentflow/list.html"
    list_per_page = 25
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return access.may(request.user, "view_run")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Leaves out the site's own actions, which know nothing of the engine's locks."""
        where = () if action_location is None else (action_location,)  # an argument since Django 6.1
        found = super().get_actions(request, *where)
        return {name: action for name, action in found.items() if name in (self.actions or ())}

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        page = {"title": capfirst(self.opts.verbose_name_plural), "is_nav_sidebar_enabled": False}
        return super().changelist_view(request, page | (extra_context or {}))

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        if not (text := search_term.replace("\x00", "")[:200].strip()):
            return queryset, False
        found = self._matching(request, queryset, text)
        # No index serves a search. Keeping its matches saves the count and the page from each scanning the table.
        matches = list(found.order_by().values_list("pk", flat=True)[: _MOST_MATCHES_KEPT + 1])
        return (found if len(matches) > _MOST_MATCHES_KEPT else queryset.filter(pk__in=matches)), False

    def _matching(self, request: HttpRequest, queryset: QuerySet[Any], text: str) -> QuerySet[Any]:
        return super().get_search_results(request, queryset, text)[0]


class RunAdmin(ReadOnlyAdmin):
    actions = ("retry", "cancel")
    list_display = ("name", "workflow", "state", "why", "starter", "created_at")
    list_filter = ("status", GraphFilter, "created_at")
    list_select_related = False
    ordering = ("-created_at", "-id")
    search_fields = ("about", "thread", "graph", "error")
    search_help_text = _("Search by what it is about, thread, workflow, error or run id.")
    sortable_by = ("created_at",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        return access.runs(request.user).filter(parent=None).defer("traceback", "memo").prefetch_related("started_by")

    def _matching(self, request: HttpRequest, queryset: QuerySet[Run], text: str) -> QuerySet[Run]:
        found = super()._matching(request, queryset, text)
        return found | queryset.filter(id__iendswith=text) if _ID.fullmatch(text) else found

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
        name = " · ".join(filter(None, (run.about, thread_name(run))))
        return name if run.fork_label == "a" else f"{name} ({run.fork_label})"

    @admin.display(description=_("workflow"))
    def workflow(self, run: Run) -> str:
        return words.label(run.graph)

    @admin.display(description=_("status"))
    def state(self, run: Run) -> str:
        status = _badge(run.status, Run.Status(run.status).label)
        if run.phase == UNDO:
            return format_html("{} {}", status, _badge("undone", _("Undoing")))
        if controls.has_failed_branch(run):
            return format_html("{} {}", status, _badge("failed", _("A branch has failed")))
        return status

    @admin.display(description=_("reason"))
    def why(self, run: Run) -> str:
        return Truncator(run.reason[:200]).chars(90)

    @admin.display(description=_("started by"))
    def starter(self, run: Run) -> str:
        return run.started_by.get_username() if run.started_by else ""

    @admin.action(description=_("Retry the selected runs"), permissions=["control"])
    def retry(self, request: HttpRequest, queryset: QuerySet[Run]) -> None:
        if count := len(self._for_each(request, self._chosen(request, queryset), runs.retry)):
            messages.success(request, ngettext("Retrying %d run.", "Retrying %d runs.", count) % count)

    @admin.action(description=_("Cancel the selected runs"), permissions=["control"])
    def cancel(self, request: HttpRequest, queryset: QuerySet[Run]) -> HttpResponse | None:
        chosen, choice = self._chosen(request, queryset.defer(None)), request.POST.get("undo")
        live = [run for run in chosen if run.status not in ENDED and not run.released]
        listed = ((name_of(run), undoing.steps(run, live[:place])) for place, run in enumerate(live))
        if not choice and (undoes := [(name, steps) for name, steps in listed if steps]):
            context = {"title": _("Cancel the selected runs"), "chosen": live, "undoes": undoes}
            return sites.render(request, "admin/agentflow/cancel.html", context)
        cancelled = self._for_each(request, chosen, partial(runs.cancel, undo=choice != "no"))
        if busy := sum(run.phase == UNDO for run in cancelled):
            messages.success(request, ngettext("%d run is being undone.", "%d runs are being undone.", busy) % busy)
        if count := len(cancelled) - busy:
            messages.success(request, ngettext("Cancelled %d run.", "Cancelled %d runs.", count) % count)
        return None

    def _chosen(self, request: HttpRequest, queryset: QuerySet[Run]) -> list[Run]:
        chosen = list(queryset[: MOST_AT_ONCE + 1])
        if len(chosen) > MOST_AT_ONCE:
            messages.error(request, _("Select at most %d runs at a time. Nothing was changed.") % MOST_AT_ONCE)
            return []
        return chosen

    def _for_each(self, request: HttpRequest, chosen: list[Run], verb: Callable[..., Run]) -> list[Run]:
        changed, refusals = [], []
        for run in chosen:
            try:
                changed.append(verb(run, by=request.user))
            except AgentflowError as error:
                refusals.append(str(error))
        if count := len(refusals):
            text = ngettext(
                "%(count)d run was left alone: %(why)s", "%(count)d runs were left alone. One: %(why)s", count
            )
            messages.warning(request, text % {"count": count, "why": refusals[0]})
        return changed


class ResponseAdmin(ReadOnlyAdmin):
    list_display = ("title", "workflow", "state", "created_at", "due_at")
    list_filter = ("status", "kind", GraphFilter, UnanswerableFilter)
    ordering = ("-id",)
    search_fields = ("title",)
    sortable_by = ("created_at", "due_at")

    def get_queryset(self, request: HttpRequest) -> QuerySet[PendingResponse]:
        return access.responses(request.user).defer("shown")

    def get_urls(self) -> list[URLPattern]:
        download = self.admin_site.admin_view(exporting.download)
        return [path("export/", download, name="agentflow_pendingresponse_export"), *super().get_urls()]

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        visible = access.responses(request.user)
        pending = find(visible.select_related("run", "root"), object_id)
        is_mine = access.waiting(request.user).filter(pk=pending.pk).exists()
        context = question.describe(request, pending, visible, [])
        context["review_url"] = sites.link("agentflow:review", pending.pk) if is_mine else ""
        context["shortage"] = question.shortage(pending)
        return sites.render(request, "admin/agentflow/response.html", context)

    @admin.display(description=_("workflow"))
    def workflow(self, pending: PendingResponse) -> str:
        return words.label(pending.graph)

    @admin.display(description=_("status"))
    def state(self, pending: PendingResponse) -> str:
        return _badge(**question.outcome(pending))


class TagAdmin(ReadOnlyAdmin):
    list_display = ("thread", "version", "workflow", "state", "created_at")
    list_filter = ("outcome", GraphFilter)
    ordering = ("-id",)
    search_fields = ("thread", "graph")
    sortable_by = ()

    def get_queryset(self, request: HttpRequest) -> QuerySet[Tag]:
        return access.tags(request.user)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        tag = find(self.get_queryset(request), object_id)
        return redirect(f"{url(request, 'run_change', tag.run_id)}?at={tag.checkpoint_id}")

    @admin.display(description=_("workflow"))
    def workflow(self, tag: Tag) -> str:
        return words.label(tag.graph)

    @admin.display(description=_("outcome"))
    def state(self, tag: Tag) -> str:
        return _badge(tag.outcome, tag.get_outcome_display())


class NoticeAdmin(ReadOnlyAdmin):
    actions = ("send_again",)
    list_display = ("to", "question", "kind", "state", "attempts", "error", "created_at")
    list_select_related = ("pending", "root")
    ordering = ("-id",)
    search_fields = ("recipient", "function")
    sortable_by = ()

    def get_queryset(self, request: HttpRequest) -> QuerySet[Notice]:
        is_for_later = FOR_EVERYONE & Q(kind="reminder", due__gt=time.time(), attempts=0)
        return Notice.objects.filter(in_scope(request.user, "root"), ~is_for_later).defer("pending__shown")

    def has_control_permission(self, request: HttpRequest) -> bool:
        return access.may(request.user, "change_run")

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        notice = find(self.get_queryset(request), object_id)
        page = ("pendingresponse_change", notice.pending_id) if notice.pending_id else ("run_change", notice.root_id)
        return redirect(url(request, *page))

    @admin.display(description=_("recipient"))
    def to(self, notice: Notice) -> Any:
        return str(notice) or _("Everyone who can answer")

    @admin.display(description=_("about"))
    def question(self, notice: Notice) -> str:
        return Truncator(str(notice.pending or notice.root)).chars(90)

    @admin.display(description=_("status"))
    def state(self, notice: Notice) -> str:
        if notice.due is None:
            return _badge("failed", _("Given up"))
        return _badge("waiting", _("Trying again")) if notice.attempts else _badge("queued", _("Queued"))

    @admin.action(description=_("Try the selected notices for another day"), permissions=["control"])
    def send_again(self, request: HttpRequest, queryset: QuerySet[Notice]) -> None:
        count = upkeep.send_again(queryset)
        messages.success(request, ngettext("Trying %d notice again.", "Trying %d notices again.", count) % count)
