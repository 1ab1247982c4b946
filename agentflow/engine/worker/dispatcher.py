"""The django-q2 task. A shift claims whatever is due, works it on threads, then gives the worker back."""

import logging
import threading
import time

from django.db import connections
from django_q.conf import Conf
from django_q.models import OrmQ
from django_q.signing import SignedPackage

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db.connections import close, pool
from agentflow.engine.execution.driver import drive
from agentflow.engine.queue import broker, claims
from agentflow.engine.worker import sweeper
from agentflow.engine.worker.keeper import WorkerLease, keeper
from agentflow.engine.worker.thread_pool import threads
from agentflow.models import Run

logger = logging.getLogger("agentflow")
LINGER = 2 * broker.WINDOW
TURN = 0.25  # how long one run keeps a thread while others are waiting for one
SLICE = 1.0  # how long the host's own tasks wait, when no step is slow
LONG_SLICE = 5.0  # the same where the broker cannot show them. A worker also notices a shutdown only between shifts
OVERTIME = 30.0  # how long a shift that slow steps hold open keeps claiming, if the host has nothing waiting
_QUICKEST_POLL, _SLOWEST_POLL, _GATHER = 0.01, 0.1, 0.008


_last_ended = 0.0


def work(sent: float) -> None:
    if sent + broker.WINDOW < _last_ended:
        return  # it queued up behind an earlier shift, which did its work
    pool.keeps = True
    # Polling for a window after the message was sent is what lets its sender skip further ones meanwhile.
    Shift(broker.own_queue(), linger=min(max(sent + LINGER - time.time(), 0), LINGER)).run()


class Shift:
    def __init__(self, name: str, *, linger: float) -> None:
        self._queue = name
        self._size: int = setting("CONCURRENCY")
        self._started = self._checked = time.monotonic()
        self._stay_until = self._started + linger
        self._in_flight: set[WorkerLease] = set()
        self._changed = threading.Event()
        self._closed_at: float | None = None
        self._host_is_waiting = self._is_crowded = self._suspect_has_started = False
        self._suspect: WorkerLease | None = None
        self._asked_for_help = self._counted_at = 0.0

    def run(self) -> None:
        global _last_ended
        broker.local_shift[self._queue] = self._nudge
        try:
            self._work()
        finally:
            del broker.local_shift[self._queue]
        _last_ended = time.time()
        if self._closed_at is not None or self._changed.is_set():
            due = claims.next_due(self._queue)
            if due is not None and due <= time.time():
                broker.send(self._queue)

    def _work(self) -> None:
        poll = _QUICKEST_POLL
        while True:
            self._changed.clear()
            was_busy = bool(self._in_flight)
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
            if not (found or was_busy or self._in_flight) and (self._closed_at is not None or now >= self._stay_until):
                return
            stirred = self._changed.wait(poll)
            if stirred and len(self._in_flight) > self._size // 2:
                time.sleep(_GATHER)  # one claim for several free threads costs much less than one for each
            poll = _QUICKEST_POLL if found or stirred or not self._in_flight else min(poll * 1.5, _SLOWEST_POLL)

    def _consider_closing(self) -> None:
        now = time.monotonic()
        if self._host_is_waiting or now - self._checked < SLICE:
            return
        self._checked = now
        self._host_is_waiting = _host_is_waiting()
        if self._closed_at is None and (self._host_is_waiting or now - self._started > LONG_SLICE):
            self._closed_at = now

    def _may_claim(self) -> bool:
        if self._closed_at is None:
            return True
        # While a slow step holds the worker anyway, other runs need not wait behind it.
        now = time.monotonic()
        is_free = _sees_broker() and not self._host_is_waiting and now - self._started < OVERTIME
        slow_if_before = now - SLICE if is_free else self._closed_at
        return now - self._closed_at > TURN and any(one.started < slow_if_before for one in [*self._in_flight])

    def _claim(self) -> bool:
        if self._suspect and self._suspect_goes_first(self._suspect):
            return True
        room = self._size - len(self._in_flight)
        if not self._may_claim():
            return False
        if room == 0:
            if time.monotonic() - self._counted_at > _SLOWEST_POLL:
                due = claims.next_due(self._queue)
                self._note_crowding(due is not None and due <= time.time())
            return False
        sweeper.unblock_for_shift(room)
        runs = claims.claim(room, queue=self._queue)
        for run in runs:
            if not _is_suspect(run):
                self._start(self._lease(run))
            elif self._suspect is None:
                self._suspect = self._lease(run)
            else:
                claims.hand_back(run)
        self._note_crowding(len(runs) == room > 1)
        return bool(runs)

    def _note_crowding(self, crowded: bool) -> None:
        self._is_crowded, self._counted_at = crowded, time.monotonic()
        if crowded and Conf.WORKERS > 1 and time.monotonic() - self._asked_for_help > SLICE:
            self._asked_for_help = time.monotonic()
            broker.send(self._queue)

    def _suspect_goes_first(self, suspect: WorkerLease) -> bool:
        """A step that kills its process takes its neighbours with it, so a last attempt after crashes has none."""
        if not self._in_flight:
            if self._suspect_has_started:
                self._suspect = None
            else:
                self._start(suspect)
            self._suspect_has_started = not self._suspect_has_started
        return self._suspect is not None

    def _lease(self, run: Run) -> WorkerLease:
        lease = WorkerLease(run, self._turn_is_over, self._finished)
        keeper.keep(lease)
        return lease

    def _start(self, lease: WorkerLease) -> None:
        self._in_flight.add(lease)
        threads.run(lambda: _drive(lease))

    def _turn_is_over(self, lease: WorkerLease) -> bool:
        if self._suspect:
            return True
        if self._closed_at is not None and (lease.started < self._closed_at or not self._may_claim()):
            return True
        return self._is_crowded and time.monotonic() - lease.started > TURN

    def _finished(self, lease: WorkerLease) -> None:
        self._in_flight.discard(lease)
        self._changed.set()

    def _nudge(self) -> bool:
        self._changed.set()
        return self._closed_at is None and self._suspect is None


def _is_suspect(run: Run) -> bool:
    return run.leased and 0 < run.crashes == setting("MAX_CRASHES") - 1


def _drive(lease: WorkerLease) -> None:
    try:
        lease.loan.take()
        drive(lease)
    except BaseException as error:
        logger.warning("Lost run %s (%s). It goes on when its lease ends.", lease.run.pk, type(error).__name__)
    finally:
        lease.loan.give_back()
        for other in connections.all(initialized_only=True):
            close(other)
        lease.abandon()


def _sees_broker() -> bool:
    return bool(Conf.ORM and not Conf.BROKER_CLASS)


def _host_is_waiting() -> bool:
    if not _sees_broker():
        return False
    messages = OrmQ.objects.using(Conf.ORM).filter(key=Conf.CLUSTER_NAME).order_by("-id")
    try:
        return any(
            SignedPackage.loads(one)["func"] != broker.TASK for one in messages.values_list("payload", flat=True)[:400]
        )
    except Exception:  # not a message that we could have sent
        return True
