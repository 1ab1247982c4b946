"""A row's runs and open reviews, on its own page in the admin."""

from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from agentflow import access, runs
from agentflow.admin.common import thread_name
from agentflow.display import words
from agentflow.inbox import sites
from agentflow.models.audience import in_scope

_MOST_SHOWN = 20

if TYPE_CHECKING:
    _Base = admin.ModelAdmin[Any]
else:
    _Base = object


class RunsMixin(_Base):
    """Put it before `ModelAdmin` among the bases. It adds to the page's template, whichever that is."""

    def render_change_form(
        self,
        request: HttpRequest,
        context: dict[str, Any],
        add: bool = False,
        change: bool = False,
        form_url: str = "",
        obj: Any = None,
    ) -> HttpResponse:
        response = super().render_change_form(request, context, add, change, form_url, obj)
        if obj is not None and not add and isinstance(response, TemplateResponse):
            page = response.resolve_template(response.template_name)
            response.context_data = {**(response.context_data or {}), "af_page": page, "af": _panel(self, request, obj)}
            response.template_name = "admin/agentflow/row_page.html"
        return response


def _panel(row_admin: _Base, request: HttpRequest, row: Model) -> dict[str, Any]:
    user, site, about = request.user, row_admin.admin_site, runs.about(row).order_by()
    may_view = access.may(user, "view_run")
    asked = {"status": "open", "root__in": about.values("pk")}
    theirs = access.waiting(user).filter(**asked)
    visible = access.responses(user).filter(**asked).exclude(kind="interrupt") if may_view else theirs
    questions = list(visible.defer("shown").order_by("created_at", "id")[: _MOST_SHOWN + 1])
    answerable = set(theirs.filter(pk__in=[one.pk for one in questions]).values_list("pk", flat=True))
    found = runs.about(row).filter(in_scope(user, "root")).defer("traceback", "memo")
    latest = list(found[: _MOST_SHOWN + 1]) if may_view else []
    return {
        "may_view": may_view,
        "is_cut": max(len(latest), len(questions)) > _MOST_SHOWN,
        "most": _MOST_SHOWN,
        "questions": [
            {
                "pending": pending,
                "review_url": sites.link("agentflow:review", pending.pk) if pending.pk in answerable else "",
                "url": sites.admin_link(request, site, pending),
            }
            for pending in questions[:_MOST_SHOWN]
        ],
        "runs": [
            {
                "run": run,
                "name": f"{words.label(run.graph)} · {thread_name(run)}",
                "url": sites.admin_link(request, site, run),
            }
            for run in latest[:_MOST_SHOWN]
        ],
    }
