"""The page of one run, and the comparison of two."""

import hashlib
import time
from typing import Any

from django.db.models import Count, Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext as _
from django.views.decorators.http import require_safe

from agentflow import access, runs
from agentflow.admin import activity, controls, places, sending, timeline
from agentflow.admin.alerts import alerts
from agentflow.admin.common import find, name_of, needs, thread_name, url
from agentflow.admin.story import Story
from agentflow.display import conversation, diff, words
from agentflow.graph.registry import find_plan
from agentflow.graph.state import Delta
from agentflow.inbox import sites, undoing
from agentflow.inbox.showing import Shower, public
from agentflow.models import Checkpoint, Run
from agentflow.models.run import ENDED, MOVING, UNDO

_MOST_TAGS = 20
_PULSE_HEADER, _PULSE_SECONDS = "X-Agentflow-Pulse", 20


@needs("view_run")
@require_safe
def show(request: HttpRequest, pk: Any) -> HttpResponse:
    run = find(access.runs(request.user).select_related("started_by"), pk)
    if run.parent_id:
        return redirect(f"{url(request, 'run_change', run.root_id)}?at={run.head_id}")
    pulse = _pulse(run)
    if request.headers.get(_PULSE_HEADER) == pulse:
        return HttpResponse(status=204)
    position = controls.position(run)  # read before what the page shows, so that it is never the newer
    story = Story(request.user, run)
    at = request.GET.get("at") or run.head_id
    chosen = find(story.checkpoints.select_related("run").defer("snapshot"), at) if at else None
    shower = Shower(request, chosen.run if chosen else run)
    top_shower = Shower(request, run)
    most = activity.MANY if "log" in request.GET else activity.FEW
    happenings = activity.latest(story, Shower(request, run), most + 1)
    is_paused = run.pending.filter(kind="interrupt").exists()
    may_fork = access.may(request.user, "fork_run") and find_plan(run.graph) is not None and not run.erased_at
    verbs = controls.offered(run, is_paused=is_paused) if access.may(request.user, "change_run") else set()
    context = {
        **_heading(run),
        **sending.describe(request, run, top_shower),
        **alerts(request.user, run),
        **_inspect(request, shower, chosen),
        "pulse": pulse,
        "is_moving": run.status in MOVING,
        "drawing": story.drawing(chosen if request.GET.get("at") else None, fit="large" not in request.GET),
        "is_large": "large" in request.GET,
        "timeline": timeline.page(request, story, chosen),
        "activity": happenings[:most],
        "has_earlier_activity": len(happenings) > most,
        "forked_by": story.forked_by,
        "places": places.describe(request, run, happenings),
        "verbs": verbs,
        "undoes": undoing.steps(run) if verbs else [],
        "can_undo": story.atlas is not None and story.atlas.has_undos,
        "is_undoing": run.phase == UNDO,
        "has_failed_branch": controls.has_failed_branch(run),
        "position": position,
        "is_paused": is_paused,
        "may_fork": may_fork,
        "may_edit": may_fork and places.is_editable(run),
        "may_erase": access.may(request.user, "delete_run") and (run.released or run.status in ENDED),
        "has_undeleted_files": runs._has_undeleted_files(run),
        "is_gone": find_plan(run.graph) is None,
        "spend": _spend(run),
        "family": [(range(min(depth, 8)), twig, _point_name(twig.point)) for depth, twig in story.family],
        "compared": (story.point.root_id, run.pk) if story.point else (run.pk, story.family[-1][1].run.pk),
        "tags": access.tags(request.user)
        .filter(graph=run.graph, thread=run.thread)
        .select_related("run")
        .order_by("-version")[:_MOST_TAGS],
        "is_cut": shower.is_cut or top_shower.is_cut,
    }
    if _PULSE_HEADER in request.headers:  # a live update would swallow messages that are meant for another tab
        context["messages"] = ()
    return sites.render(request, "admin/agentflow/run.html", context)


def _point_name(point: Checkpoint | None) -> str:
    if point is None:
        return ""
    return (
        _("the start of fork %s") % point.run.fork_label
        if point.kind == "fork" and not point.node
        else timeline.title(point)
    )


def _heading(run: Run) -> dict[str, Any]:
    took = words.span((run.ended_at - run.created_at).total_seconds()) if run.ended_at else ""
    return {
        "run": run,
        "title": name_of(run),
        "thread": thread_name(run),
        "workflow": words.label(run.graph),
        "took": took,
    }


def _pulse(run: Run) -> str:
    """Changes whenever the page would, and now and then for its clocks. It is read first, so it misses nothing."""
    tree = Run.objects.filter(root=run.pk).aggregate(Sum("token"), Count("pk"))
    parts = (
        run.seq,
        run.status,
        run.head_id,
        run.spent,
        run.pausing,
        run.released,
        run.unread,
        tree,
        int(time.time() // _PULSE_SECONDS),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _inspect(request: HttpRequest, shower: Shower, chosen: Checkpoint | None) -> dict[str, Any]:
    if chosen is None:
        return {}
    after, before = chosen._plain_state(), {}
    delta = Delta.loads(chosen.delta)
    parent = (
        access.checkpoints(request.user)
        .filter(pk__in=[chosen.parent_id] if chosen.parent_id else [])
        .select_related("run")
        .first()
    )
    if parent and delta.take is None:
        before = parent._plain_state()
    changes = shower.changes(before, {name: value for name, value in after.items() if name in (*before, *delta.keys)})
    talk = [conversation.KEY] if conversation.read(conversation.KEY, after.get(conversation.KEY)) else []
    return {
        "chosen": chosen,
        "chosen_title": timeline.title(chosen),
        "chosen_cost": words.cost(chosen.cost) if chosen.cost else "",
        "changes": changes,
        "conversation": shower.rows(after, talk),
        "state": shower.rows(after, [name for name in public(after) if name not in talk]),
    }


def _spend(run: Run) -> dict[str, Any] | None:
    if run.budget is None and not run.spent:
        return None
    budget = "" if run.budget is None else words.cost(run.budget)
    percent = min(100, int(100 * run.spent / run.budget)) if run.budget else 100
    return {"spent": words.cost(run.spent), "budget": budget, "percent": percent}


@needs("view_run")
@require_safe
def compare(request: HttpRequest) -> HttpResponse:
    visible = access.runs(request.user).filter(parent=None)
    left = find(visible, request.GET.get("left"))
    right = find(visible.filter(graph=left.graph), request.GET.get("right"))
    states = [run.head._plain_state() if run.head else {} for run in (left, right)]
    shower, differing = Shower(request, left), public(diff.changed_keys(*states))
    same = [name for name in public(states[0]) if name not in differing]
    context = {
        **_heading(left),
        "title": _("Compare forks"),
        "name": name_of(left),
        "sides": [
            {"run": run, "drawing": Story(request.user, run).drawing(), "spend": _spend(run)} for run in (left, right)
        ],
        "different": [(words.label(name), shower.sides(name, *states)) for name in differing],
        "same": shower.rows(states[0], same),
        "is_cut": shower.is_cut,
    }
    return sites.render(request, "admin/agentflow/compare.html", context)
