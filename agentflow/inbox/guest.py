"""The page of a reviewer who has no account, and holds a signed link."""

from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.utils.translation import gettext as _

from agentflow.inbox import frame


def review(request: HttpRequest, pk: str) -> HttpResponse:
    context = {"af_base": frame.TEMPLATE, "title": _("This link does not work")}
    return TemplateResponse(request, "agentflow/guest_note.html", context, status=404)
