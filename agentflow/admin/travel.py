"""Edits and forks. A preview calls the verb and rolls back, and a confirmation is kept only if it matches that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.db import transaction
from django.db.models import Count, Min, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_http_methods

from agentflow import access, runs
from agentflow.admin import timeline
from agentflow.admin.common import ID, find, name_of, needs, url
from agentflow.admin.story import Story
from agentflow.display import words
from agentflow.display.trace import Atlas
from agentflow.errors import AgentflowError, InvalidState
from agentflow.graph import export
from agentflow.graph.codec import dumps, loads
from agentflow.graph.nodes import END
from agentflow.graph.plan import Plan
from agentflow.graph.registry import find_plan
from agentflow.inbox import sites, undoing
from agentflow.inbox.forms import StateForm, report
from agentflow.inbox.showing import Shower, public
from agentflow.models import Checkpoint, Run, masking
from agentflow.models.base import alias
from agentflow.models.run import ENDED, ENTER, JOIN, NEEDS_FORMAT_2, RETURN, UNDO, UNFINISHED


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
        label=_("Cancel the original"),
        help_text=_("Otherwise both go on, and each may take the steps that lie ahead."),
        required=False,
        initial=True,
    )


@dataclass
class Preview:
    before: dict[str, Any]
    after: dict[str, Any]
    next_steps: list[str]
    repeats: list[tuple[str, int]]
    """The steps that have run since the checkpoint, with how often, and that lie ahead again."""
    attempts: list[str]
    """The steps that have begun and not finished, and that lie ahead again."""
    cancels: bool = False
    fork_label: str = ""
    undoes: list[undoing.Step] = field(default_factory=list)
    """What cancelling the original undoes."""
    kept: str = ""
    """The attempted step, if it keeps its idempotency key."""

    @property
    def seal(self) -> str:
        # No two encryptions are alike, and a plain hash of a secret would confirm a guess.
        told = dumps({**vars(self), "before": masking.opened(self.before), "after": masking.opened(self.after)})
        return salted_hmac("agentflow.preview", told, algorithm="sha256").hexdigest()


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
    attempted = run._path(run.node) if plan and _is_attempted(run, plan) else ""
    if not attempted:
        del options.fields["afresh"]
    story = Story(request.user, run.root)

    def attempt(changes: dict[str, Any], chosen: dict[str, Any]) -> tuple[Run, Preview]:
        begun = _begun([run.root_id])  # first, since a goto forgets the attempts
        goto, keep_key = chosen.get("goto") or None, not chosen.get("afresh")
        edited = runs.edit(run, changes, goto=goto, by=request.user, keep_key=keep_key)
        kept = attempted if edited.visit == run.visit else ""  # a goto or a route may have led elsewhere
        begun = sorted({*begun, attempted} - {kept, ""})
        head = Checkpoint.objects.select_related("parent").get(pk=edited.head_id or base.pk)
        ahead = [] if edited.status in ENDED else [edited._path(name) for name in head.next or [END]]
        repeats, attempts = _ahead_again(run.graph, ahead, story.checkpoints, begun)
        before = head.parent._plain_state() if head.parent else {}
        return edited, Preview(before, head._plain_state(), ahead, repeats, attempts, kept=kept)

    page = {"title": _("Edit state"), "is_edit": True, "root": run.root, "edited": run, "attempted": attempted}
    return _form_page(request, base, options, attempt, page)


def _is_attempted(run: Run, plan: Plan) -> bool:
    node = plan.nodes.get(run.node) if run.phase == ENTER and run.status not in ENDED else None
    has_results = run.version & NEEDS_FORMAT_2 or run._memo.once  # a step that stopped to ask has failed no attempt
    return bool(node and node.kind == "step" and (run.attempt or has_results))


@needs("view_run", "fork_run")
@require_http_methods(["GET", "HEAD", "POST"])
def fork(request: HttpRequest, pk: UUID, at: UUID) -> HttpResponse:
    original = find(access.runs(request.user).filter(parent=None), pk)
    story = Story(request.user, original)
    point = find(story.checkpoints.select_related("run"), at)
    options = OptionsForm(request.POST if request.method == "POST" else None)
    del options.fields["goto"], options.fields["afresh"]
    is_unfinished = original.status in UNFINISHED and not original.released and original.phase != UNDO
    if not (is_unfinished and access.may(request.user, "change_run")):
        del options.fields["cancel"]

    def attempt(changes: dict[str, Any], chosen: dict[str, Any]) -> tuple[Run, Preview]:
        forked = runs.fork(point, changes, by=request.user)
        # Other forks count too: a payment that one of them made is as real as the original's.
        family = [twig.run.pk for _depth, twig in story.family]
        begun = _begun(family)  # before cancelling, which takes a running step's lease away
        undoes = []
        if cancels := bool(chosen.get("cancel")):
            undoes = undoing.steps(original)  # only now, so that it leaves out what the fork builds on
            runs.cancel(original, by=request.user)
        ends = Run.objects.filter(root=forked.pk, status__in=UNFINISHED).exclude(phase__in=(JOIN, RETURN))
        ahead = {
            "/".join(filter(None, (scope, name)))
            for scope, following in ends.values_list("scope", "head__following").distinct()
            for name in loads(following) or [END]
        }
        copy = Checkpoint.objects.filter(root=forked.pk, parent=point.pk).values("run")
        after = Checkpoint.objects.filter(run__in=copy).latest("pk")._plain_state()
        since = Checkpoint.objects.filter(root__in=family, pk__gt=point.pk)
        next_steps = sorted(ahead)
        repeats, attempts = _ahead_again(original.graph, next_steps, since, begun)
        before = point._plain_state()
        return forked, Preview(before, after, next_steps, repeats, attempts, cancels, forked.fork_label, undoes)

    page = {"title": _("Branch from here"), "root": original, "is_unfinished": is_unfinished}
    return _form_page(request, point, options, attempt, page)


def _begun(roots: list[UUID]) -> list[str]:
    """The steps that are running, waiting to be tried again or have failed. No checkpoint records what they did."""
    found = Run.objects.filter(Q(leased=True) | Q(attempt__gt=0), root__in=roots, phase=ENTER).exclude(node=END)
    return sorted({"/".join(filter(None, place)) for place in found.values_list("scope", "node")})


def _ahead_again(
    graph: str, next_steps: list[str], done: QuerySet[Checkpoint], begun: list[str]
) -> tuple[list[tuple[str, int]], list[str]]:
    """Those of the finished steps, with their counts, and of the begun ones, that can be reached again."""
    counts = done.filter(kind="step").values_list("path").annotate(times=Count("pk"), first=Min("created_at"))
    # What lies ahead follows the code of today, not the graph as it was drawn.
    atlas = Atlas(export.to_json(plan)) if (plan := find_plan(graph)) else None
    ahead = atlas.ahead_of(next_steps) if atlas else set()

    def is_ahead(path: str) -> bool:
        return atlas is None or atlas.path(path) in ahead

    repeats = [(path, times) for path, times, _first in counts.order_by("first") if is_ahead(path)]
    return repeats, list(filter(is_ahead, begun))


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
                    messages.success(request, _("The original is being undone."))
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
        context["next_steps"] = [path for path in preview.next_steps if path != END]
    return sites.render(request, "admin/agentflow/travel.html", context | {"is_cut": shower.is_cut})
