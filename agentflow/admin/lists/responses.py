"""The list of questions and pauses."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Prefetch, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext_lazy as _

from agentflow import access
from agentflow.admin import exporting
from agentflow.admin.common import find
from agentflow.admin.lists.base import GraphFilter, ReadOnlyAdmin, badge, labelled, time_column
from agentflow.display import words
from agentflow.inbox import changes, question, searching, sites
from agentflow.models import PendingResponse, Run
from agentflow.models.decision import Decision
from agentflow.models.unanswerable import unanswerable

MOST_LISTED_STUCK = 1000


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


class ResponseAdmin(ReadOnlyAdmin):
    list_display = ("headline", "workflow", "state", "closer", "asked", "closed", "due")
    list_filter = ("status", "kind", GraphFilter, UnanswerableFilter)
    ordering = ("-id",)
    search_fields = ("title", "graph", "closed_by")
    search_help_text = _("Search by title, workflow, status, comment or who decided.")
    sortable_by = ("asked", "closed", "due")
    asked = staticmethod(time_column("created_at", _("asked")))
    closed = staticmethod(time_column("closed_at", _("closed")))
    due = staticmethod(time_column("due_at", _("deadline")))

    def get_queryset(self, request: HttpRequest) -> QuerySet[PendingResponse]:
        return access.responses(request.user).defer("shown")

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        listing = super().get_changelist_instance(request)
        whose = Prefetch("run", Run.objects.only("graph", "scope"))
        listing.result_list = listing.result_list.prefetch_related(whose)
        headlines = changes.headlines(listing.result_list, access.responses(request.user))
        for pending in listing.result_list:
            vars(pending)["headline"] = headlines[pending.pk]
        return listing

    def _also_matching(self, word: str) -> Q:
        verdicts = [("approve", _("Approved")), ("reject", _("Rejected"))]
        said = Decision.objects.filter(searching.containing("comment", word) | searching.changed_to(word))
        shown = labelled("status", PendingResponse.Status.choices, word) | labelled("outcome", verdicts, word)
        return shown | Q(pk__in=said.values("pending"))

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

    @admin.display(description=_("title"))
    def headline(self, pending: PendingResponse) -> str:
        return str(vars(pending)["headline"])

    @admin.display(description=_("workflow"))
    def workflow(self, pending: PendingResponse) -> str:
        return words.label(pending.graph)

    @admin.display(description=_("status"))
    def state(self, pending: PendingResponse) -> str:
        return badge(**question.outcome(pending))

    @admin.display(description=_("closed by"))
    def closer(self, pending: PendingResponse) -> str:
        return pending.closed_by
