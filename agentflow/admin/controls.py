"""Pause, resume, step once, retry, cancel and release."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_http_methods

from agentflow import access, runs
from agentflow.admin.common import find, needs, url
from agentflow.errors import AgentflowError, Conflict
from agentflow.inbox import reading
from agentflow.models import Run
from agentflow.models.base import alias
from agentflow.models.event import Event
from agentflow.models.run import ENDED, UNDO

VERBS: dict[str, tuple[Callable[..., Run], Any]] = {
    "pause": (runs.pause, _("The run stops before its next step.")),
    "resume": (runs.resume, _("Resumed.")),
    "step": (partial(runs.resume, step=True), _("The run takes one step, then pauses again.")),
    "free": (runs._resume_past_breakpoints, _("Resumed. The run no longer stops at its breakpoints.")),
    "retry": (runs.retry, _("Retrying from where the run stands.")),
    "cancel": (runs.cancel, _("Cancelled.")),
    "release": (runs.release, _("Released. The thread is free.")),
}
_GOING_ON = ("resume", "step", "free", "retry")
_MOVED = _("The run has moved since that page was drawn, so nothing was done. Check where it is now, then try again.")
_BAD_BUDGET = _("Budget: %(why)s You typed “%(typed)s”. Nothing was retried.")
_UNDOING = _("The run is being undone. It ends when that is done.")


class RetryForm(forms.Form):
    budget = forms.DecimalField(required=False, min_value=0, max_digits=20, decimal_places=10)


def has_failed_branch(run: Run) -> bool:
    """Whether it only counts as waiting because another of its branches is."""
    return run.status == "waiting" and run.wait == Run.Wait.CHILDREN and bool(run.error)


def offered(run: Run, *, is_paused: bool) -> set[str]:
    """The verbs that a top-level run's status allows."""
    if run.released:
        return set()
    if run.status in ENDED:
        return {"release"}
    retry = {"retry"} if run.status == "failed" or has_failed_branch(run) else set()
    if run.phase == UNDO:
        return {*retry, "stop"}
    if run.status == "failed":
        return {*retry, "cancel", "release"}
    if is_paused:
        free = {"free"} if run._options.pause_before or run._options.pause_after else set()
        return {*retry, *free, "resume", "step", "cancel"}
    return {*retry, "resume" if run.pausing else "pause", "cancel"}


def position(run: Run) -> str:
    """Names the pauses and failures that a page shows, for its buttons to post back."""
    return _digest(_stops(run))


def _stops(run: Run) -> list[tuple[Any, ...]]:
    """Each begins with the id of the run that has stopped."""
    failed = Run.objects.filter(root=run.pk, status="failed").order_by("pk").values_list("pk", "token", "attempt")
    return [*run.pending.filter(kind="interrupt").values_list("run", "pk"), *failed]


def _digest(stops: list[tuple[Any, ...]]) -> str:
    return hashlib.sha256(repr(stops).encode()).hexdigest()[:16]


@contextmanager
def _only_from(run: Run, seen: str | None) -> Iterator[None]:
    """Keeps what a verb does only if the user saw every pause or failure that it passed."""
    stops = _stops(run)
    if seen != _digest(stops) or run.status == "completed":  # which `resume` lets pass without a word
        raise Conflict(_MOVED)
    with transaction.atomic(using=alias()):
        yield
        # Only now is the verb's lock held. A run that stopped, or was woken by someone else, just before shows here.
        woken = Event.objects.filter(root=run.pk, seq__gt=run.seq, kind="resumed").values_list("run", flat=True)
        if Counter(woken) - Counter(stop[0] for stop in stops):
            raise Conflict(_MOVED)


@needs("view_run", "change_run")
@require_http_methods(["GET", "HEAD", "POST"])
def act(request: HttpRequest, pk: UUID, verb: str) -> HttpResponse:
    run = find(access.runs(request.user).filter(parent=None), pk)
    if verb not in VERBS:
        raise Http404
    if request.method != "POST":  # signing in leads back to the address that was posted to
        return redirect(url(request, "run_change", run.pk))
    call, done = VERBS[verb]
    retry = RetryForm(request.POST if verb == "retry" else {})
    reading.as_shown(retry.fields["budget"])
    ending = {"undo": request.POST.get("undo") != "no"} if verb in ("cancel", "release") else {}
    if not retry.is_valid():
        messages.error(request, _BAD_BUDGET % {"why": retry.errors["budget"][0], "typed": request.POST["budget"][:40]})
    elif run.phase == UNDO and ending.get("undo"):  # a stale page
        messages.warning(request, _("The run was already being undone, so nothing was changed."))
    else:
        try:
            with _only_from(run, request.POST.get("position")) if verb in _GOING_ON else nullcontext():
                after = call(run, by=request.user, **(retry.cleaned_data if verb == "retry" else ending))
        except AgentflowError as error:
            messages.error(request, str(error))
        else:
            if run.phase == UNDO and ending:
                done = _("Undoing has stopped. What remained is left as it is.")
            messages.success(request, _UNDOING if after.phase == UNDO else done)
    return redirect(url(request, "run_change", run.pk))
