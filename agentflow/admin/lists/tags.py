"""The list of tags."""

from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext_lazy as _

from agentflow import access
from agentflow.admin.common import find, url
from agentflow.admin.lists.base import GraphFilter, ReadOnlyAdmin, badge, labelled, time_column
from agentflow.display import words
from agentflow.models import Run, Tag


class TagAdmin(ReadOnlyAdmin):
    list_display = ("thread", "version", "workflow", "state", "tagged")
    list_filter = ("outcome", GraphFilter)
    ordering = ("-id",)
    search_fields = ("thread", "graph")
    sortable_by = ()
    tagged = staticmethod(time_column("created_at", _("tagged")))

    def _also_matching(self, word: str) -> Q:
        return labelled("outcome", Run.Status.choices, word)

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
        return badge(tag.outcome, tag.get_outcome_display())
