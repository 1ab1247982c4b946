"""The pages for edits and forks. Each previews by rolling back, and keeps a confirmation only if it matches."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_http_methods

from agentflow import access
from agentflow.admin import previews, timeline
from agentflow.admin.common import ID, find, name_of, needs, url
from agentflow.admin.previews import Preview
from agentflow.admin.story import Story
from agentflow.display import words
from agentflow.errors import AgentflowError, InvalidState
from agentflow.graph.nodes import END
from agentflow.graph.registry import find_plan
from agentflow.inbox import sites
from agentflow.inbox.forms import StateForm, report
from agentflow.inbox.showing import Shower, public
from agentflow.models import Checkpoint, Run, masking
from agentflow.models.base import alias


class OptionsForm(forms.Form):
    goto = forms.ChoiceField(label=_("Go on from"), required=False)
    afresh = forms.BooleanField(
        label=_("Treat the next attempt as a new request"),
        help_text=_(
            "Left unticked, the step keeps its reference (its idempotency key) and its saved results. A service that "
            "checks the reference will not pay or send twice, but may ignore or refuse changed values. "
            "Tick this only if you know that the earlier attempts did nothing: all of it is then done again."
        ),
        required=False,
    )
    cancel = forms.BooleanField(
        help_text=_("Otherwise both go on, and each may take the steps that lie ahead."),
        required=False,
        initial=True,
    )


Attempt = Callable[[dict[str, Any], dict[str, Any]], tuple[Run, Preview]]


@needs("view_run", "fork_run")
@require_http_methods(["GET", "HEAD", "POST"])
def edit(request: HttpRequest, pk: UUID) -> HttpResponse:
    run = find(access.runs(request.user).select_related("root"), pk)
    # The fields are compared with the state that they were filled from, so a run that has moved is not set back.
    base = find(run.checkpoints.select_related("run"), request.POST.get("base") or run.head_id)
    options = OptionsForm(request.POST if request.method == "POST" else None)
    del options.fields["cancel"]
    if (plan := find_plan(run.graph, run.scope)) and run.status in ("failed", "blocked"):
        steps = [("", _("Where it stopped")), *((name, name) for name in plan.nodes), (END, _("The end"))]
        options.fields["goto"].choices = steps  # type: ignore[attr-defined]
    else:
        del options.fields["goto"]
    attempted = previews.attempted_step(run, plan) if plan else ""
    if not attempted:
        del options.fields["afresh"]

    def attempt(changes: dict[str, Any], chosen: dict[str, Any]) -> tuple[Run, Preview]:
        goto, afresh = chosen.get("goto", ""), bool(chosen.get("afresh"))
        return previews.edit(run, changes, request.user, attempted, goto, afresh=afresh)

    page = {"title": _("Edit state"), "is_edit": True, "root": run.root, "edited": run, "attempted": attempted}
    page["is_asking"] = run.pending.exclude(kind="interrupt").exists()
    return _form_page(request, base, options, attempt, page)


@needs("view_run", "fork_run")
@require_http_methods(["GET", "HEAD", "POST"])
def fork(request: HttpRequest, pk: UUID, at: UUID) -> HttpResponse:
    source = find(access.runs(request.user).filter(parent=None), pk)
    point = find(Story(request.user, source).checkpoints.select_related("run"), at)
    options = OptionsForm(request.POST if request.method == "POST" else None)
    del options.fields["goto"], options.fields["afresh"]
    is_original = source.fork_label == "a"
    options.fields["cancel"].label = (
        _("Cancel the original") if is_original else _("Cancel fork %s") % source.fork_label
    )
    if not (previews.goes_on(source) and access.may(request.user, "change_run")):
        del options.fields["cancel"]

    def attempt(changes: dict[str, Any], chosen: dict[str, Any]) -> tuple[Run, Preview]:
        return previews.fork(source, point, changes, request.user, cancel=bool(chosen.get("cancel")))

    page = {"title": _("Fork from here"), "root": source, "source_name": _called(source.fork_label)}
    return _form_page(request, point, options, attempt, page)


def _called(label: str) -> str:
    """As the run page's list of forks has it."""
    return str(_("The original") if label == "a" else _("Fork %s") % label)


def _form_page(
    request: HttpRequest, base: Checkpoint, options: OptionsForm, attempt: Attempt, page: dict[str, Any]
) -> HttpResponse:
    plan, root = find_plan(base.run.graph, base.run.scope), page["root"]
    if root.erased_at:
        messages.error(request, _("This run has been erased, so it cannot be edited or forked."))
        return redirect(url(request, "run_change", root.pk))
    if plan is None:
        messages.error(request, _("The code no longer has this workflow, so its runs cannot be edited or forked."))
        return redirect(url(request, "run_change", root.pk))
    present = masking.for_reader(root.graph, base._plain_state(), lambda: access.reads_secrets(request.user))
    form, preview = StateForm(request, plan.codec, public(plan.codec.stored), present), None
    instead = None
    if form.is_valid() and options.is_valid():
        try:
            with transaction.atomic(using=alias()):
                result, preview = attempt(form.changes(), options.cleaned_data)
                is_kept = request.POST.get("confirm") == preview.seal
                transaction.set_rollback(not is_kept, using=alias())
        except InvalidState as error:
            report(form, error.key, str(error))
        except AgentflowError as error:
            form.add_error(None, str(error))
            if not page.get("is_edit") and (named := ID.search(str(error))):
                instead = Story(request.user, root).checkpoints.filter(pk=named[0]).exclude(pk=base.pk).first()
        else:
            if is_kept:
                done = _("Fork %s has started.") % preview.fork_label if preview.fork_label else _("State edited.")
                messages.success(request, done)
                if preview.undoes:
                    messages.success(request, _("%s is being undone.") % page["source_name"])
                elif preview.cancels:
                    messages.success(request, _("%s has been cancelled.") % page["source_name"])
                return redirect(url(request, "run_change", result.root_id))
    shower = Shower(request, base.run, lambda _file: "")  # a preview's new files belong to no run yet
    context = {
        **page,
        "name": name_of(root),
        "base": base,
        "base_title": timeline.title(base),
        "form": form,
        "left_out": ", ".join(map(words.label, form.left_out)),
        "options": options,
        "can_undo": root._options.undoable,
        "instead": instead,
        "preview": preview,
        "is_outdated": preview is not None and "confirm" in request.POST,
    }
    if preview:
        context["changes"] = shower.changes(preview.before, preview.after)
        context["going_on"] = [_called(label) for label in preview.going_on]
        context["is_forgotten"] = any(one.in_doubt and one.path == page.get("attempted") for one in preview.repeats)
        context["next_steps"] = [path for path in preview.next_steps if path != END]
    return sites.render(request, "admin/agentflow/travel.html", context | {"is_cut": shower.is_cut})
