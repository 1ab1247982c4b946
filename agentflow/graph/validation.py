"""Finds everything that is wrong with a graph, before any run depends on it."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from django.db.models import Model
from django.forms import BaseForm

from agentflow.errors import InvalidGraph, InvalidState, _suggest
from agentflow.graph import review as reviews
from agentflow.graph import schedule, secrecy
from agentflow.graph.annotations import append
from agentflow.graph.budget import Budget
from agentflow.graph.codec import RESERVED, Key
from agentflow.graph.functions import is_async, parameters, placeholders, required, signature
from agentflow.graph.guest import Guest
from agentflow.graph.limit import Limit
from agentflow.graph.nodes import END, START, Exit, Node
from agentflow.graph.plan import Plan
from agentflow.graph.policies import Retry, amount, count, seconds
from agentflow.graph.wait import Wait

Faults = Iterator[str]
_NAME = re.compile(r"[^/\x00-\x1f\ud800-\udfff]{1,100}")
_STEP_OPTIONS = {
    "retry": None,
    "timeout": None,
    "on_error": None,
    "undo": None,
    "optional": False,
    "atomic": True,
    "cost": None,
    "limits": (),
}


def faults(plan: Plan, within: tuple[Plan, ...] = ()) -> list[str]:
    if plan in within:
        return [f"Graph {plan.name!r} contains itself. Use a cycle of edges instead."]
    if plan.frozen:
        return []
    found = [*plan.faults, *plan.codec.faults, *_options(plan)]
    for node in plan.nodes.values():
        found += (f"Node {node.name!r}: {fault}" for fault in _node(plan, node))
        if node.kind == "subgraph":
            found += (f"In subgraph {node.name!r}: {fault}" for fault in faults(node.action, (*within, plan)))
    for way in plan.exits.values():
        found += (f"The {way.kind} from {_shown(way.source)}: {fault}" for fault in _exit(plan, way))
    return list(dict.fromkeys([*(found or secrecy.faults(plan)), *_reachability(plan)]))


def _options(plan: Plan) -> Faults:
    yield from name_faults(plan.name)
    yield from _checked(count, plan.version, "version")
    yield from _checked(count, plan.max_steps, "max_steps")
    yield from _failure_options(plan)
    yield from schedule.faults(plan)
    yield from _keys(plan, plan.inputs or (), "inputs", stored=False)
    yield from ("A hook must be a sync function." for hook in plan.hooks if not callable(hook) or is_async(hook))
    if plan.upgrade is not None and not callable(plan.upgrade):
        yield "upgrade takes a function of the old version and the stored JSON."
    if plan.budget is not None and not isinstance(plan.budget, Budget):
        yield "budget takes a Budget(...)."
    elif plan.budget and plan.budget.ask:
        yield from (f"The budget's review: {fault}" for fault in budget_review_faults(plan, plan.budget.ask))
    names = [*plan.nodes, *(alias for node in plan.nodes.values() for alias in node.aliases)]
    yield from (f"The name {name!r} is used twice, as a node or an alias." for name in names if names.count(name) > 1)


def _failure_options(owner: Plan | Node) -> Faults:
    if owner.timeout is not None or isinstance(owner, Plan):
        yield from _checked(seconds, owner.timeout, "timeout")
    if owner.retry is not None and not isinstance(owner.retry, Retry):
        yield "retry takes a Retry(...)."
    if owner.on_error is not None and (not callable(owner.on_error) or is_async(owner.on_error)):
        yield "on_error takes a sync function."


def _node(plan: Plan, node: Node) -> Faults:
    yield from name_faults(node.name)
    if node.name not in plan.exits:
        yield "it is a dead end. Give it an edge, to END if it is the last."
    if node.kind == "step":
        yield from _function(plan, node.action, "its function", is_step=True)
        yield from _failure_options(node)
        if node.undo is not None:
            yield from _undo(plan, node.undo)
        if callable(node.cost):
            yield from _function(plan, node.cost, "cost")
        elif node.cost is not None:
            yield from _checked(amount, node.cost, "cost")
        for limit in node.limits:
            if not isinstance(limit, Limit):
                yield f"limits takes a list of Limit(...), not {limit!r:.100}."
            elif limit.key is not None:
                yield from _function(plan, limit.key, f"the key of the limit {limit.name!r}", has_user=True)
    else:
        given = [
            option for option, default in {**_STEP_OPTIONS, "queue": ""}.items() if getattr(node, option) != default
        ]
        yield from (f"{option} applies only to a function, not to a {node.kind}." for option in given)
    if callable(node.timer):
        yield from _function(plan, node.timer, "the duration" if node.kind == "sleep" else "the deadline")
    if node.kind == "wait":
        yield from _wait(plan, node.action)
    if node.kind == "subgraph":
        yield from _subgraph(plan, node)
    elif node.takes is not None or node.gives is not None:
        yield "takes and gives apply only to a subgraph."
    if node.approval is not None and (node.kind == "review" or not isinstance(node.approval, reviews.Review)):
        yield "approval takes a Review(...), on a node that is not itself one."
    elif node.review:
        yield from review_faults(plan, node.review)


def _undo(plan: Plan, undo: Any) -> Faults:
    found = list(_function(plan, undo, "its undo", is_step=True))
    yield from found or _keys(plan, [name for name in required(undo) if name not in RESERVED], "its undo")


def _wait(plan: Plan, wait: Wait) -> Faults:
    yield from _keys(plan, [] if wait.into is None else [wait.into], "into")
    if wait.match is not None:
        yield from _function(plan, wait.match, "match")
    if wait.on_deadline is not None:
        yield from _targets(plan, [plan.name_of(wait.on_deadline)])


def _subgraph(plan: Plan, node: Node) -> Faults:
    child, takes, gives = node.action, plan.takes(node), plan.gives(node)
    yield from _keys(child, takes, "takes", stored=False)
    yield from _keys(child, gives, "gives")
    yield from _keys(plan, [source for source in takes.values() if not callable(source)], "takes", stored=False)
    yield from _keys(plan, gives.values(), "gives")
    for source in filter(callable, takes.values()):
        yield from _function(plan, source, "takes")
    for inner, outer in [*takes.items(), *gives.items()]:
        theirs, ours = child.codec.keys.get(inner), plan.codec.keys.get(outer)
        if theirs and ours and theirs.transient != ours.transient:
            yield f"{inner!r} and {outer!r} must both be Transient, or neither."
        if theirs and ours and inner == outer and theirs.reducer != ours.reducer:
            yield f"the shared key {inner!r} needs the same reducer in both graphs."


def review_faults(plan: Plan, review: reviews.Review) -> Faults:
    yield from _keys(plan, review.show, "show")
    yield from _keys(plan, review.edit, "edit")
    yield from _keys(plan, [review.into] if review.into else [], "into")
    if review.into in plan.codec.stored and not plan.codec.faults and not _holds_answers(plan.codec.keys[review.into]):
        yield f"into names {review.into!r}, whose type must be Answer, or a list of them with append."
    audiences = [review.assign, *(step.to for step in reviews.escalations(review))]
    for audience in audiences:
        is_named = isinstance(audience, Iterable | Model | Guest)
        if not (audience is None or audience is False or callable(audience) or is_named):
            yield f"it cannot be assigned to {audience!r}. Give a group's name, a Guest, or a function of state."
    for text in reviews.texts(review):
        if not callable(text):
            yield from _keys(plan, placeholders(text), "a placeholder")
    yield from secrecy.review_faults(plan, review)
    for function in reviews.functions(review):
        # Not the others: in a `check` or a title, ctx.user would be taken for the reviewer.
        has_user = any(function is audience for audience in audiences)
        yield from _function(plan, function, "a function of the review", has_user=has_user)
    for option in ("when", "check"):
        if getattr(review, option) is not None and not callable(getattr(review, option)):
            yield f"{option} takes a function of state."
    if reviews.APPROVE in (review.routes or {}):
        yield 'routes cannot hold "approve", which always takes the node\'s own way out.'
    yield from _targets(plan, plan.routes(review).values())
    decisions, escalations = reviews.decisions(review), list(reviews.escalations(review))
    last = escalations[-1].then if escalations else review.on_deadline
    for decision in [last, *(() if callable(review.labels) else review.labels or ())]:
        if decision not in decisions:
            yield f"{decision!r} is not one of the review's decisions. {_suggest(decision, decisions)}"
    for decision in decisions:
        yield from name_faults(decision)
    if escalations and review.deadline is None:
        yield "Escalate needs the review to have a deadline."
    if review.form is not None:
        if not (isinstance(review.form, type) and issubclass(review.form, BaseForm)):
            yield "form takes a Django Form class."
        elif set(getattr(review.form, "base_fields", ())) != set(review.edit):
            yield "the form's fields must be exactly the keys in edit."


def _holds_answers(key: Key) -> bool:
    sample = reviews.Answer(reviews.APPROVE, "", {}, None, datetime(2000, 1, 1, tzinfo=UTC))
    try:
        key.encode([sample] if key.reducer is append else sample, None)
    except InvalidState:
        return False
    return True


def budget_review_faults(plan: Plan, review: reviews.Review) -> Faults:
    yield from review_faults(plan, review)
    for option in ("edit", "form", "routes", "into", "when", "check"):
        if getattr(review, option):
            yield f"{option} does not apply to a budget's review, which can only be approved or rejected."


def _exit(plan: Plan, way: Exit) -> Faults:
    if way.source != START and way.source not in plan.nodes:
        yield f"there is no such node. {_suggest(way.source, plan.nodes)}"
    if not way.targets:
        yield "it has no targets."
    yield from _targets(plan, [*way.targets.values(), *([way.join] if way.splits else [])])
    if way.choose is not None or way.kind == "route":
        yield from _function(plan, way.choose, "choose")
    if way.kind == "map":
        yield from _map(plan, way)
    for first in way.targets.values() if way.splits else ():
        reached = plan.reachable(first, stop=way.join)
        if first == way.join:
            yield f"the branch {_shown(first)} is also the join."
        elif END in reached or way.source in reached:
            yield f"the branch {first!r} can leave without passing its join, {_shown(way.join)}."


def _map(plan: Plan, way: Exit) -> Faults:
    yield from _keys(plan, [way.over], "over")
    yield from _keys(plan, [way.item], "item")
    if way.limit is not None:
        yield from _checked(count, way.limit, "limit")
    if (item := plan.codec.stored.get(way.item)) and item.reducer:
        yield f"the item key {way.item!r} cannot have a reducer."
    over = plan.codec.stored.get(way.over)
    if over and not plan.codec.faults and over.schema.get("type", "array") != "array":
        yield f"over names {way.over!r}, which is not a list."


def _reachability(plan: Plan) -> Faults:
    if START not in plan.exits:
        yield "Nothing follows START. Add graph.edge(START, first_step)."
        return
    reached = plan.reachable(START)
    yield from (f"Node {name!r} is unreachable from START." for name in plan.nodes if name not in reached)


def _targets(plan: Plan, names: Iterable[str]) -> Faults:
    for name in names:
        if name != END and name not in plan.nodes:
            yield f"it leads to the unknown node {name!r}. {_suggest(name, plan.nodes)}"


def _keys(plan: Plan, names: Iterable[str], option: str, *, stored: bool = True) -> Faults:
    if isinstance(names, str):
        yield f"{option} takes a list of keys: write [{names!r}]."
        return
    for name in names:
        if name not in plan.codec.keys:
            yield f"{option} names the unknown state key {name!r}. {_suggest(name, plan.codec.keys)}"
        elif stored and name not in plan.codec.stored:
            yield f"{option} names {name!r}, which is Transient."


def _function(plan: Plan, function: Any, what: str, *, is_step: bool = False, has_user: bool = False) -> Faults:
    if not callable(function):
        yield f"{what} must be callable, not {type(function).__name__}."
        return
    if is_async(function) and not is_step:
        yield f"{what} cannot be async."
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        yield f"{what} cannot be a generator. Return the update, and use ctx.emit for progress."
    try:
        declared = signature(function).parameters.values()
    except ValueError:
        yield f"{what} has no signature to read. Wrap it in a function."
        return
    if any(one.kind is one.POSITIONAL_ONLY and one.default is one.empty for one in declared):
        yield f"{what} gets its arguments by name, so none can be positional-only."
    for name, is_required in parameters(function).items():
        if name == "ctx" and not (is_step or has_user):
            yield f"{what} cannot take ctx, which only steps get, and a review's assign and a limit's key."
        elif is_required and name not in ("state", "ctx") and name not in plan.codec.keys:
            yield f"{what} takes {name!r}, which is no state key. {_suggest(name, plan.codec.keys)}"


def name_faults(name: Any) -> Faults:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name in (START, END, "*"):
        yield f"{name!r} is not a usable name. Use 1 to 100 characters, with no slash."


def _checked(check: Callable[[Any, str], object], value: Any, what: str) -> Faults:
    try:
        check(value, what)
    except InvalidGraph as error:
        yield str(error)


def _shown(name: str) -> str:
    return {START: "START", END: "END"}.get(name, repr(name))
