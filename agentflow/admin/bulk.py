"""Retries or cancels the runs that were selected in the list. It asks first, and names each that it leaves alone."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from agentflow import runs
from agentflow.admin import controls
from agentflow.admin.common import listed_name
from agentflow.display import words
from agentflow.errors import AgentflowError
from agentflow.inbox import sites, undoing
from agentflow.models import Run
from agentflow.models.event import Event
from agentflow.models.run import UNDO

MOST_AT_ONCE = 100


def retry(request: HttpRequest, selected: QuerySet[Run]) -> HttpResponse | None:
    chosen = _chosen(request, selected)
    able = [run for run in chosen if _offers(run, "retry")]
    stops = {run: f"{run.pk} {controls.position(run)}" for run in able}
    if able and "confirmed" not in request.POST:
        return _ask(request, _("Retry the selected runs"), chosen, able, {"action": "retry", "stops": stops.values()})
    seen = request.POST.getlist("stops")  # a failure that the user has not read is not passed
    if count := len(list(_apply(request, chosen, [run for run in able if stops[run] in seen], runs.retry))):
        messages.success(request, ngettext("Retrying %d run.", "Retrying %d runs.", count) % count)
    return None


def cancel(request: HttpRequest, selected: QuerySet[Run]) -> HttpResponse | None:
    chosen = _chosen(request, selected)
    able = [run for run in chosen if _offers(run, "cancel")]
    if able and "confirmed" not in request.POST:
        undoes = {run: undoing.steps(run, able[:place]) for place, run in enumerate(able)}
        page = {"action": "cancel", "would_undo": any(undoes.values())}
        return _ask(request, _("Cancel the selected runs"), chosen, able, page, undoes)
    cancelled = list(_apply(request, chosen, able, partial(runs.cancel, undo=request.POST.get("undo") != "no")))
    if busy := sum(run.phase == UNDO for run in cancelled):
        messages.success(request, ngettext("%d run is being undone.", "%d runs are being undone.", busy) % busy)
    if count := len(cancelled) - busy:
        messages.success(request, ngettext("Cancelled %d run.", "Cancelled %d runs.", count) % count)
    return None


def _chosen(request: HttpRequest, selected: QuerySet[Run]) -> list[Run]:
    chosen = list(selected.defer(None)[: MOST_AT_ONCE + 1])
    if len(chosen) > MOST_AT_ONCE:
        messages.error(request, _("Select at most %d runs at a time. Nothing was changed.") % MOST_AT_ONCE)
        return []
    return chosen


def _offers(run: Run, verb: str) -> bool:
    return verb in controls.offered(run, is_paused=False)


def _ask(
    request: HttpRequest,
    title: str,
    chosen: list[Run],
    able: list[Run],
    page: dict[str, Any],
    undoes: dict[Run, list[undoing.Step]] | None = None,
) -> HttpResponse:
    listed = [(run, _name(run), (undoes or {}).get(run)) for run in able]
    left = [_left_alone(run) for run in chosen if run not in able]
    return sites.render(request, "admin/agentflow/bulk.html", {"title": title, "able": listed, "left": left, **page})


def _apply(request: HttpRequest, chosen: list[Run], able: list[Run], verb: Callable[..., Run]) -> Iterator[Run]:
    for run in chosen:
        if run not in able:
            messages.warning(request, _left_alone(run))
            continue
        try:
            yield verb(run, by=request.user)
        except AgentflowError as error:
            messages.warning(request, str(error).replace(str(run.pk), f"“{_name(run)}”"))


def _name(run: Run) -> str:
    return f"{words.label(run.graph)} · {listed_name(run)}"


def _left_alone(run: Run) -> str:
    """It says who last acted on it, since that may have been the user's own first click."""
    status = _("Undoing") if run.phase == UNDO else run.get_status_display()
    if run.status == "failed" and run.released:
        status = _("Failed and released")
    said = _("“%(name)s” is left alone. Its status is now: %(status)s.") % {"name": _name(run), "status": status}
    sentences = {
        "resumed": _("%s has retried it."),
        "edited": _("%s has edited it."),
        "released": _("%s has released it."),
        **dict.fromkeys(("cancelled", "undoing"), _("%s has cancelled it.")),
    }
    acts = Event.objects.filter(root=run.pk, kind__in=sentences, by__isnull=False)
    if not (last := acts.order_by("-seq").first()) or not (by := last.data.get("by")) or "pending" in last.data:
        return said
    return f"{said} {sentences[last.kind] % by}"
