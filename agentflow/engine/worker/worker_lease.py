"""A claim that is worked on one of a shift's threads, with a lent connection, under the keeper's eye."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial
from typing import Protocol

from django.db import connections

from agentflow.engine import db
from agentflow.engine.db import prepared
from agentflow.engine.db.connections import Loan, close
from agentflow.engine.db.sessions import Sessions
from agentflow.engine.execution import driver
from agentflow.engine.execution.lease import InFlight, Lease
from agentflow.engine.execution.watch import Call
from agentflow.engine.worker import process
from agentflow.engine.worker.keeper import keeper
from agentflow.engine.worker.stalls import whereabouts
from agentflow.engine.worker.thread_pool import threads
from agentflow.models import Run

logger = logging.getLogger("agentflow")
# Outside a step, a thread that stays this long in the host's code, or in ours, no longer holds up other runs.
_HOST_STALL, _OWN_STALL = 0.1, 1.0


class Crew(Protocol):
    """What a lease needs of its shift."""

    in_flight: set["WorkerLease"]
    steps: threading.Semaphore

    def turn_is_over(self, lease: "WorkerLease") -> bool: ...

    def stir(self) -> object: ...


class WorkerLease(Lease):
    loan: Loan

    def __init__(self, run: Run, crew: Crew) -> None:
        super().__init__(run, shared=True, ended=keeper.drop)
        self._crew, self._sessions = crew, Sessions(run)
        self.loan = Loan(self._sessions, self._in_hosts_code_for)
        self.started = time.monotonic()
        self.is_stalled = False
        self._room: list[bool] = []  # a list, since popping it is safe from any thread

    def start(self, work: Callable[[Lease], None] = driver.drive) -> None:
        self._crew.in_flight.add(self)
        keeper.keep(self)
        threads.run(lambda: Context().run(self._work, work))

    def _work(self, work: Callable[[Lease], None]) -> None:
        self.watch.thread = threading.get_ident()
        with self._sessions.of_this_thread(), prepared.wanted():
            try:
                self.loan.take()
                work(self)
            except BaseException as error:
                logger.warning("Lost run %s (%s). It goes on when its lease ends.", self.run.pk, type(error).__name__)
            finally:
                self.loan.give_back()
                for other in connections.all(initialized_only=True):
                    close(other)
                if not self.watch.has_expired:
                    self.abandon()

    def _in_hosts_code_for(self) -> float:
        return time.monotonic() - self.watch.since if self.watch.call else 0

    def serves(self, queue: str) -> bool:
        return queue == self.run.queue

    def turn_is_over(self) -> bool:
        return self._crew.turn_is_over(self)

    def begin_step(self) -> bool:
        if not self._crew.steps.acquire(blocking=False):  # another run took its place while it was stalled
            with self.disconnected():
                self._crew.steps.acquire()
        self._room.append(True)
        return not process.is_stopping()

    def end_step(self) -> None:
        with suppress(IndexError):
            self._room.pop()
            self._crew.steps.release()

    def keep_connection(self) -> None:
        self.loan.drop_permit()

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        self.loan.give_back()
        try:
            yield
        finally:
            close(db.connection())  # its own, if the step queried
            self.loan.take(permit=not self.watch.has_expired)

    def reconnect(self) -> bool:
        current = db.connection()
        is_pinned = current.vendor == "sqlite" and current.errors_occurred  # by a half-read cursor, to an old snapshot
        lost = super().reconnect()
        if is_pinned or self._sessions.has_ended(current):
            close(current)
        return lost

    def supervise(self, now: float) -> None:
        call, attempt = self.watch.call, self.attempt
        if call and (expired := self.watch.expire(now)):
            logger.warning("Run %s timed out in %s.", self.run.pk, whereabouts(self.watch))
            threads.run(partial(self._replace, expired, attempt))
        is_stalled = not (call and call.is_step) and now - self.watch.since > (_HOST_STALL if call else _OWN_STALL)
        if is_stalled:
            self.loan.drop_permit()
        if is_stalled != self.is_stalled:
            self.is_stalled = is_stalled
            self._crew.stir()

    def is_hung(self, now: float) -> bool:
        return self.is_stalled and now - self.watch.since > _OWN_STALL

    def _replace(self, call: Call, attempt: InFlight | None) -> None:
        """A thread cannot be stopped, so it is cut off and left behind, and another records the timeout."""
        try:
            self._sessions.end()
            heir = WorkerLease(self.watch.run, self._crew)
            heir.renew_at, heir.was_renewed, self.was_renewed = self.renew_at, self.was_renewed, False
            heir.watch.timeout, heir.attempt, heir.places = self.watch.timeout, attempt, self.places
            heir.start(partial(driver.time_out, call))
        finally:
            self.abandon()

    def abandon(self) -> None:
        super().abandon()
        self.end_step()
        self.loan.drop_permit()
        self._crew.in_flight.discard(self)
        self._crew.stir()
