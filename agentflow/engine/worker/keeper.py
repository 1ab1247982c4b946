"""The thread that renews this process's leases, flushes their side writes and times their steps out."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db.connections import Loan, borrowed, close
from agentflow.engine.execution.lease import Lease
from agentflow.engine.queue import claims
from agentflow.models import Run

logger = logging.getLogger("agentflow")
_TICK, _LINGER_TICKS = 0.05, 40


class WorkerLease(Lease):
    """A claim that is worked on one of a shift's threads, with a lent connection."""

    def __init__(self, run: Run, is_over: Callable[["WorkerLease"], bool], done: Callable[["WorkerLease"], None]):
        super().__init__(run, shared=True, ended=keeper.drop)
        self.loan = Loan()
        self.started = time.monotonic()
        self._is_over, self._done = is_over, done

    def serves(self, queue: str) -> bool:
        return queue == self.run.queue

    def turn_is_over(self) -> bool:
        return self._is_over(self)

    def keep_connection(self) -> None:
        self.loan.drop_permit()

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        self.loan.give_back()
        try:
            yield
        finally:
            close(db.connection())  # its own, if the step queried
            self.loan.take()

    def enforce_timeout(self, now: float) -> None:
        if (attempt := self.attempt) and now > attempt.deadline:
            attempt.time_out()

    def abandon(self) -> None:
        super().abandon()
        self._done(self)


class Keeper:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._leases: set[Lease] = set()
        self._lock = threading.Lock()
        self._is_awake = False

    def keep(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)
            if not self._is_awake:
                self._is_awake = True
                threading.Thread(target=self._watch, name="agentflow-keeper", daemon=True).start()

    def drop(self, lease: Lease) -> None:
        with self._lock:
            self._leases.discard(lease)
        if lease.was_renewed and not db.is_postgres():
            lease.was_renewed = False
            claims.heartbeat_file(lease.run.pk).unlink(missing_ok=True)

    def _watch(self) -> None:
        idle = 0
        while True:
            time.sleep(_TICK)
            with self._lock:
                leases = list(self._leases)
                idle = 0 if leases else idle + 1
                if idle > _LINGER_TICKS:
                    self._is_awake = False
                    return
            try:
                self._tend(leases)
            except Exception as error:
                logger.warning("Could not renew leases (%s).", type(error).__name__)

    def _tend(self, leases: list[Lease]) -> None:
        now = time.monotonic()
        for lease in leases:
            lease.enforce_timeout(now)
            if attempt := lease.attempt:
                attempt.flush_soon()
        if not any(lease.renew_at <= now for lease in leases):
            return
        period = setting("LEASE") / 3
        due = [lease for lease in leases if lease.renew_at <= now + period / 2]
        for lease in due:
            lease.renew_at = now + period / 5  # soon again, if its row is locked or the database is away
        with borrowed():
            renewed = claims.renew([lease.run for lease in due])
        for lease in due:
            if lease.run.pk in renewed:
                lease.renew_at, lease.was_renewed = now + period, True


keeper = Keeper()
os.register_at_fork(after_in_child=keeper.reset)
