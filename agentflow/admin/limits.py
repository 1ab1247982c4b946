"""Each limit's use and line, and what a run in a line waits for. No key is shown: only their hashes are stored."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from agentflow import access
from agentflow.conf import setting
from agentflow.display import words
from agentflow.graph.plan import Plan
from agentflow.graph.registry import find_plan, known_limits
from agentflow.models import Run, usage
from agentflow.models.limits import Line


def summary(user: Any, graph: str) -> dict[str, Any] | None:
    """Of one graph's limits, or of all. The figures cover every graph that shares them."""
    known, steps = known_limits(), defaultdict(list)
    if plan := find_plan(graph):
        for name, path in _steps(plan):
            steps[name].append(path)
    names = sorted(steps if graph else known)
    if not names:
        return None
    # A place does not say whose it is, so the use cannot be narrowed to a user's scope.
    shows_use = not access.any_hidden(user, Run.objects.filter(parent=None))
    used, waiters = usage.places_used() if shows_use else {}, usage.waiters(access.runs(user))
    rows = [
        {
            "name": name,
            "steps": ", ".join(dict.fromkeys(steps[name])),
            "bounds": [
                _bound(size, per, known[name].key is not None, used.get((name, per is not None), 0))
                for size, per in known[name]._bounds
            ],
            "waiting": waiters[name].count if name in waiters else 0,
            "longest": _age(waiters[name].since) if name in waiters else "",
        }
        for name in names
    ]
    return {"rows": rows, "shows_use": shows_use}


def _steps(plan: Plan, scope: str = "") -> Iterator[tuple[str, str]]:
    for node in plan.nodes.values():
        if node.kind == "subgraph":
            yield from _steps(node.action, f"{scope}{node.name}/")
        yield from ((limit.name, scope + node.name) for limit in node.limits)


def _bound(size: int, per: float | None, is_keyed: bool, used: int) -> dict[str, Any]:
    return {
        "terms": words.bound(size, per, is_keyed=is_keyed),
        "used": used,
        "period": words.period(per) if per else "",
        "size": None if is_keyed else size,
    }


def awaited(runs: list[Run]) -> dict[UUID, dict[str, Any]]:
    """For those of these runs that stand in a line."""
    waiting = list(filter(usage.is_in_line, runs))
    lines = Line.objects.in_bulk({run.wait_key for run in waiting})
    late = usage.unserved().filter(pk__in=list(lines), due__lt=time.time() - 2 * setting("LEASE"))
    with_room = set(late.values_list("pk", flat=True))
    return {
        run.pk: {
            "name": line.limit,
            "terms": words.bound(line.size, line.per, is_keyed=line.is_keyed),
            "waited": _age(run.in_line_since),
            "has_room": line.pk in with_room,
        }
        for run in waiting
        if (line := lines.get(run.wait_key))
    }


def branches_in_line(run: Run) -> list[tuple[str, int]]:
    """How many of a top-level run's branches wait for each limit."""
    plan = find_plan(run.graph)
    waiters = usage.waiters(Run.objects.filter(root=run.pk)) if plan and plan.limits else {}
    return [(name, found.count) for name, found in waiters.items()]


def _age(since: float | None) -> str:
    return words.span(time.time() - since) if since else ""
