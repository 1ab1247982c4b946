"""Matches a stored run with the code as it is today."""

from typing import Any

from django.db.models import Min

from agentflow.engine import db
from agentflow.engine.state import loading, sealing
from agentflow.engine.state.loading import Frame
from agentflow.engine.state.visits import Visit, missing_inputs
from agentflow.errors import _Misfit
from agentflow.graph import details, host, secret
from agentflow.graph.codec import loads
from agentflow.graph.nodes import Node
from agentflow.graph.plain import dumps, dumps_exact
from agentflow.graph.plan import Plan
from agentflow.graph.registry import GRAPHS
from agentflow.graph.state import Delta, check_fit
from agentflow.models import Run
from agentflow.models.effect import Effect, to_undo
from agentflow.models.planner import UNRELEASED
from agentflow.models.run import BEGIN, JOIN, RETURN, SPLIT, UNDO


def top_plan(run: Run) -> Plan:
    if run.graph not in GRAPHS:
        raise _Misfit(f"No graph named {run.graph!r} is registered. Restore it, or cancel the run.")
    return GRAPHS[run.graph]._plan


def plan_for(run: Run, *, place: bool = True) -> Plan:
    """The run's graph or subgraph. With `place`, it must also still have the node where the run stands."""
    top = top_plan(run)
    plan = top.subgraph(run.scope)
    if run._version > plan.version:
        raise _Misfit(f"The run is at version {run._version} of {plan.name!r}, and this code has {plan.version}.")
    if run.join:
        split = plan.split(run.split)
        if split.kind != run.role:
            raise _Misfit(f"The {run.role} after {run.split!r} has become a {split.kind}.")
        if not place or run.status == "completed" or run.node == run.join:
            return plan
        if run.structure_id != top.digest and plan.current_name(run.node) not in {
            split.join,
            *plan.branch_nodes(split),
        }:
            raise _Misfit(f"Node {run.node!r} is no longer in a branch of the {run.role} after {run.split!r}.")
    if place and run.phase in (SPLIT, JOIN):
        plan.split(run.node)
    elif place and run.phase == RETURN:
        plan.subgraph(run.node)
    elif place and run.phase not in (BEGIN, UNDO):
        plan.current_name(run.node)
    return plan


def upgraded(plan: Plan, version: int, values: dict[str, Any]) -> dict[str, Any]:
    if version > plan.version:
        raise _Misfit(f"The state is at version {version} of {plan.name!r}, and this code has {plan.version}.")
    if version == plan.version or plan.upgrade is None:
        return values
    values = {name: secret.opened(name, plain) for name, plain in values.items()}
    try:
        new = dict(loads(dumps_exact(dict(host.call(plan.upgrade, version, loads(dumps_exact(values)))))))
    except Exception as error:
        cause = db.clean(f"{type(error).__name__}: {error}", 500)
        raise _Misfit(f"upgrade() of {plan.name!r} failed on state from version {version}. {cause}") from error
    _check_rows(plan, values, new)
    return new


def _check_rows(plan: Plan, old: dict[str, Any], new: dict[str, Any]) -> None:
    """A bare key that has lost its database would load a different row."""
    if not (before := sum(dumps(details.gathered(plain)).count('"db":"') for plain in old.values())):
        return
    keys = [key for name, key in plan.codec.stored.items() if name in new and key.has_refs]
    is_reshaped = any(key.name not in old or dumps(old[key.name]) != dumps(new[key.name]) for key in keys)
    if is_reshaped and sum(details.rows_elsewhere(key.decode(new[key.name], None)) for key in keys) < before:
        raise _Misfit(
            f"upgrade() of {plan.name!r} loses the database of a Ref to a row outside its usual one. "
            "Move the value that holds it whole, and drop such a key in an upgrade that changes no other Ref."
        )


def upgrade_delta(plan: Plan, frame: Frame) -> Delta | None:
    """What carries a stored state to the present version, if it is older. Raises if the result does not fit."""
    old = frame.state.values
    new = upgraded(plan, frame.version, old) if frame.id else old
    check_fit(plan.codec, new)
    if frame.id is None or frame.version == plan.version:
        return None
    kept = {name: name for name in new if name in old and sealing.are_same(name, old[name], new[name])}
    return Delta(take=kept, set={name: value for name, value in new.items() if name not in kept})


def misfit(run: Run) -> str | None:
    """Why this code cannot move the run, if it cannot."""
    try:
        plan = plan_for(run)
        if run.status == "blocked" and top_plan(run).load_id in run._memo.diverged:
            return run.reason
        if sealing.version_bit(run, plan):
            sealing.check(Visit(run, plan, loading.load(run.head_id, run)))
        if run.phase == UNDO:
            undo_of(run, Effect.objects.get(pk=run._memo.undoing or 0))
            return None
        upgrade_delta(plan, loading.load(run.head_id if run.head_id else _memory_head(run), run))
        check_children(run)
        if run.phase == BEGIN:
            stored_input(plan, run)
    except _Misfit as error:
        return str(error)
    return None


def undo_of(root: Run, effect: Effect) -> tuple[Visit, Node]:
    """The effect's step, and its state as this code reads it."""
    plan = top_plan(root).subgraph(effect.scope)
    node, frame = plan.node(effect.node), loading.load_going_back(effect.checkpoint_id)
    if node.undo is None:
        raise _Misfit(f"The step {effect.path!r} no longer has an undo. Restore it, or cancel with undo=False.")
    delta = upgrade_delta(plan, frame)
    return Visit(root, plan, Frame(state=frame.state.after(delta)) if delta else frame), node


def undo_misfit(root: Run) -> str | None:
    """Why this code could not undo what the run has done, if it could not. It tries each step's first visit."""
    firsts = to_undo(root).order_by().values("scope", "node").annotate(first=Min("pk")).values_list("first")
    for effect in Effect.objects.filter(pk__in=firsts) if root._options.undoable else ():
        try:
            visit, node = undo_of(root, effect)
        except _Misfit as error:
            return f"It could not be undone. {error}"
        for name in () if effect.in_doubt else missing_inputs(visit, node.undo):
            return f"It could not be undone. The undo of {effect.path!r} needs {name!r}, which that visit lacks."
    return None


def stored_input(plan: Plan, run: Run) -> dict[str, Any]:
    """The input of a run that has not begun, as this code would have stored it."""
    memo = run._memo
    given = upgraded(plan, memo.version or run._version, dict(memo.input or ()))
    if not run._state.adding:  # a run that is being started has just had its input checked
        check_fit(plan.codec, given)
    return given


def check_children(run: Run) -> None:
    """Raises if what finished children wrote under other code cannot be merged under this."""
    if run.phase in (JOIN, RETURN):
        finished = Run.objects.filter(parent=run.pk, status="completed", batch=run.visit)
        for child in finished.exclude(structure=top_plan(run).digest):
            upgrade_delta(plan_for(child, place=False), loading.load(child.head_id, child))


def _memory_head(run: Run) -> Any:
    memory = remembered(run)
    return memory.head_id if memory else None


def remembered(run: Run) -> Run | None:
    """The run whose state a new one on a `release=False` thread continues from."""
    if not run._options.keep:
        return None
    thread = Run.objects.filter(UNRELEASED, graph=run.graph, thread=run.thread, parent=None)
    return thread.filter(status="completed", ended_at__isnull=False).order_by("-ended_at", "-id").first()


def is_current(visit: Visit) -> bool:
    return visit.run.structure_id == top_plan(visit.run).digest and visit.run._version == visit.plan.version


def visit_of(run: Run, *, place: bool = True) -> Visit:
    return Visit(run, plan_for(run, place=place), loading.load(run.head_id, run))
