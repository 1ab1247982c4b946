"""The page that says what erasing a run takes, and erases no more than it showed."""

import hashlib
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext as _
from django.views.decorators.http import require_http_methods

from agentflow import access, runs
from agentflow.admin.common import find, name_of, needs, url
from agentflow.errors import AgentflowError, Conflict
from agentflow.inbox import sites
from agentflow.models import Run
from agentflow.models.run import ENDED

_MOST_LISTED = 20


@needs("view_run", "delete_run")
@require_http_methods(["GET", "HEAD", "POST"])
def erase(request: HttpRequest, pk: UUID) -> HttpResponse:
    run = find(access.runs(request.user).filter(parent=None), pk)
    try:
        if request.method == "POST":
            _erase(request, run)
        elif not run.erased_at:
            return _confirmation(request, run)
    except AgentflowError as error:
        messages.error(request, str(error))
    if not access.runs(request.user).filter(pk=pk).exists():  # VISIBLE_RUNS may go by something that was erased
        return redirect(url(request, "run_changelist"))
    return redirect(url(request, "run_change", pk))


def _confirmation(request: HttpRequest, run: Run) -> HttpResponse:
    reached = runs._erased_with(run)
    _check_scope(request, reached)
    is_live = any(not (one.released or one.status in ENDED) for one in reached)
    obstacle = _("Nothing can be erased while one of these is live. Let it end, or cancel it, or release it.")
    context = {
        "title": _("Erase this run"),
        "run": run,
        "name": name_of(run),
        "reached": reached[:_MOST_LISTED],
        "count": len(reached),
        "more": max(len(reached) - _MOST_LISTED, 0),
        "seal": _seal(reached),
        "obstacle": obstacle if is_live else "",
    }
    return sites.render(request, "admin/agentflow/erase.html", context)


def _erase(request: HttpRequest, run: Run) -> None:
    def admit(reached: list[Run]) -> None:
        _check_scope(request, reached)
        if reached and request.POST.get("confirm") != _seal(reached):
            raise Conflict(_("This would now erase other runs than that page showed, so nothing was erased."))

    runs._erase(run, request.user, admit)
    messages.success(request, _("The run had already been erased.") if run.erased_at else _("The run has been erased."))


def _check_scope(request: HttpRequest, reached: list[Run]) -> None:
    if access.any_hidden(request.user, Run.objects.filter(pk__in=[one.pk for one in reached])):
        raise Conflict(_("Erasing this run would also erase one that you may not see."))


def _seal(reached: list[Run]) -> str:
    return hashlib.sha256(b"".join(one.pk.bytes for one in reached)).hexdigest()[:16]
