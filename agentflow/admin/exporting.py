"""The page that downloads the record of decisions."""

from collections.abc import AsyncIterator, Iterator
from datetime import date
from typing import Any

from asgiref.sync import sync_to_async
from django import forms
from django.core.handlers.asgi import ASGIRequest
from django.core.validators import MaxValueValidator, MinValueValidator
from django.http import HttpRequest, StreamingHttpResponse
from django.utils.http import content_disposition_header
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_safe

from agentflow import access, export
from agentflow.admin.common import needs
from agentflow.display import words
from agentflow.graph.registry import GRAPHS
from agentflow.inbox import sites
from agentflow.models.audience import in_scope

_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/jsonl"}


def _day(label: Any) -> forms.DateField:
    within = [MinValueValidator(date(export.YEARS[0], 1, 1)), MaxValueValidator(date(export.YEARS[-1], 12, 31))]
    picker = forms.DateInput({"type": "date"}, "%Y-%m-%d")
    return forms.DateField(label=label, required=False, widget=picker, validators=within)


class Choices(forms.Form):
    graph = forms.ChoiceField(
        label=_("Workflow"),
        required=False,
        choices=lambda: [("", _("All")), *((name, words.label(name)) for name in sorted(GRAPHS))],
    )
    thread = forms.CharField(label=_("Thread"), required=False, max_length=200)
    since = _day(_("First day"))
    until = _day(_("Last day"))
    format = forms.ChoiceField(
        label=_("Format"), choices=[("csv", _("CSV, for a spreadsheet")), ("jsonl", _("JSON lines, for a program"))]
    )

    def clean(self) -> None:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since and until and until < since:
            self.add_error("until", _("The last day is before the first."))


@needs("view_run")
@require_safe
def download(request: HttpRequest) -> Any:
    form = Choices(request.GET if "format" in request.GET else None)
    if not form.is_valid():
        return sites.render(request, "admin/agentflow/export.html", {"title": _("Export decisions"), "form": form})
    kind = form.cleaned_data.pop("format")
    chosen = export.decisions(in_scope(request.user, "pending__root"), **form.cleaned_data)
    chunks = export.FORMATS[kind](chosen, access.reads_secrets(request.user))
    name = f"decisions-{date.today():%Y-%m-%d}.{kind}"
    return StreamingHttpResponse(
        _one_by_one(chunks) if isinstance(request, ASGIRequest) else chunks,
        content_type=_TYPES[kind],
        headers={"Content-Disposition": content_disposition_header(True, name), "X-Content-Type-Options": "nosniff"},
    )


async def _one_by_one(chunks: Iterator[str]) -> AsyncIterator[str]:
    """Under ASGI, Django would read a plain iterator to its end before sending any."""
    while (chunk := await sync_to_async(lambda: next(chunks, None))()) is not None:
        yield chunk
