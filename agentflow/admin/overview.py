"""Each graph's runs by status, and its nodes' times, failures and cost."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from math import ceil
from statistics import median
from typing import Any
from uuid import UUID

from django.db.models import Count
from django.http import Http404, HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.views.decorators.http import require_safe

from agentflow import access
from agentflow.admin import limits, schedules
from agentflow.admin.alerts import alerts
from agentflow.admin.common import needs
from agentflow.admin.starting import startable
from agentflow.display import svg, words
from agentflow.graph.registry import GRAPHS
from agentflow.inbox import sites
from agentflow.models import Checkpoint, Run
from agentflow.models.event import Event
from agentflow.models.run import UNDO

LATEST_RUNS, MOST_STEPS = 500, 10_000


@dataclass
class _Node:
    seconds: list[float] = field(default_factory=list)
    failures: int = 0
    cost: Decimal = Decimal(0)


@needs("view_run")
@require_safe
def graphs(request: HttpRequest) -> HttpResponse:
    visible, name = access.runs(request.user).filter(parent=None), request.GET.get("graph", "")
    if "\x00" in name:
        raise Http404
    counted = (
        (visible.filter(graph=name) if name else visible).values_list("status", "graph").annotate(count=Count("*"))
    )
    counts: dict[str, Counter[str]] = {known: Counter() for known in GRAPHS if name in ("", known)}
    for status, graph, count in counted.order_by():
        counts.setdefault(graph, Counter())[status] = count
    may_start = startable() if access.may(request.user, "add_run") else []
    summaries = [
        {
            "name": graph,
            "label": words.label(graph),
            "total": found.total(),
            "statuses": [(status, label, found[status]) for status, label in Run.Status.choices if found[status]],
            "is_gone": graph not in GRAPHS,
            "may_start": graph in may_start,
        }
        for graph, found in sorted(counts.items())
    ]
    context: dict[str, Any] = {**alerts(request.user), "title": _("Overview"), "summaries": summaries}
    if name and not summaries:
        raise Http404
    context["limits"] = limits.summary(request.user, name)
    if name:
        latest = dict(visible.filter(graph=name).order_by("-created_at").values_list("pk", "spent")[:LATEST_RUNS])
        spent = sum(latest.values(), Decimal(0))
        context |= {
            "title": words.label(name),
            "summary": summaries[0],
            "schedule": schedules.summary(request.user, name),
            "nodes": _figures(list(latest)),
            "spent": words.cost(spent) if spent else "",
            "sample": {"runs": words.number(LATEST_RUNS), "steps": words.number(MOST_STEPS)},
            "drawing": svg.draw(GRAPHS[name].to_json(), fit=True) if name in GRAPHS else None,
        }
    return sites.render(request, "admin/agentflow/overview.html", context)


def _figures(latest: list[UUID]) -> list[dict[str, Any]]:
    nodes: dict[str, _Node] = defaultdict(_Node)
    steps = Checkpoint.objects.filter(root__in=latest, kind__in=("step", "undo", "edit")).order_by("-pk")
    edited = set()
    for root, kind, place, seconds, attempt, cost in reversed(
        steps.values_list("root", "kind", "path", "seconds", "attempt", "cost")[:MOST_STEPS]
    ):
        if kind == "edit":
            edited.add(root)
            continue
        path = _undo_of(place) if kind == "undo" else place
        nodes[path].seconds.append(seconds)
        nodes[path].failures += attempt - 1
        nodes[path].cost += cost or 0
    # A visit that has only failed so far has no checkpoint, and one that an edit put an end to never gets one.
    failing = Run.objects.filter(root__in=latest, attempt__gt=0).exclude(status="completed")
    for run in failing.only("scope", "node", "phase", "attempt", "memo")[:MOST_STEPS]:
        node = nodes[_undo_of(run.node) if run.phase == UNDO else run._path(run.node)]
        node.failures += run.attempt - run._memo.cut_short
        node.cost += Decimal(run._memo.cost)
    for event in Event.objects.filter(root__in=edited, kind="edited")[:MOST_STEPS]:
        if dropped := event.data.get("dropped"):
            nodes[dropped["path"]].failures += dropped["attempts"]
            nodes[dropped["path"]].cost += Decimal(dropped["cost"])
    return [
        {
            "path": path,
            "steps": len(node.seconds),
            "median": words.span(median(node.seconds)) if node.seconds else "",
            "slow": words.span(sorted(node.seconds)[ceil(0.95 * len(node.seconds)) - 1]) if node.seconds else "",
            "failures": node.failures,
            "cost": words.cost(node.cost) if node.cost else "",
        }
        for path, node in nodes.items()
        if node.seconds or node.failures or node.cost
    ]


def _undo_of(path: str) -> str:
    return _("Undo of %s") % path
