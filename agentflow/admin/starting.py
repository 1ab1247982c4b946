"""Starts a run from a form made from its graph's inputs."""

from typing import Any
from uuid import uuid4

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_http_methods

from agentflow import access, runs
from agentflow.admin.common import needs, url
from agentflow.display import svg, words
from agentflow.errors import AgentflowError, Conflict, InvalidState, ThreadBusy
from agentflow.graph.registry import GRAPHS
from agentflow.inbox import sites
from agentflow.inbox.forms import StateForm, report
from agentflow.models import Run
from agentflow.models.base import alias


class StartForm(forms.Form):
    thread = forms.CharField(
        label=_("Thread"),
        help_text=_("Optional. A thread holds one unfinished run at a time, and numbers the results."),
        required=False,
        max_length=200,
    )
    stepwise = forms.BooleanField(label=_("Pause before every step"), required=False)
    once = forms.UUIDField(widget=forms.HiddenInput, initial=uuid4, required=False)  # a second click starts nothing

    def clean_thread(self) -> str:
        thread: str = self.cleaned_data["thread"]
        if access.is_a_chats(thread):
            raise forms.ValidationError(_("This thread belongs to a chat. Choose another."))
        return thread


def startable() -> list[str]:
    return sorted(name for name, graph in GRAPHS.items() if graph._plan.inputs is not None)


@needs("add_run")
@require_http_methods(["GET", "HEAD", "POST"])
def start(request: HttpRequest) -> HttpResponse:
    name = request.GET.get("graph")
    if not name:
        choices = [(name, words.label(name), GRAPHS[name]._plan.inputs) for name in startable()]
        return sites.render(request, "admin/agentflow/start.html", {"title": _("Start a run"), "choices": choices})
    if name not in startable():
        raise Http404
    plan, may_view = GRAPHS[name]._plan, access.may(request.user, "view_run")
    form = StateForm(request, plan.codec, plan.inputs or (), {})
    options = StartForm(request.POST if request.method == "POST" else None)
    if not access.may(request.user, "change_run"):
        del options.fields["stepwise"]
    if form.is_valid() and options.is_valid():
        try:
            run = _start(request.user, name, form.changes(), options.cleaned_data)
        except ThreadBusy:
            options.add_error("thread", _("This thread is held by a run that has not ended."))
        except InvalidState as error:
            report(options if error.key == "thread" and "thread" not in form.fields else form, error.key, str(error))
        except AgentflowError as error:
            form.add_error(None, str(error))
        else:
            messages.success(request, _("The run has started."))
            is_visible = may_view and access.runs(request.user).filter(pk=run.pk).exists()
            return redirect(url(request, "run_change", run.pk) if is_visible else request.get_full_path())
    context = {
        "title": _("Start a run"),
        "workflow": words.label(name),
        "form": form,
        "options": options,
        "drawing": svg.draw(GRAPHS[name].to_json(), fit=True) if may_view else None,
    }
    return sites.render(request, "admin/agentflow/start.html", context)


def _start(user: Any, graph: str, given: dict[str, Any], options: dict[str, Any]) -> Run:
    with transaction.atomic(using=alias()):
        run = runs.start(
            graph,
            given,
            thread=options["thread"] or None,
            by=user,
            idempotency_key=options["once"] and str(options["once"]),
            pause_before=["*"] if options.get("stepwise") else (),
        )
        # Checked after the verb, which holds the thread's lock until this transaction ends.
        if access.bar_to_sharing(user, access.neighbours(run)):
            raise Conflict(_("This thread remembers someone else's run, which you may not continue."))
    return run
