"""The list of notices that have not gone."""

import time
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from agentflow import access, upkeep
from agentflow.admin.common import find, url
from agentflow.admin.lists.base import ReadOnlyAdmin, badge, time_column
from agentflow.models.audience import in_scope
from agentflow.models.notice import FOR_EVERYONE, Notice


class NoticeAdmin(ReadOnlyAdmin):
    actions = ("send_again",)
    list_display = ("to", "question", "kind", "state", "attempts", "error", "queued")
    list_select_related = ("pending", "root")
    ordering = ("-id",)
    search_fields = ("recipient", "function", "error", "pending__title", "root__graph", "root__thread")
    sortable_by = ()
    queued = staticmethod(time_column("created_at", _("queued")))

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
            return badge("failed", _("Given up"))
        return badge("waiting", _("Trying again")) if notice.attempts else badge("queued", _("Queued"))

    @admin.action(description=_("Try the selected notices for another day"), permissions=["control"])
    def send_again(self, request: HttpRequest, queryset: QuerySet[Notice]) -> None:
        count = upkeep.send_again(queryset)
        messages.success(request, ngettext("Trying %d notice again.", "Trying %d notices again.", count) % count)
