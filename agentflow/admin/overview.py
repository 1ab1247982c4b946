"""Each graph's runs by status, and its nodes' times, failures and cost."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from math import ceil
from statistics import median
from typing import Any

from django.db.models import Count, QuerySet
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
        context |= {
            "title": words.label(name),
            "summary": summaries[0],
            "schedule": schedules.summary(request.user, name),
            "nodes": _figures(visible.filter(graph=name)),
            "sample": {"runs": words.number(LATEST_RUNS), "steps": words.number(MOST_STEPS)},
            "drawing": svg.draw(GRAPHS[name].to_json(), fit=True) if name in GRAPHS else None,
        }
    return sites.render(request, "admin/agentflow/overview.html", context)


def _figures(runs: QuerySet[Run]) -> list[dict[str, Any]]:
    latest = list(runs.order_by("-created_at").values_list("pk", flat=True)[:LATEST_RUNS])
    nodes: dict[str, _Node] = defaultdict(_Node)
    steps = Checkpoint.objects.filter(root__in=latest, kind="step").order_by("-pk")
    for path, seconds, attempt, cost in reversed(steps.values_list("path", "seconds", "attempt", "cost")[:MOST_STEPS]):
        nodes[path].seconds.append(seconds)
        nodes[path].failures += attempt - 1
        nodes[path].cost += cost or 0
    # A visit that has only failed so far has no checkpoint.
    failing = Run.objects.filter(root__in=latest, attempt__gt=0).exclude(status="completed")
    for run in failing.only("scope", "node", "attempt", "error", "memo")[:MOST_STEPS]:
        nodes[run._path(run.node)].failures += run.attempt if run.error else 0  # else it was cancelled while running
        nodes[run._path(run.node)].cost += Decimal(run._memo.cost)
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
    ]
