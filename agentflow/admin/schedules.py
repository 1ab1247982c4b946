"""A scheduled graph's next and latest ticks."""

import time
from typing import Any

from agentflow import access
from agentflow.conf import setting
from agentflow.display import words
from agentflow.graph.clock import moment
from agentflow.graph.registry import find_plan
from agentflow.graph.schedule import Rule
from agentflow.models.schedule import Schedule


def summary(user: Any, graph: str) -> dict[str, Any] | None:
    plan = find_plan(graph)
    if plan is None or plan.schedule is None:
        return None
    rule, row, now = str(Rule(plan.schedule)), Schedule.objects.filter(pk=graph).first(), time.time()
    if row is None:
        return {"rule": rule, "is_unattended": True}
    ticks = row._ticks
    visible = {str(run.pk): run for run in access.runs(user).filter(pk__in=[tick.run for tick in ticks if tick.run])}
    return {
        "rule": row.rule,
        "coming_rule": rule if rule != row.rule else "",
        "is_unattended": now - row.seen > 2 * setting("LEASE"),
        "next": moment(row.due),
        "next_in": words.span(row.due - now) if row.due > now else "",
        "ticks": [{**vars(tick), "at": moment(tick.at), "run": visible.get(tick.run or "")} for tick in ticks],
    }
