"""What this code would do to a live run that fits it, but that began under other code."""

from dataclasses import replace
from functools import lru_cache

from django.db import transaction

from agentflow.engine.state import compatibility, loading, reviews
from agentflow.engine.state.visits import Visit
from agentflow.graph.functions import evaluate
from agentflow.graph.needs import Lack
from agentflow.graph.state import Delta
from agentflow.models import PendingResponse, Run
from agentflow.models.base import alias
from agentflow.models.run import ENTER, JOIN, LEAVE, RETURN, SPLIT

_lack = lru_cache(maxsize=1024)(Lack)


def missing_input(run: Run) -> str | None:
    """What the run is bound to fail for want of. At a pause, a person can still supply anything."""
    options = run._options
    if run.head_id is None or run.pausing or options.pause_before or options.pause_after:
        return None
    visit = _upgraded(run)
    for key in visit.plan.codec.stored:
        if key not in visit.frame.state.values and (needy := _needy(visit, key)) and not _may_arrive(run, key):
            return f"It has no {key!r}, which {needy} needs, and nothing on the way can set it."
    return None


def _needy(visit: Visit, key: str) -> str:
    run, plan, lack = visit.run, visit.plan, _lack(visit.plan, key)
    name = plan.current_name(run.node)
    if run.phase == ENTER:
        return "" if visit.ends_at(name) else lack.entering(name)
    if run.phase == JOIN:
        return lack.joining(plan.split(name))
    is_leaving = run.phase in (LEAVE, SPLIT) or (run.phase == RETURN and not lack.could_set(plan.nodes[name]))
    return lack.after(name) if is_leaving else ""


def _may_arrive(run: Run, key: str) -> bool:
    """From a question or a branch that dates from the old code."""
    for pending in run.pending:
        if pending.kind == "interrupt" or key in (*pending._terms.edit, pending._terms.into):
            return True
    branches = Run.objects.filter(parent=run.pk, batch=run.visit) if run.phase == JOIN else ()
    return any(key in loading.load(child.head_id, child).state.values for child in branches)


def stale_terms(run: Run, pending: PendingResponse) -> str | None:
    """How an open question differs from the one that this code would ask."""
    terms, visit = pending._terms, _upgraded(run)
    review = visit.plan.node(visit.run.node).review if terms.role in ("node", "gate") else None
    if review is None:
        return None
    view = visit.view(visit.frame.state.after(Delta(set=terms.changes)))
    try:
        with transaction.atomic(using=alias()):
            quorum, assign = evaluate(review.quorum, view), evaluate(review.assign, view)
            audience, people = reviews.audience(review, assign), reviews.assignees(assign)
            # A reviewer's change never lowers the quorum.
            is_same = quorum <= terms.quorum if terms.changes else quorum == terms.quorum
            transaction.set_rollback(True, using=alias())  # `assign` may count whose turn it is
    except Exception as error:
        return f"The quorum or assign of {pending.path!r} raises {type(error).__name__} on this run's state."
    found = [] if is_same else [f"its quorum is {terms.quorum}, where this code has {quorum}"]
    if not terms.handed and not (audience == pending.audience and reviews.are_same(people, reviews.put_to(pending))):
        found.append("this code would assign it to others")
    return f"The open question {pending.path!r} keeps its old terms: {', and '.join(found)}." if found else None


def _upgraded(run: Run) -> Visit:
    visit = compatibility.visit_of(run)
    if visit.frame.version == visit.plan.version:
        return visit
    state = visit.frame.state.after(compatibility.upgrade_delta(visit.plan, visit.frame) or Delta())
    return replace(visit, frame=replace(visit.frame, state=state))
