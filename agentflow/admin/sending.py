"""A run's unread messages, and the form that sends it one by hand."""

from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_http_methods

from agentflow import access
from agentflow.admin.common import find, name_of, needs, url
from agentflow.display import words
from agentflow.errors import AgentflowError, Conflict, InvalidState
from agentflow.graph.codec import loads
from agentflow.graph.registry import find_plan
from agentflow.inbox import sites
from agentflow.inbox.forms import StateForm, report
from agentflow.inbox.showing import Shower
from agentflow.models import Run
from agentflow.models.base import alias
from agentflow.models.message import Delivery
from agentflow.models.run import UNDO, UNFINISHED

MOST_SHOWN = 10


class SendForm(forms.Form):
    match = forms.CharField(
        label=_("For"), help_text=_("What it is about. While the run waits, it shows this in brackets.")
    )


def describe(request: HttpRequest, run: Run, shower: Shower) -> dict[str, Any]:
    plan, unread = find_plan(run.graph), access.unread(run, MOST_SHOWN)
    is_listening = run.status in UNFINISHED and not run.released and run.phase != UNDO
    paths = plan.waits if plan and plan.waits and is_listening and access.may(request.user, "add_message") else ()
    return {
        "unread": [(one, words.place(one.path), shower.sent(one.path, loads(one.value))) for one in unread],
        "more_unread": max(run.unread - MOST_SHOWN, 0),
        "is_listening": is_listening,
        "sendable": [(path, words.place(path)) for path in paths],
    }


@needs("view_run", "add_message")
@require_http_methods(["GET", "HEAD", "POST"])
def send(request: HttpRequest, pk: UUID) -> HttpResponse:
    run, path = find(access.runs(request.user).filter(parent=None), pk), request.GET.get("name", "")
    if (top := find_plan(run.graph)) is None or path not in top.waits:
        raise Http404
    plan, node = top.waits[path]
    into = node.action.into
    form = StateForm(request, plan.codec, [into] if into else [], {})
    options = SendForm(request.POST if request.method == "POST" else None)
    if not node.action.match:
        del options.fields["match"]
    if form.is_valid() and into and not (form.changes() or vars(form.fields[into])["is_nullable"]):
        form.add_error(into, _("This cannot be left empty."))
    if form.is_valid() and options.is_valid():
        try:
            _send(request.user, run, path, form.changes().get(into), options.cleaned_data.get("match"))
        except InvalidState as error:
            report(options if error.key in options.fields else form, error.key, str(error))
        except AgentflowError as error:
            form.add_error(None, str(error))
        except Run.DoesNotExist:
            form.add_error(None, _("This would reach a run that you may not see, so nothing was sent."))
        else:
            messages.success(request, _("The message has been sent."))
            return redirect(url(request, "run_change", run.pk))
    waiting = Run.objects.filter(root=run.pk, status="waiting", wait="message", node=node.name)
    context = {
        "title": _("Send “%s”") % words.place(path),
        "run": run,
        "name": name_of(run),
        "form": form,
        "options": options,
        "awaited": waiting.filter(scope=path.rpartition("/")[0]).values_list("reason", flat=True)[:MOST_SHOWN],
    }
    return sites.render(request, "admin/agentflow/send.html", context)


def _send(user: Any, run: Run, path: str, value: Any, match: str | None) -> None:
    """A message goes to a thread, which may have passed to another run since the page was drawn."""
    with transaction.atomic(using=alias()):
        reached = access.send_in_scope(user, run.graph, run.thread, path, value, match=match)
        if not Delivery.objects.filter(root=run.pk, message__run=reached.pk).exists():
            raise Conflict(_("Another run holds this thread and would get the message, so nothing was sent."))
