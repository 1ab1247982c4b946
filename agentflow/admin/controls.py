"""Pause, resume, step once, retry, cancel and release."""

from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_POST

from agentflow import access, runs
from agentflow.admin.common import find, needs, url
from agentflow.errors import AgentflowError
from agentflow.models import Run
from agentflow.models.run import ENDED

VERBS: dict[str, tuple[Callable[..., Run], Any]] = {
    "pause": (runs.pause, _("The run stops before its next step.")),
    "resume": (runs.resume, _("Resumed.")),
    "step": (partial(runs.resume, step=True), _("The run takes one step, then pauses again.")),
    "retry": (runs.retry, _("Retrying from the step that failed.")),
    "cancel": (runs.cancel, _("Cancelled.")),
    "release": (runs.release, _("Released. The thread is free.")),
}


class RetryForm(forms.Form):
    budget = forms.DecimalField(required=False, min_value=0, max_digits=20, decimal_places=10)


def offered(run: Run, *, is_paused: bool) -> set[str]:
    """The verbs that a top-level run's status allows."""
    if run.released:
        return set()
    if run.status in ENDED:
        return {"release"}
    if run.status == "failed":
        return {"retry", "cancel", "release"}
    if is_paused:
        return {"resume", "step", "cancel"}
    return {"resume" if run.pausing else "pause", "cancel"}


@needs("view_run", "change_run")
@require_POST
def act(request: HttpRequest, pk: UUID, verb: str) -> HttpResponse:
    run = find(access.runs(request.user).filter(parent=None), pk)
    if verb not in VERBS:
        raise Http404
    call, done = VERBS[verb]
    retry = RetryForm(request.POST if verb == "retry" else {})
    if not retry.is_valid():
        messages.error(request, _("Budget: %s") % retry.errors["budget"][0])
    else:
        try:
            call(run, by=request.user, **(retry.cleaned_data if verb == "retry" else {}))
        except AgentflowError as error:
            messages.error(request, str(error))
        else:
            messages.success(request, done)
    return redirect(url(request, "run_change", run.pk))
