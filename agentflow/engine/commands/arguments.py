"""Checks the arguments of the verbs, before anything is written."""

import re
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from django.db.models import Model

from agentflow.engine.queue.turns import HIGHEST_PRIORITY
from agentflow.engine.state import reviews, visits
from agentflow.engine.state.loading import Frame
from agentflow.engine.state.visits import Visit
from agentflow.engine.waits.messages import as_text
from agentflow.errors import InvalidGraph, InvalidState, NotAllowed, _suggest
from agentflow.graph import clock, validation
from agentflow.graph.budget import Budget
from agentflow.graph.builder import Graph
from agentflow.graph.plan import Plan
from agentflow.graph.policies import amount, seconds
from agentflow.graph.registry import GRAPHS, get_graph
from agentflow.graph.state import Delta, State, Writer
from agentflow.models import Run
from agentflow.models.notes import Options

STRATEGIES = ("reject", "join", "enqueue", "replace")
_LONGEST_LANE = 100
_KEY = re.compile(r"[^\x00-\x1f\ud800-\udfff]{1,200}")


def name_of(graph: Graph | str) -> str:
    return graph.name if isinstance(graph, Graph) else graph


def plan_of(graph: Graph | str) -> Plan:
    if isinstance(graph, Graph) and GRAPHS.get(graph.name) is not graph:
        raise InvalidGraph(f"Graph {graph.name!r} is not registered. Call register() on it, in an app's flows module.")
    return get_graph(name_of(graph))._plan


def actor(by: Any) -> Any:
    if by is not None and not (getattr(by, "is_authenticated", False) and by.pk is not None):
        raise NotAllowed("`by` must be a signed-in user, or None for the application.")
    return by


def checked_key(key: Any, what: str) -> str | None:
    """A thread or idempotency key. Spaces around it are dropped, and a number or UUID is taken as its text."""
    if key is None:
        return None
    text = str(key).strip()
    if not _KEY.fullmatch(text):
        raise InvalidState(f"{what} must be 1 to 200 characters, with no control characters.", what)
    return text


def checked_priority(priority: Any) -> int:
    if isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) > HIGHEST_PRIORITY:
        message = f"priority must be a whole number from -{HIGHEST_PRIORITY} to {HIGHEST_PRIORITY}. Higher goes first."
        raise InvalidState(message, "priority")
    return int(priority)


def checked_lane(lane: Any) -> str:
    """Spaces around it are dropped. A number is taken as its text, and a model instance as its primary key's."""
    if isinstance(lane, list | set | dict) or (isinstance(lane, Model) and lane.pk is None):
        raise InvalidState("lane must be text, a number or a saved model instance.", "lane")
    text = "" if lane is None else as_text(lane)
    if len(text) > _LONGEST_LANE or (text and not _KEY.fullmatch(text)):
        raise InvalidState(f"lane must be at most {_LONGEST_LANE} characters, with no control characters.", "lane")
    return text


def checked_strategy(if_busy: str) -> str:
    if if_busy not in STRATEGIES:
        raise InvalidState(f"if_busy cannot be {if_busy!r:.100}. {_suggest(if_busy, STRATEGIES)}", "if_busy")
    return if_busy


def checked_input(plan: Plan, given: Any) -> tuple[Delta, dict[str, Any]]:
    if isinstance(given, Mapping) and plan.inputs is not None:
        for name in given:
            if name not in plan.inputs:
                message = f"{name!r:.100} is not an input of {plan.name!r}. {_suggest(name, plan.inputs)}"
                raise InvalidState(message, str(name))
    visit = Visit(_NO_RUN, plan, Frame())
    writer = Writer(plan.codec, State(), None).update(given)
    delta = writer.finish()
    visits.changed(visit, delta)
    for name in plan.required_inputs:
        if name not in (given or ()):
            raise InvalidState(f"Each run of {plan.name!r} needs its own {name!r}. Give one in the input.", name)
    return delta, writer.transients


def limit_of(budget: Any) -> Decimal | None:
    return None if budget is None else amount(budget.limit if isinstance(budget, Budget) else budget, "budget")


def options(
    plan: Plan, given: Delta, budget: Any, *, pause_before: Any, pause_after: Any, at: Any
) -> tuple[Decimal | None, Options]:
    """The run's budget, and the options that it keeps even if the graph's code goes away."""
    limit = limit_of(plan.budget if budget is None else budget)
    return limit, Options(
        keep=not plan.release,
        release_on_error=plan.release_on_error,
        budgeted=limit is not None,
        undoable=plan.has_undo,
        budget={} if budget is None else budget_terms(Visit(_NO_RUN, plan, Frame(state=State().after(given))), budget),
        pause_before=_breakpoints(plan, "pause_before", pause_before),
        pause_after=_breakpoints(plan, "pause_after", pause_after),
        start_at=None if at is None else _start_time(at),
    )


def _start_time(at: Any) -> float:
    now = time.time()
    if isinstance(at, int | float) and 10**9 <= at < 10**10:
        raise InvalidState("at counts seconds from now, and this looks like a Unix time. Give a datetime.", "at")
    try:
        return now + seconds(max(clock.timestamp(at) - now, 0) if isinstance(at, datetime) else at, "at")
    except (InvalidGraph, ArithmeticError, ValueError):
        message = f"at cannot be {at!r:.100}. Give a datetime, or seconds or a timedelta from 0 up to 1,000 years."
        raise InvalidState(message, "at") from None


def budget_terms(visit: Visit, budget: Any) -> dict[str, Any]:
    """Stored data never names code, so the review of a budget that is given to a verb is evaluated now."""
    terms: dict[str, Any] = {"limit": str(limit_of(budget))}
    if isinstance(budget, Budget) and budget.ask:
        if faults := list(validation.budget_review_faults(visit.plan, budget.ask)):
            raise InvalidGraph(f"The budget's review is invalid: {' '.join(faults)}")
        for name in set(budget.ask.show) & set(visit.plan.codec.secrets):
            raise InvalidGraph(f"Only the graph's own budget can show {name!r}, which is Secret. Leave it out of show.")
        terms["ask"] = reviews.compose(visit, budget.ask, "budget", "budget").stored()
    return terms


def _breakpoints(plan: Plan, option: str, targets: Any) -> list[str]:
    if not targets:
        return []
    names = [plan.name_of(one) for one in ([targets] if isinstance(targets, str) or callable(targets) else targets)]
    known = list(_names_and_paths(plan, ""))
    for name in names:
        if name != "*" and name not in known:
            raise InvalidState(f"{option} names the unknown node {name!r:.100}. {_suggest(name, known)}", option)
    return names


def _names_and_paths(plan: Plan, scope: str) -> Iterator[str]:
    for node in plan.nodes.values():
        yield from {node.name, scope + node.name}
        if node.kind == "subgraph":
            yield from _names_and_paths(node.action, f"{scope}{node.name}/")


_NO_RUN = Run()
