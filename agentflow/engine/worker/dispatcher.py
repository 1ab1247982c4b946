"""The django-q2 task. A shift claims whatever is due, works it on threads, then gives the worker back."""

import logging
import random
import threading
import time

from django_q.conf import Conf
from django_q.models import OrmQ
from django_q.signing import SignedPackage

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db import prepared
from agentflow.engine.db.connections import borrowed, close, pool
from agentflow.engine.queue import broker, claims
from agentflow.engine.state import loading
from agentflow.engine.worker import process, sweeper
from agentflow.engine.worker.worker_lease import WorkerLease
from agentflow.models import Run

logger = logging.getLogger("agentflow")
LINGER = 2 * broker.WINDOW
TURN = 0.25  # how long one run keeps a thread while others are waiting for one
SLICE = 1.0  # how long the host's own tasks wait, when no step is slow
LONG_SLICE = 5.0  # the same where the broker cannot show them
MOST_STALLED = 32  # threads beyond CONCURRENCY, for runs that are held up outside a step
_QUICKEST_POLL, _SLOWEST_POLL, _GATHER = 0.01, 0.1, 0.008


_last_ended = 0.0


def work(sent: float) -> None:
    if sent + broker.WINDOW < _last_ended:
        return  # it queued up behind an earlier shift, which did its work
    pool.keeps = True
    # Polling for a window after the message was sent is what lets its sender skip further ones meanwhile.
    shift = Shift(broker.own_queue(), linger=min(max(sent + LINGER - time.time(), 0), LINGER))
    with borrowed(), prepared.wanted():  # django-q2 closes this thread's own connection before each task
        shift.run()


class Shift:
    def __init__(self, name: str, *, linger: float) -> None:
        self._queue = name
        self._size: int = setting("CONCURRENCY")
        self._started = self._checked = time.monotonic()
        self._stay_until = self._started + linger
        self.in_flight: set[WorkerLease] = set()
        self.steps = threading.Semaphore(self._size)
        self._changed = threading.Event()
        self._closed_at: float | None = None
        self._host_is_waiting = self._is_crowded = False
        self._asked_for_help = self._counted_at = 0.0

    def run(self) -> None:
        global _last_ended
        broker.local_shift[self._queue] = self.stir
        try:
            self._work()
        finally:
            del broker.local_shift[self._queue]
        _last_ended = time.time()
        if (self._closed_at is not None or self._changed.is_set()) and not process.is_stopping():
            due = claims.next_due(self._queue)
            if due is not None and due <= time.time():
                broker.send(self._queue, behind_others=self._host_is_waiting)

    def _work(self) -> None:
        poll = _QUICKEST_POLL
        while True:
            self._changed.clear()
            was_busy = bool(self.in_flight)
            try:
                self._consider_closing()
                found = self._claim()
            except Exception as error:
                logger.warning("Could not claim work (%s).", type(error).__name__)
                close(db.connection())
                found, poll = False, _SLOWEST_POLL
            now = time.monotonic()
            if found or was_busy:
                self._stay_until = now + LINGER
            if not (found or was_busy or self.in_flight) and (self._closed_at is not None or now >= self._stay_until):
                return
            stirred = self._changed.wait(poll)
            if stirred and len(self.in_flight) > self._size // 2:
                time.sleep(_GATHER)  # one claim for several free threads costs much less than one for each
            poll = _QUICKEST_POLL if found or stirred or not self.in_flight else min(poll * 1.5, _SLOWEST_POLL)

    def _consider_closing(self) -> None:
        now = time.monotonic()
        if self._closed_at is None and process.is_stopping():
            self._closed_at = now
        if self._host_is_waiting or now - self._checked < SLICE:
            return
        self._checked = now
        self._host_is_waiting = _host_is_waiting()
        if self._closed_at is None and (self._host_is_waiting or now - self._started > LONG_SLICE):
            self._closed_at = now

    def _may_claim(self) -> bool:
        if process.is_stopping():
            return False
        if self._closed_at is None:
            return True
        # While a slow step holds the worker anyway, other runs need not wait behind it.
        now = time.monotonic()
        is_free = broker.is_orm() and not self._host_is_waiting
        slow_if_before = now - SLICE if is_free else self._closed_at
        is_held = any(one.started < slow_if_before or one.is_hung(now) for one in [*self.in_flight])
        return is_held and now - self._closed_at > TURN

    def _claim(self) -> bool:
        leases = [*self.in_flight]
        room = self._size - len(leases) + min(sum(one.is_stalled for one in leases), MOST_STALLED)
        if not self._may_claim():
            return False
        if room <= 0:
            if time.monotonic() - self._counted_at > _SLOWEST_POLL:
                due = claims.next_due(self._queue)
                self._note_crowding(due is not None and due <= time.time())
            return False
        sweeper.unblock_for_shift(room)
        runs = claims.claim(room, queue=self._queue)
        self._note_crowding(len(runs) == room > 1)  # first, so that another worker wakes meanwhile
        starting: list[Run] = []
        for run in runs:  # all are handed back before any starts, since that one may kill the process
            if self._would_share_blame(run, starting):
                claims.hand_back(run, delay=random.uniform(0.1, 1))
            else:
                starting.append(run)
        loading.warm(starting)
        for run in starting:
            WorkerLease(run, self).start()
        return bool(runs)

    def _note_crowding(self, crowded: bool) -> None:
        self._is_crowded, self._counted_at = crowded, time.monotonic()
        if crowded and Conf.WORKERS > 1 and time.monotonic() - self._asked_for_help > SLICE:
            self._asked_for_help = time.monotonic()
            broker.send(self._queue)

    def _would_share_blame(self, run: Run, starting: list[Run]) -> bool:
        """A step that kills its process takes its neighbours with it. So a last attempt has none that has crashed."""
        if not (run.crashes and run.leased):
            return False
        neighbours = [*starting, *(one.watch.run for one in [*self.in_flight])]
        crashes = [one.crashes for one in neighbours if one.crashes]
        return bool(crashes) and setting("MAX_CRASHES") - 1 in (run.crashes, *crashes)

    def turn_is_over(self, lease: WorkerLease) -> bool:
        if process.is_stopping():
            return True
        if self._closed_at is not None and (lease.started < self._closed_at or not self._may_claim()):
            return True
        return self._is_crowded and time.monotonic() - lease.started > TURN

    def stir(self) -> bool:
        """Makes it look for work, and says whether it will take any."""
        self._changed.set()
        return self._closed_at is None


def _host_is_waiting() -> bool:
    if not broker.is_orm():
        return False
    messages = OrmQ.objects.using(Conf.ORM).filter(key=Conf.CLUSTER_NAME).order_by("-id")
    try:
        return any(
            SignedPackage.loads(one)["func"] != broker.TASK for one in messages.values_list("payload", flat=True)[:400]
        )
    except Exception:  # not a message that we could have sent
        return True
