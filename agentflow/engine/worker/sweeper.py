"""A thread in each worker that finds the work which no message announces."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.db import OperationalError

from agentflow.conf import setting
from agentflow.engine.commands.reconcile import blocked_but_fitting, follow_deploy, free
from agentflow.engine.db import prepared, sessions
from agentflow.engine.db.connections import borrowed, pool
from agentflow.engine.queue import broker, claims, lines
from agentflow.engine.waits import questions
from agentflow.engine.worker import process, scheduler
from agentflow.engine.worker.postman import Postman
from agentflow.graph.registry import known_limits
from agentflow.models import Run

logger = logging.getLogger("agentflow")
TICK = 0.5
_REPEAT_WAKE_AFTER, _UNBLOCK_EVERY = 2.0, 1.0
_fitting: deque[Run] = deque()
"""Blocked runs that this process can move. Its own shift frees them, or an old worker might claim them first."""


def start_sweeper(**_: Any) -> None:
    """Receives django-q2's `post_spawn`. Each duty has a thread, so that none can hold up another."""
    if process.join():
        pool.keeps, sweeper = True, Sweeper()
        duties = [sweeper.wake_if_due, sweeper.follow_deploys, _end_lapsed_sessions, Postman().make_round]
        for duty in (*duties, scheduler.make_round) if scheduler.scheduled() else duties:
            _start(duty, time.sleep)
        _start(_serve_lines, lines.alarm.sleep)


def _start(duty: Callable[[], float], sleep: Callable[[float], None]) -> None:
    threading.Thread(target=_repeat, args=[duty, sleep], name="agentflow-sweeper", daemon=True).start()


def _repeat(duty: Callable[[], float], sleep: Callable[[float], None]) -> None:
    """A duty returns how long to sleep."""
    while True:
        pause = TICK
        try:
            with borrowed(), prepared.wanted():
                pause = duty()
            pool.trim()
        except Exception as error:
            logger.warning("The sweep failed (%s), and will be tried again.", type(error).__name__)
        sleep(pause)


def _serve_lines() -> float:
    """Code with no limits has only to tidy up after code that had some."""
    return min(max(lines.serve_due() - time.time(), 0), 2 * TICK if known_limits() else 60)


def _end_lapsed_sessions() -> float:
    """A worker that froze while it held its run's own row lets nobody claim the run, and so nobody take it over."""
    sessions.end_lapsed()
    return max(TICK, float(setting("LEASE")) / 3)


class Sweeper:
    def __init__(self) -> None:
        self._queue = broker.own_queue()
        self._has_checked_waiting = False
        self._woke_at = 0.0
        self._woke_for: float | None = None
        self._patience = _REPEAT_WAKE_AFTER
        self._misfits: set[tuple[UUID, int]] = set()

    def wake_if_due(self) -> float:
        """It never trusts the broker to hold a message: a dead cluster may have it."""
        if self._queue in broker.local_shift:
            return TICK
        due, now = 0.0 if _fitting else claims.next_due(self._queue), time.time()
        if due is None or due > now:
            return TICK if due is None else min(TICK, due - now)
        if due != self._woke_for:
            self._patience = _REPEAT_WAKE_AFTER
        elif now - self._woke_at < self._patience:
            return TICK
        else:  # the workers are busy with the host's tasks, and more messages would only pile up
            self._patience = min(self._patience * 2, 30)
        self._woke_for, self._woke_at = due, now
        broker.send(self._queue)
        return TICK

    def follow_deploys(self) -> float:
        if not self._has_checked_waiting:
            follow_deploy()
            self._has_checked_waiting = True
        started = time.thread_time()  # not the clock, or a stall would buy a long sleep
        found = list(blocked_but_fitting(Run.objects.all(), self._misfits))
        _fitting.clear()
        for run in found:
            if run.queue == self._queue and not questions.open_on(run):
                _fitting.append(run)
                self._woke_for = None
            else:
                free(run)
        return max(_UNBLOCK_EVERY, 20 * (time.thread_time() - started))


def unblock_for_shift(count: int) -> None:
    with suppress(IndexError, OperationalError):  # one that is locked is found again
        for _ in range(count):
            free(_fitting.popleft(), patience="50ms")
