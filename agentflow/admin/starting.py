"""Starts a run from a form made from its graph's inputs."""

from typing import Any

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
from agentflow.errors import AgentflowError, Conflict, InvalidState, NotAllowed, ThreadBusy
from agentflow.graph.needs import needs_at_start
from agentflow.graph.plan import Plan
from agentflow.graph.registry import GRAPHS
from agentflow.inbox import sites, unsent, workers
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
    stepwise = forms.BooleanField(label=_("Start paused, to go step by step"), required=False)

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
    given = _given(plan, form, options.cleaned_data["thread"] if options.is_valid() else "")
    if form.is_valid() and options.is_valid():
        try:
            run = _start(request.user, name, given, options.cleaned_data, unsent.drawn(request))
        except ThreadBusy:
            options.add_error("thread", _("This thread is held by a run that has not ended."))
        except Conflict:
            text = _("This form has already started a run, with other values. Press Start to start a second one.")
            form.add_error(None, text)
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
        **workers.warning(),
        "form": form,
        "options": options,
        "drawing": svg.draw(GRAPHS[name].to_json(), fit=True) if may_view else None,
    }
    return sites.render(request, "admin/agentflow/start.html", context)


def _given(plan: Plan, form: StateForm, thread: str) -> dict[str, Any]:
    """Marks the fields that the run must have, and refuses those of them that were left empty."""
    needed = [name for name in needs_at_start(plan) if name in form.fields]
    nullable = [name for name in needed if vars(form.fields[name])["is_nullable"]]
    required = [name for name in needed if name not in nullable]
    for name in required:
        form.fields[name].help_text = f"{_('Required.')} {form.fields[name].help_text}".strip()
    given = form.changes() if form.is_valid() or form.errors else {}
    memory = Run.objects.filter(graph=plan.name, thread=thread, parent=None, released=False)
    if not form.is_bound or (thread and not plan.release and memory.exists()):
        return given
    for name in required:
        if name not in given and name not in form.errors:
            form.add_error(name, _("This cannot be left empty."))
    return dict.fromkeys(nullable) | given


def _start(user: Any, graph: str, given: dict[str, Any], options: dict[str, Any], drawn: str) -> Run:
    with transaction.atomic(using=alias()):
        run = runs.start(
            graph,
            given,
            thread=options["thread"] or None,
            by=user,
            idempotency_key=drawn[:200] or None,  # so a value corrected between two clicks starts no second run
        )
        if options.get("stepwise") and vars(run)["_created"]:  # not breakpoints, which Resume could not let go of
            runs.pause(run, by=user)
        # Checked after the verb, which holds the thread's lock until this transaction ends.
        if access.bar_to_sharing(user, access.neighbours(run)):
            raise NotAllowed(_("This thread remembers someone else's run, which you may not continue."))
    return run
