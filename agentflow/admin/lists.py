"""The admin's lists. Rows are read-only: every change is a verb."""

import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils import timezone
from django.utils.html import format_html
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from agentflow import access, upkeep
from agentflow.admin import bulk, controls, downloads, erasing, exporting, overview, run_page, sending, starting, travel
from agentflow.admin.alerts import alerts
from agentflow.admin.common import find, listed_name, url
from agentflow.display import words
from agentflow.graph.registry import GRAPHS
from agentflow.inbox import question, searching, sites
from agentflow.models import PendingResponse, Run, Tag
from agentflow.models.audience import in_scope
from agentflow.models.decision import Decision
from agentflow.models.notice import FOR_EVERYONE, Notice
from agentflow.models.run import UNDO
from agentflow.models.unanswerable import unanswerable
from agentflow.models.usage import reasons_below

MOST_LISTED_STUCK = 1000
_MOST_MATCHES_KEPT = 500
_ID = re.compile(r"[0-9a-fA-F-]{8,36}")

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin


def _badge(tone: str, text: Any) -> str:
    return format_html('<span class="af-badge af-{}">{}</span>', tone, text)


def _time(field: str, description: Any) -> Callable[[Any], str]:
    """A column that shows seconds, which the admin's own leaves out."""

    @admin.display(description=description, ordering=field)
    def time_of(row: Any) -> str:
        moment: datetime | None = getattr(row, field)
        if moment is None:
            return ""
        local = timezone.localtime(moment) if timezone.is_aware(moment) else moment
        return format_html('<span class="af-when">{}</span> {}', f"{local:%Y-%m-%d}", f"{local:%H:%M:%S}")

    return time_of


def _labelled(field: str, choices: Any, word: str) -> Q:
    """For a word that a badge shows."""
    return Q(**{f"{field}__in": [value for value, label in choices if str(label).lower() == word.lower()]})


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
        found = queryset.filter(searching.matching(text, *self.search_fields, also=self._also_matching))
        # No index serves a search. Keeping its matches saves the count and the page from each scanning the table.
        matches = list(found.order_by().values_list("pk", flat=True)[: _MOST_MATCHES_KEPT + 1])
        return (found if len(matches) > _MOST_MATCHES_KEPT else queryset.filter(pk__in=matches)), False

    def _also_matching(self, word: str) -> Q:
        """What the list shows beside its `search_fields`."""
        return Q()


class RunAdmin(ReadOnlyAdmin):
    actions = ("retry", "cancel")
    list_display = ("name", "workflow", "state", "why", "starter", "started")
    list_filter = ("status", GraphFilter, "created_at")
    list_select_related = False
    ordering = ("-created_at", "-id")
    search_fields = ("about", "thread", "graph", "reason", "error")
    search_help_text = _("Search by what it is about, thread, workflow, status, reason, starter or run id.")
    sortable_by = ("started",)
    started = staticmethod(_time("created_at", _("started")))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        return access.runs(request.user).filter(parent=None).defer("traceback", "memo").prefetch_related("started_by")

    def _also_matching(self, word: str) -> Q:
        users = get_user_model()._base_manager
        named = users.filter(**{f"{users.model.USERNAME_FIELD}__icontains": word})
        found = _labelled("status", Run.Status.choices, word) | Q(started_by__in=named.values("pk"))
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
        status = _badge(run.status, Run.Status(run.status).label)
        if run.phase == UNDO:
            return format_html("{} {}", status, _badge("undone", _("Undoing")))
        if run.status == "failed" and run.released:
            return format_html("{} {}", status, _badge("cancelled", _("Released")))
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
    def retry(self, request: HttpRequest, queryset: QuerySet[Run]) -> HttpResponse | None:
        return bulk.retry(request, queryset)

    @admin.action(description=_("Cancel the selected runs"), permissions=["control"])
    def cancel(self, request: HttpRequest, queryset: QuerySet[Run]) -> HttpResponse | None:
        return bulk.cancel(request, queryset)


class ResponseAdmin(ReadOnlyAdmin):
    list_display = ("title", "workflow", "state", "closer", "asked", "closed", "due")
    list_filter = ("status", "kind", GraphFilter, UnanswerableFilter)
    ordering = ("-id",)
    search_fields = ("title", "graph", "closed_by")
    search_help_text = _("Search by title, workflow, status, comment or who decided.")
    sortable_by = ("asked", "closed", "due")
    asked = staticmethod(_time("created_at", _("asked")))
    closed = staticmethod(_time("closed_at", _("closed")))
    due = staticmethod(_time("due_at", _("deadline")))

    def get_queryset(self, request: HttpRequest) -> QuerySet[PendingResponse]:
        return access.responses(request.user).defer("shown")

    def _also_matching(self, word: str) -> Q:
        verdicts = [("approve", _("Approved")), ("reject", _("Rejected"))]
        commented = Decision.objects.filter(searching.containing("comment", word)).values("pending")
        badge = _labelled("status", PendingResponse.Status.choices, word) | _labelled("outcome", verdicts, word)
        return badge | Q(pk__in=commented)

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
        return sites.render(request, "admin/agentflow/response.html", context)

    @admin.display(description=_("workflow"))
    def workflow(self, pending: PendingResponse) -> str:
        return words.label(pending.graph)

    @admin.display(description=_("status"))
    def state(self, pending: PendingResponse) -> str:
        return _badge(**question.outcome(pending))

    @admin.display(description=_("closed by"))
    def closer(self, pending: PendingResponse) -> str:
        return pending.closed_by


class TagAdmin(ReadOnlyAdmin):
    list_display = ("thread", "version", "workflow", "state", "tagged")
    list_filter = ("outcome", GraphFilter)
    ordering = ("-id",)
    search_fields = ("thread", "graph")
    sortable_by = ()
    tagged = staticmethod(_time("created_at", _("tagged")))

    def _also_matching(self, word: str) -> Q:
        return _labelled("outcome", Run.Status.choices, word)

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
    list_display = ("to", "question", "kind", "state", "attempts", "error", "queued")
    list_select_related = ("pending", "root")
    ordering = ("-id",)
    search_fields = ("recipient", "function", "error", "pending__title", "root__graph", "root__thread")
    sortable_by = ()
    queued = staticmethod(_time("created_at", _("queued")))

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
