"""Brings a locked run up to the present code, and asks again what that makes stale."""

from contextlib import suppress
from typing import Any

from django.db.models.signals import post_migrate

from agentflow.engine import db
from agentflow.engine.state import drafts, sealing
from agentflow.engine.state.compatibility import is_current, plan_for, top_plan, upgrade_delta, visit_of
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints
from agentflow.engine.tree.transaction import Tree, locked
from agentflow.engine.waits import parking, questions
from agentflow.errors import Conflict, _Misfit
from agentflow.graph import export
from agentflow.graph.codec import dumps
from agentflow.graph.plan import Plan
from agentflow.graph.state import Delta
from agentflow.models import Run
from agentflow.models.run import ENTER, NEEDS_FORMAT_2

_stored: set[str] = set()


def _forget_structures(**_: Any) -> None:
    _stored.clear()


post_migrate.connect(_forget_structures)  # also sent when a test empties the tables


def store_structure(tree: Tree, top: Plan) -> str:
    if top.digest not in _stored:
        sql = "INSERT INTO agentflow_structure (digest, content) VALUES (%s, %s) ON CONFLICT DO NOTHING"
        db.execute_all([(sql, [top.digest, dumps(export.to_json(top))])])
        tree.after_commit(_stored.add, top.digest)
    return top.digest


def adopt(tree: Tree, visit: Visit) -> Visit:
    """Brings a locked run up to the present code: its state is upgraded and checked, and its node renamed."""
    run, plan = visit.run, visit.plan
    sealing.check(visit)
    if is_current(visit):
        return visit
    if delta := upgrade_delta(plan, visit.frame):
        state = visit.frame.state.after(delta)
        dropped = visit.frame.state.values.keys() - state.values.keys()
        visit = checkpoints.write(tree, visit, drafts.draft(visit, "edit", "", delta, state, None))
        tree.log(run, "edited", {"checkpoint": run.head_id, "upgrade": [run._version, plan.version]})
        _void_stale_question(tree, run, delta, dropped)
    version = plan.version | run.version & NEEDS_FORMAT_2 | sealing.version_bit(run, plan)
    tree.set(run, version=version, structure_id=store_structure(tree, top_plan(run)))
    renamed = [node.name for node in plan.nodes.values() if run.node in node.aliases]
    tree.set(run, node=renamed[0] if renamed else run.node)
    return visit


def _void_stale_question(tree: Tree, run: Run, upgrade: Delta, dropped: set[str]) -> None:
    """A reviewer must not answer in the names or units of the old version, so the question is asked again."""
    approvals = run._memo.approvals
    for approval in approvals.values():
        approval["guards"] += upgrade.keys
    checkpoints.remember(tree, run, approvals=approvals)
    if (pending := questions.open_on(run)) and pending.kind == "review":
        terms, keys = pending._terms, plan_for(run, place=False).codec.stored
        named = {*terms.guards, *terms.edit, *filter(None, [terms.into])}
        if terms.changes or named & {*upgrade.keys, *dropped} or named - keys.keys():
            questions.close(tree, pending, "withdrawn")
            parking.unpark(tree, run)


def upgrade_if_old(run: Run) -> None:
    """Upgrades a waiting run in a transaction of its own. One that does not fit is left to whoever moves it."""
    with suppress(_Misfit):
        if run._version < plan_for(run).version:
            with locked(run) as (tree, current):
                if current.status == "waiting" and current.phase == ENTER:
                    adopt(tree, visit_of(current))


def adopt_for_verb(tree: Tree, run: Run, *, place: bool = True) -> Visit:
    try:
        return adopt(tree, visit_of(run, place=place))
    except _Misfit as error:
        raise Conflict(f"The run cannot go on as it stands. {error}") from None
