"""This process's claims, and the keeper thread that renews them, flushes their journals and times their steps out."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from agentflow.conf import setting
from agentflow.engine import claim, db
from agentflow.engine.pool import Loan, borrowed, close
from agentflow.models import Run

if TYPE_CHECKING:
    from agentflow.engine.step import Attempt

logger = logging.getLogger("agentflow")
_TICK, _LINGER_TICKS = 0.05, 40


class Lease:
    """A claim that is worked on the caller's own connection, as `advance` does it."""

    def __init__(self, run: Run, *, shared: bool) -> None:
        self.run = run
        self.shared = shared
        """Whether other connections can see the run. Under a test's transaction they cannot."""
        self.attempt: Attempt | None = None
        self.renew_at = time.monotonic() + setting("LEASE") / 3
        self.was_renewed = False

    def serves(self, queue: str) -> bool:
        return True

    def turn_is_over(self) -> bool:
        return False

    def report(self) -> None:
        """Called when there may be new events."""

    def keep_connection(self) -> None:
        """Called before an atomic step."""

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """Surrounds an `atomic=False` step."""
        yield

    def reconnect(self) -> bool:
        """Replaces a dead connection after an error, and says whether there was one."""
        current = db.connection()
        if current.in_atomic_block:
            return False
        lost = current.errors_occurred and (current.connection is None or not current.is_usable())
        if lost or (current.errors_occurred and current.vendor == "sqlite" and self.shared):
            close(current)  # on SQLite, a half-read cursor would pin the old snapshot
        current.errors_occurred = False
        return lost

    def enforce_timeout(self, now: float) -> None:
        """Here a timeout is noticed only when the step returns."""

    def abandon(self) -> None:
        keeper.drop(self)


class WorkerLease(Lease):
    """A claim that is worked on one of a shift's threads, with a lent connection."""

    def __init__(self, run: Run, is_over: Callable[["WorkerLease"], bool], done: Callable[["WorkerLease"], None]):
        super().__init__(run, shared=True)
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
            claim.heartbeat_file(lease.run.pk).unlink(missing_ok=True)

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
                attempt.journal.flush_soon()
        if not any(lease.renew_at <= now for lease in leases):
            return
        period = setting("LEASE") / 3
        due = [lease for lease in leases if lease.renew_at <= now + period / 2]
        for lease in due:
            lease.renew_at = now + period / 5  # soon again, if its row is locked or the database is away
        with borrowed():
            renewed = claim.renew([lease.run for lease in due])
        for lease in due:
            if lease.run.pk in renewed:
                lease.renew_at, lease.was_renewed = now + period, True


keeper = Keeper()
os.register_at_fork(after_in_child=keeper.reset)
