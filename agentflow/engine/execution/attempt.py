"""One attempt at a step: call its function, and commit its writes with its checkpoint."""

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any

from asgiref.sync import async_to_sync

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db.connections import borrowed
from agentflow.engine.db.errors import Fenced
from agentflow.engine.execution import failure, tracing
from agentflow.engine.execution.commit import commit, in_step_transaction
from agentflow.engine.execution.context import Asking, StepContext, current_step
from agentflow.engine.execution.lease import Lease
from agentflow.engine.execution.side_writes import Journal
from agentflow.engine.execution.step_transaction import StepTransaction
from agentflow.engine.queue import claims
from agentflow.engine.state import drafts, reviews, visits
from agentflow.engine.state.drafts import Draft
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree.transaction import fenced
from agentflow.engine.waits import budgets, questions
from agentflow.errors import StepTimeout
from agentflow.graph.context import Pause, current_pauses
from agentflow.graph.functions import arguments, evaluate
from agentflow.graph.nodes import Node
from agentflow.graph.policies import amount, seconds

logger = logging.getLogger("agentflow")
_ASYNC_GRACE = 0.5  # an async step cancels itself at its timeout, which is gentler than ending its session


def run_step(visit: Visit, node: Node, lease: Lease) -> Visit:
    estimate = Decimal(0) if node.cost is None else amount(evaluate(node.cost, visit.view()), "The step's cost")
    if estimate or visit.run._options.budgeted:
        visit = budgets.reserve(visit, estimate)
        if not visit.run.leased:
            return visit
    return Attempt(visit, node, lease, estimate).run()


class Attempt:
    def __init__(self, visit: Visit, node: Node, lease: Lease, estimate: Decimal) -> None:
        self._visit, self._node, self._lease = visit, node, lease
        self._timeout = seconds(visit.plan.timeout if node.timeout is None else node.timeout, "timeout")
        self._started = time.monotonic()
        self.deadline = self._started + self._timeout + (_ASYNC_GRACE if node.is_async else 0)
        self.journal = Journal(visit.run, live=lease.shared, holds_locks=self._holds_locks, flushed=lease.report)
        self._ctx = StepContext(visit, node, self.journal, estimate, self._started + self._timeout)
        self._transaction: StepTransaction | None = None
        self._ending = threading.Lock()  # taken once: by the step when it returns, or by the keeper at its timeout
        self._returned = False

    def run(self) -> Visit:
        self._lease.attempt = self
        try:
            with tracing.span(self._visit.run):
                return self._atomically() if self._node.atomic else self._outside_transaction()
        except BaseException as error:
            return self._after(error)
        finally:
            self._lease.attempt = None

    def _after(self, error: BaseException) -> Visit:
        """Records why the attempt did not commit."""
        lost = self._lease.reconnect()
        self._visit.frame.state.decoded.clear()  # without cloning, the attempt may have changed them in place
        try:
            self._stop()
            if isinstance(error, Fenced | KeyboardInterrupt):
                raise error
            if pause := next((one for one in (*self._ctx._pauses, error) if isinstance(one, Pause)), None):
                return self._pause(pause)
            if self._node.on_error or self._visit.plan.on_error:
                self._lease.keep_connection()
            return failure.record(self._visit, self._node, error, self.journal, lost=lost)
        except (Fenced, KeyboardInterrupt):
            self.journal.take().write_late()
            raise

    def _holds_locks(self) -> bool:
        return self._transaction is not None and self._transaction.is_used

    def _atomically(self) -> Visit:
        self._lease.keep_connection()
        self._transaction = StepTransaction(self.journal.hold)
        finish = partial(commit, self._visit, journal=self.journal)
        return in_step_transaction(self._visit.run, self._transaction, self._work, finish)

    def _work(self) -> Draft:
        return self._draft(self._call(self._arguments()))

    def _outside_transaction(self) -> Visit:
        given = self._arguments()
        with self._lease.disconnected(), db.connection().execute_wrapper(self._refuse_once_paused):
            update = self._call(given)
            self._stop()
        return commit(self._visit, self._draft(update), self.journal)

    def _refuse_once_paused(self, execute: Any, *statement: Any) -> Any:
        """No rollback would undo what a step writes after it has caught its own pause."""
        if self._ctx._pauses:
            raise self._ctx._pauses[0]
        return execute(*statement)

    def _arguments(self) -> dict[str, Any]:
        given = arguments(self._node.action, self._visit.view(), self._ctx)
        if self._node.is_async:  # an event loop may not query, so nothing is left to be loaded later
            if "state" in given:
                given["state"] = MappingProxyType(dict(given["state"]))
            if "ctx" in given and not self._lease.shared:
                _ = self._ctx.user
        return given

    def _call(self, given: dict[str, Any]) -> Any:
        call: Callable[[], Any] = partial(self._call_function, given)
        for hook in reversed(self._visit.plan.hooks):
            call = partial(hook, self._ctx, call)
        with self._marked():
            update = call()
        if self._ctx._pauses:
            raise self._ctx._pauses[0]
        if time.monotonic() > self.deadline:
            raise self._timed_out()
        return update

    def _call_function(self, given: dict[str, Any]) -> Any:
        result = self._node.action(**given)
        return async_to_sync(self._await)(result) if inspect.isawaitable(result) else result

    async def _await(self, result: Any) -> Any:
        try:
            async with asyncio.timeout(self._started + self._timeout - time.monotonic()) as limit:
                return await result
        except TimeoutError:
            if limit.expired():
                raise self._timed_out() from None
            raise

    @contextmanager
    def _marked(self) -> Iterator[None]:
        step, pauses = current_step.set(self._visit.run), current_pauses.set(self._ctx._pauses)
        try:
            yield
        finally:
            current_pauses.reset(pauses)
            current_step.reset(step)

    def _draft(self, update: Any) -> Draft:
        visit, name = self._visit, self._node.name
        writer = visit.writer().update(update)
        delta = writer.finish()
        state = visits.changed(visit, delta, writer.transients)
        way = visits.out_of(visit.plan, name, state)
        self._stop()
        took = time.monotonic() - self._started
        return drafts.draft(visit, "step", name, delta, state, way, seconds=took, cost=self._ctx._cost or None)

    def _stop(self) -> None:
        """Ends the step's part. If the keeper has ended it first, this thread may do nothing more."""
        if not self._returned and not self._ending.acquire(blocking=False):
            raise Fenced
        self._returned = self._ctx._ended = True
        self.journal.hold()

    def _pause(self, pause: Pause) -> Visit:
        visit = self._visit
        try:
            question = reviews.compose(visit, pause.review, pause.key, "ask") if isinstance(pause, Asking) else None
        except Exception as error:
            return failure.record(visit, self._node, error, self.journal)
        with fenced(visit.run) as (tree, run):
            self.journal.write(tree, run)
            if question:
                questions.ask(tree, run, question)
            else:
                questions.pause(tree, run, str(pause))
        return visit.on(run)

    def _timed_out(self) -> StepTimeout:
        return StepTimeout(f"The step {self._ctx.path!r} ran past its timeout of {self._timeout:g} seconds.")

    def flush_soon(self) -> None:
        self.journal.flush_soon()

    def time_out(self) -> None:
        """Called by the keeper. The step's thread cannot be stopped, so it is fenced out and left behind."""
        if self._ending.acquire(blocking=False):
            self._ctx._ended = True
            threading.Thread(target=self._record_timeout, name="agentflow-timeout", daemon=True).start()
        elif time.monotonic() > self.deadline + max(self._timeout, setting("LEASE")):
            self._lease.abandon()  # on_error or a commit hook hangs, so the lease runs out as it does in a crash

    def _record_timeout(self) -> None:
        try:
            if self._transaction:
                self._transaction.abort()
            with borrowed():
                moved = failure.record(self._visit, self._node, self._timed_out(), self.journal.take())
                claims.hand_back(moved.run)
        except (Exception, Fenced) as error:
            logger.warning("Could not record the timeout of run %s (%s).", self._ctx.run_id, type(error).__name__)
        finally:
            self._lease.abandon()
