"""Moves one claimed run, visit by visit, until it stops or its turn is over."""

import decimal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from django.utils import timezone, translation

from agentflow.conf import setting
from agentflow.engine.commands import answering
from agentflow.engine.commands.starting import begin
from agentflow.engine.db import sessions
from agentflow.engine.db.connections import current_loan
from agentflow.engine.db.errors import Fenced
from agentflow.engine.execution import admission, failure, splitting, undoing, waiting
from agentflow.engine.execution.attempt import run_step
from agentflow.engine.execution.joining import merge
from agentflow.engine.execution.lease import Lease, go_to_its_queue
from agentflow.engine.execution.watch import DEFAULT_TIMEOUT, Call
from agentflow.engine.queue import claims
from agentflow.engine.state import compatibility, drafts, loading, reviews, sealing, visits
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints, status
from agentflow.engine.tree.transaction import fenced
from agentflow.engine.waits import parking, questions, upgrade
from agentflow.errors import MissingInput, StepLimitExceeded
from agentflow.graph import host
from agentflow.graph.functions import evaluate
from agentflow.graph.nodes import Node
from agentflow.graph.plan import Plan
from agentflow.graph.registry import find_plan
from agentflow.graph.review import keys_read
from agentflow.graph.state import Delta
from agentflow.models import Run
from agentflow.models.run import BEGIN, ENTER, JOIN, LEAVE, RETURN, SPLIT, UNDO

T = TypeVar("T")


def drive(lease: Lease) -> None:
    """If even a failure cannot be recorded, the error escapes, and the run is recovered when its lease ends."""
    _from_the_defaults(lease).run(_drive, lease)
    admission.drop_unused_call(lease)


def _from_the_defaults(lease: Lease) -> Context:
    """The caller's context, but for its language and time zone."""

    def prepare() -> None:
        translation.deactivate()
        timezone.deactivate()
        host.timer.set(lease.watch.timing)
        current_loan.set(lease.loan)

    context = copy_context()
    context.run(prepare)
    return context


def _drive(lease: Lease) -> None:
    run = lease.run
    with _recording_failure(lease):
        if run.status == "waiting":
            _apart(lease, run, _ring, run)
            return
        if run.crashes and lease.shared:
            sessions.end_lapsed()  # its last owner may be frozen, and hold rows that it needs
        if run.crashes >= setting("MAX_CRASHES"):
            _apart(lease, run, _give_up, run)
            return
        visit = _apart(lease, run, _current, run)
        while True:
            visit = _apart(lease, visit.run, _move, visit, lease, plan=visit.plan)
            run = lease.watch.run = visit.run
            if not run.leased or not lease.serves(run.queue) or lease.turn_is_over():
                break
        if run.status != "completed":
            loading.cache.put(visit.frame)
        claims.hand_back(run)


def time_out(call: Call, lease: Lease) -> None:
    """Takes up a claim whose thread was left behind in the host's code."""

    def record() -> Run:
        return lease.attempt.time_out(call) if lease.attempt else failure.stop(lease.run, call.timed_out())

    with _recording_failure(lease):
        try:
            run = _from_the_defaults(lease).run(_apart, lease, lease.run, record)
        except Fenced:  # or it had committed, and only a hook hangs
            run = lease.run
        if not lease.watch.has_expired:
            claims.hand_back(run)
    admission.leave(lease)


@contextmanager
def _recording_failure(lease: Lease) -> Iterator[None]:
    with suppress(Fenced):
        try:
            yield
        except KeyboardInterrupt:
            claims.hand_back(lease.watch.run)
            raise
        except Fenced:
            raise
        except BaseException as error:
            run, lost = lease.watch.run, lease.reconnect()
            _apart(lease, run, partial(failure.stop, run, error, lost=lost))


def _apart(lease: Lease, run: Run, move: Callable[..., T], *args: Any, plan: Plan | None = None) -> T:
    """Makes one move under the node's timeout. Whatever it activates is forgotten."""
    lease.watch.begin_move(run, _timeout(run, plan or find_plan(run.graph, run.scope)))
    context = copy_context()
    context.run(decimal.setcontext, decimal.getcontext().copy())
    return context.run(move, *args)


def _timeout(run: Run, plan: Plan | None) -> float:
    return DEFAULT_TIMEOUT if plan is None else plan.timeout_of(plan.nodes.get(run.node))


def _current(run: Run) -> Visit:
    visit = compatibility.visit_of(run)
    if run.phase == UNDO or compatibility.is_current(visit):  # an undo reads only the state of its own visit
        sealing.check(visit)
        return visit
    with fenced(run) as (tree, locked):
        return upgrade.adopt(tree, visit.on(locked))


def _give_up(claimed: Run) -> None:
    with fenced(claimed) as (tree, run):
        error = f"WorkerCrashed: its worker died or went silent in {run.crashes} attempts, which is MAX_CRASHES."
        status.fail(tree, run, error)


def _ring(claimed: Run) -> None:
    """A deadline has passed, or a sleep has ended."""
    with fenced(claimed) as (tree, run):
        if pending := questions.open_on(run):
            visit = upgrade.adopt(tree, compatibility.visit_of(run))
            if run.status == "waiting":  # an upgrade may have withdrawn the question
                answering.expire(tree, visit, pending)
        else:
            checkpoints.remember(tree, run, until=0)
            parking.unpark(tree, run, ahead=False)


def _move(visit: Visit, lease: Lease) -> Visit:
    run = visit.run
    if run.phase == UNDO:
        return undoing.undo(visit, lease)
    if run.phase in (JOIN, RETURN):
        return merge(visit)
    if run.phase == BEGIN:
        with fenced(run) as (tree, locked):
            return begin(tree, visit.on(locked))
    if _pause_reason(visit):
        with fenced(run) as (tree, locked):
            if reason := _pause_reason(visit.on(locked)):  # it may have been resumed since it was claimed
                questions.pause(tree, locked, reason)
        return visit.on(locked)
    if run.phase in (LEAVE, SPLIT):
        return _leave(visit)
    if visit.ends_at(run.node):
        with fenced(run) as (tree, locked):
            status.complete(tree, locked)
        return visit.on(locked)
    return _enter(visit, visit.plan.node(run.node), lease)


def _pause_reason(visit: Visit) -> str | None:
    run, memo = visit.run, visit.run._memo
    if memo.pause is not None:
        return memo.pause
    asked = run.pausing and not memo.stepping
    stops = asked or (not memo.resumed and drafts.is_breakpoint(run, run._options.pause_before, run.node))
    if stops and run.phase == ENTER and not visit.ends_at(run.node):
        return f"Paused before {run._path(run.node)}"
    return None


def _leave(visit: Visit) -> Visit:
    """Starts the branches that were chosen, or first chooses the way if that is still to do."""
    run, plan = visit.run, visit.plan
    source = plan.current_name(run.node)
    if run.phase == SPLIT and (split := plan.split(source)).kind == "parallel":
        chosen = visit.frame.following
        if chosen and set(chosen) <= set(split.targets.values()):
            return splitting.split(visit, chosen)
    way = visits.out_of(plan, source, visit.frame.state)
    if way.phase == SPLIT:
        return splitting.split(visit, way.following)
    with fenced(run) as (tree, locked):
        tree.set(locked, **visits.heading(plan, way))
    return visit.on(locked)


def _enter(visit: Visit, node: Node, lease: Lease) -> Visit:
    run, plan = visit.run, visit.plan
    go_to_its_queue(run, node, lease)  # the code may have moved the node
    if run.steps >= plan.max_steps:
        raise StepLimitExceeded(f"The run has taken {plan.max_steps} steps, which is max_steps of {plan.name!r}.")
    if node.optional and visits.missing_inputs(visit, node.action):
        return waiting.pass_on(visit, node, "skip")
    if (review := node.review) and answering.GATE not in run._memo.approvals:
        if review.when is None or evaluate(review.when, visit.view()):
            for name in visits.missing_inputs(visit, node.action) if node.kind == "step" else ():
                if name not in (*review.edit, review.into):  # nobody is asked to approve a step that cannot run
                    raise MissingInput(name)
            question = reviews.compose(visit, review, node.name, "node" if node.kind == "review" else "gate")
            with fenced(run) as (tree, locked):
                questions.ask(tree, locked, question)
            return visit.on(locked)
        if node.kind == "review":
            return waiting.pass_on(visit, node, "skip", Delta(guards=plan.stored_keys(keys_read(review))))
    if node.kind == "step":
        return run_step(visit, node, lease)
    if node.kind == "subgraph":
        return splitting.enter_subgraph(visit, node)
    if node.kind == "wait":
        return waiting.receive(visit, node)
    return waiting.sleep(visit, node) if node.kind == "sleep" else waiting.pass_on(visit, node, "skip")
