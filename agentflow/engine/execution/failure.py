"""Decides what follows an error: another attempt, `on_error`, a block or a failed run."""

import logging
import random
import time
import traceback
from typing import Any

from agentflow import event_loop
from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db.errors import Contended, Fenced, is_contention, is_crash, is_from_our_statement
from agentflow.engine.execution.commit import commit, in_step_transaction
from agentflow.engine.execution.context import current_step
from agentflow.engine.execution.side_writes import Journal
from agentflow.engine.execution.step_transaction import StepTransaction
from agentflow.engine.state import compatibility, drafts, visits
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints, status
from agentflow.engine.tree.transaction import Tree, fenced
from agentflow.engine.waits import budgets, questions
from agentflow.errors import InvalidGraph, _Diverged, _Misfit
from agentflow.graph import host
from agentflow.graph.nodes import Node
from agentflow.graph.outside_errors import retry_after
from agentflow.graph.policies import Failure, Recover
from agentflow.models import Run
from agentflow.models.run import UNDO

logger = logging.getLogger("agentflow")
MAX_RECOVERIES, _MOST_CONTENDED_ATTEMPTS = 10, 50
_LONGEST_CONTENTION_DELAY = 30
_MOST_LOADS_NOTED = 200


def record(visit: Visit, node: Node, error: BaseException, journal: Journal, *, lost: bool = False) -> Visit:
    """For a step's error, once its transaction has rolled back. `lost` says that its connection died."""
    run, plan = visit.run, visit.plan
    if not node.atomic and is_contention(error) and not is_from_our_statement(error):
        lost = True  # no rollback undoes what it did before its own query, so it is repeated no more than after a crash
    if event_loop.is_from_a_spare(error):
        error = Contended("another async step blocked the event loop to which this one's client belongs")
    if lost or _is_the_engines(error):
        return visit.on(stop(run, error, journal, lost=lost))
    failures = run._memo.failures + 1
    retry, on_error = node.retry or plan.retry, node.on_error or plan.on_error
    try:
        if retry and host.call_as("Retry's classify", retry._allows, error, failures):
            delay = max(retry._backoff(failures, random.random()), retry_after(error))
            with fenced(run) as (tree, locked):
                journal.write(tree, locked)
                checkpoints.remember(tree, locked, failures=failures)
                _try_again(tree, locked, error, delay, left=retry.attempts - failures)
            return visit.on(locked)
        if on_error and run.phase != UNDO:
            return _recover(visit, node, on_error, error, journal)
    except (Fenced, KeyboardInterrupt):
        raise
    except BaseException as another:
        error = another
    return visit.on(stop(run, error, journal))


def _is_the_engines(error: BaseException) -> bool:
    return isinstance(error, _Misfit) or is_contention(error) or is_crash(error)


def stop(claimed: Run, error: BaseException, journal: Journal | None = None, *, lost: bool = False) -> Run:
    """For an error that no policy of the graph handles."""
    with fenced(claimed) as (tree, run):
        if journal:
            journal.write(tree, run)
        if isinstance(error, _Diverged):
            tried = [*run._memo.diverged[-_MOST_LOADS_NOTED:], compatibility.top_plan(run).load_id]
            checkpoints.remember(tree, run, diverged=tried)
        if isinstance(error, _Misfit):
            status.block(tree, run, str(error))
        elif (lost or is_crash(error) or is_contention(error)) and not run.leased:
            tree.set(run, due=time.time())  # only its timer was being rung
        elif is_contention(error) and not lost and run.attempt < _MOST_CONTENDED_ATTEMPTS:
            _try_again(tree, run, error, _contention_delay(run.attempt))
        elif (lost or is_crash(error)) and run.crashes + 1 < setting("MAX_CRASHES"):
            tree.set(run, crashes=run.crashes + 1)
            _try_again(tree, run, error, 0)
        else:
            message = "Run %s failed at %r with %s. The message and traceback are on its page in the admin."
            logger.warning(message, run.pk, run._path(run.node), type(error).__name__)
            if not run.leased and (pending := questions.open_on(run)):
                questions.close(tree, pending, "withdrawn")
            visit = run.visit
            status.fail(tree, run, describe(error), _traceback(error))
            if run.visit == visit:  # or else it has turned to undoing
                tree.set(run, attempt=run.attempt + 1)
    return run


def _contention_delay(attempts: int) -> float:
    """Nothing at first, since the winner is usually done. Then long and random enough to part any number of rivals."""
    return 0 if attempts < 2 else random.uniform(0, min(0.1 * 2 ** min(attempts, 10), _LONGEST_CONTENTION_DELAY))


def _try_again(tree: Tree, run: Run, error: BaseException, delay: float, *, left: int | None = None) -> None:
    text = describe(error)
    tree.log(run, "retry", {"error": text, "delay": delay, "attempts_left": left})
    tree.set(run, attempt=run.attempt + 1, error=text, traceback=_traceback(error))
    status.wake(tree, run, due=time.time() + delay, reason=f"Waiting to try {run._path(run.node)} again after {text}")


def _recover(visit: Visit, node: Node, on_error: Any, error: BaseException, journal: Journal) -> Visit:
    """What `on_error` writes commits with its outcome, as a step's writes do."""
    recoveries = visit.run._memo.recoveries

    def decide() -> Recover | None:
        token = current_step.set(visit.run)
        try:
            outcome = host.call(on_error, Failure(error, node.name, visit.run.attempt + 1, visit.view()))
        finally:
            current_step.reset(token)
        if outcome is not None and not isinstance(outcome, Recover):
            raise InvalidGraph("on_error must return Recover.retry(...), .result(...), .give_up() or None.")
        return outcome

    def finish(outcome: Recover | None) -> Visit:
        if outcome is None or (outcome._again and recoveries >= MAX_RECOVERIES):
            return visit.on(stop(visit.run, error, journal))
        if outcome._gives_up:
            with fenced(visit.run) as (tree, run):
                journal.write(tree, run)
                status.give_up(tree, run, describe(error), _traceback(error))
            return visit.on(run)
        writer = visit.writer().update(outcome._update)
        delta = writer.finish()
        if not outcome._again:
            state = visits.changed(visit, delta, writer.transients)
            way = visits.out_of(visit.plan, node.name, state)
            cost = budgets.visit_cost(visit.run) or None
            return commit(visit, drafts.draft(visit, "step", node.name, delta, state, way, cost=cost), journal)
        with fenced(visit.run) as (tree, run):
            journal.write(tree, run)
            moved = checkpoints.write_within_visit(tree, visit.on(run), "edit", delta) if delta.keys else visit.on(run)
            checkpoints.remember(tree, run, recoveries=recoveries + 1)
            _try_again(tree, run, error, 0)
        return moved

    return in_step_transaction(visit.run, StepTransaction(journal.hold), decide, finish)


def describe(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be read)"
    return db.clean(f"{type(error).__name__}: {message}" if message else type(error).__name__, 2000)


def _traceback(error: BaseException) -> str:
    return db.clean("".join(traceback.format_exception(error))[-20_000:])
