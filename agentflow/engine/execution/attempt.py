"""One attempt at a step: call its function, and commit its writes with its checkpoint."""

import asyncio
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any

from agentflow import event_loop
from agentflow.engine import db
from agentflow.engine.db.errors import Fenced
from agentflow.engine.execution import failure, tracing
from agentflow.engine.execution.admission import when_admitted
from agentflow.engine.execution.commit import commit, in_step_transaction
from agentflow.engine.execution.context import Asking, StepContext, current_step
from agentflow.engine.execution.lease import Lease
from agentflow.engine.execution.side_writes import Journal
from agentflow.engine.execution.step_transaction import StepTransaction
from agentflow.engine.execution.watch import Call
from agentflow.engine.state import drafts, reviews, visits
from agentflow.engine.state.drafts import Draft
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import effects
from agentflow.engine.tree.transaction import fenced
from agentflow.engine.waits import budgets, questions
from agentflow.errors import InvalidGraph, InvalidState, StepTimeout
from agentflow.graph import host
from agentflow.graph.context import Pause, current_pauses
from agentflow.graph.functions import arguments, evaluate, parameters
from agentflow.graph.nodes import Node
from agentflow.graph.policies import amount
from agentflow.models import Run

_ASYNC_GRACE = 0.5  # an async step cancels itself at its timeout, which is gentler than ending its session


def run_step(visit: Visit, node: Node, lease: Lease) -> Visit:
    estimate = Decimal(0) if node.cost is None else amount(evaluate(node.cost, visit.view()), "The step's cost")

    def attempt(visit: Visit) -> Visit:
        if estimate or visit.run._options.budgeted:
            lease.end_step()  # it waits for the tree's lock
            visit = budgets.reserve(visit, estimate)
            lease.begin_step()
        return Attempt(visit, node, lease, estimate).run() if visit.run.leased else visit

    return when_admitted(visit, node, lease, attempt)


class Attempt:
    def __init__(self, visit: Visit, node: Node, lease: Lease, estimate: Decimal) -> None:
        self._visit, self._node, self._lease = visit, node, lease
        self._transaction: StepTransaction | None = None
        self._connection: Any = None
        self._places = lease.places
        self.effect: int | None = None
        """Its row, while it may act outside any transaction."""
        self.journal = Journal(visit.run, live=lease.shared, holder=self, flushed=lease.report)
        self._ctx = StepContext(visit, node, self.journal, estimate)
        self._grace = _ASYNC_GRACE if node.is_async else 0
        self._start_clock()
        if node.is_async and "ctx" in parameters(node.action):
            self._ctx._load_user()  # an event loop may not query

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
            if self._lease.watch.has_expired:
                raise Fenced
            if isinstance(error, Fenced | KeyboardInterrupt):
                raise error
            if pause := next((one for one in (*self._ctx._pauses, error) if isinstance(one, Pause)), None):
                return self._pause(pause)
            if self._node.on_error or self._visit.plan.on_error:
                self._lease.keep_connection()
            return failure.record(self._visit, self._node, error, self.journal, lost=lost)
        except (Fenced, KeyboardInterrupt):
            if not (self._transaction and self._transaction.committed):
                self.journal.take().write_late()
            raise

    def holds_locks(self) -> bool:
        return self._transaction is not None and self._transaction.is_used

    def holds_connection(self) -> bool:
        return self.holds_locks() if self._node.atomic else self._connection.in_atomic_block

    def _atomically(self) -> Visit:
        self._lease.keep_connection()
        self._transaction = StepTransaction(self.journal.hold)
        return in_step_transaction(self._visit.run, self._transaction, self._work, self._commit)

    def _commit(self, checkpoint: Draft) -> Visit:
        return commit(self._visit, checkpoint, self.journal, can_undo=self._node.undo is not None)

    def _work(self) -> Draft:
        with self._timed():
            return self._draft(self._call(self._arguments()))

    def _outside_transaction(self) -> Visit:
        given = host.call_as(f"a validator of the inputs of {self._ctx.path!r}", self._arguments)
        if self._node.undo:
            self._put_in_doubt()
        with self._lease.disconnected():
            self._connection = db.connection()
            with self._connection.execute_wrapper(self._refuse_once_paused), self._timed():
                update = self._call(given)
        draft = partial(host.call_as, f"the reducers or the route after {self._ctx.path!r}", self._draft, update)
        if self._may_store_files(update):  # they must be held only if the checkpoint commits
            self._lease.keep_connection()
            self._transaction = StepTransaction(self.journal.hold)
            return in_step_transaction(self._visit.run, self._transaction, draft, self._commit)
        return self._commit(draft())

    def _may_store_files(self, update: Any) -> bool:
        codec = self._visit.plan.codec
        if not (codec.has_files and isinstance(update, Mapping)):
            return False
        return any(key.has_files and name in update for name, key in codec.stored.items())

    def _put_in_doubt(self) -> None:
        """From here on the step may have acted, whatever becomes of this attempt."""
        visit = self._visit
        for name in visits.missing_inputs(visit, self._node.undo):
            raise InvalidGraph(
                f"The undo of {self._ctx.path!r} needs {name!r}, which the state lacks before the step, so a call that "
                "is in doubt could not be undone. Give the parameter a default, and use ctx.undoing.idempotency_key."
            )
        with fenced(visit.run) as (tree, _):
            self.effect = effects.record(tree, visit.run, self._node.name, visit.frame.id, in_doubt=True).pk
        self._start_clock()  # the wait for the lock is not the step's time

    def _start_clock(self) -> None:
        self._started = time.monotonic()
        self._deadline = self._ctx._deadline = self._started + self._lease.watch.timeout

    @contextmanager
    def _timed(self) -> Iterator[None]:
        try:
            with self._lease.watch.timing(f"the step {self._ctx.path!r}", is_step=True, grace=self._grace):
                yield
        finally:
            self._stop()

    def _refuse_once_paused(self, execute: Any, *statement: Any) -> Any:
        """No rollback would undo what a step writes after it has caught its own pause."""
        if self._ctx._pauses:
            raise self._ctx._pauses[0]
        return execute(*statement)

    def _arguments(self) -> dict[str, Any]:
        given = arguments(self._node.action, self._visit.view(), self._ctx)
        if (
            self._node.is_async and "state" in given
        ):  # an event loop may not query, so nothing is left to be loaded later
            given["state"] = MappingProxyType(dict(given["state"]))
        return given

    def _call(self, given: dict[str, Any]) -> Any:
        call: Callable[[], Any] = partial(self._call_function, given)
        for hook in reversed(self._visit.plan.hooks):
            call = partial(hook, self._ctx, call)
        with self._marked():
            update = call()
        if self._ctx._pauses:
            raise self._ctx._pauses[0]
        if time.monotonic() > self._deadline + self._grace:
            raise self._timed_out()
        return update

    def _call_function(self, given: dict[str, Any]) -> Any:
        if self._places and not self._node.is_async:
            self._places.start()
        result = self._node.action(**given)
        return event_loop.run(self._await, result) if inspect.isawaitable(result) else result

    async def _await(self, result: Any) -> Any:
        if self._places:
            self._places.start()
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()) as limit:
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
        visit, node = self._visit, self._node
        writer = visit.writer().update(update)
        delta = writer.finish()
        state = visits.changed(visit, delta, writer.transients)
        for name in visits.missing_inputs(visit, node.undo, state) if node.undo and node.atomic else ():
            raise InvalidState(
                f"The undo of {self._ctx.path!r} needs {name!r}, which the state lacks after the step. "
                "Set it by then, or give the parameter a default.",
                name,
            )
        way = visits.out_of(visit.plan, node.name, state)
        return drafts.draft(visit, "step", node.name, delta, state, way, **self._figures())

    def _figures(self) -> dict[str, Any]:
        return {"seconds": time.monotonic() - self._started, "cost": self._ctx._cost or None}

    def _stop(self) -> None:
        """Ends the step's part."""
        self._ctx._ended = True
        self._lease.end_step()
        self.journal.hold()
        if effect := self.effect:
            self.effect = None
            self.journal.add("settled", None, effect)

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
        timeout = self._lease.watch.timeout
        return StepTimeout(f"The step {self._ctx.path!r} ran past its timeout of {timeout:g} seconds.")

    def time_out(self, call: Call) -> Run:
        """Called on another thread, once the attempt's own has been cut off."""
        if self._transaction and self._transaction.committed:
            self._transaction.run_hooks()
            return self._visit.run
        self._stop()
        journal = self.journal.take()
        try:
            if call.is_step:
                return failure.record(self._visit, self._node, call.timed_out(), journal).run
            return failure.stop(self._visit.run, call.timed_out(), journal)
        except Fenced:
            if call.is_step:
                journal.write_late()
            raise
