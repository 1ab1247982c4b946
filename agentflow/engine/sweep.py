"""Finds what no message announces: overdue runs, and runs that a deploy has blocked or freed."""

import logging
import multiprocessing
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django_q.conf import Conf

from agentflow.engine import claim, fit, questions, status, wake
from agentflow.engine.pool import borrowed, pool
from agentflow.engine.tree import locked
from agentflow.errors import _Misfit
from agentflow.graph.registry import GRAPHS
from agentflow.models import Run
from agentflow.models.run import ENTER, JOIN, RETURN, UNFINISHED

logger = logging.getLogger("agentflow")
TICK = 0.5
_REPEAT_WAKE_AFTER, _UNBLOCK_EVERY = 2.0, 1.0
_fitting: deque[Run] = deque()
"""Blocked runs that this process can move. Its own shift frees them, or an old worker might claim them first."""


def start_sweeper(**_: Any) -> None:
    """Receives django-q2's `post_spawn`, which `sync=True` also sends in the caller's own process."""
    if not Conf.SYNC and multiprocessing.parent_process() is not None:
        pool.keeps = True
        threading.Thread(target=Sweeper().run, name="agentflow-sweeper", daemon=True).start()


class Sweeper:
    def __init__(self) -> None:
        self._queue = wake.own_queue()
        self._has_checked_waiting = False
        self._unblock_at = self._woke_at = 0.0
        self._woke_for: float | None = None
        self._patience = _REPEAT_WAKE_AFTER
        self._misfits: set[tuple[UUID, int]] = set()

    def run(self) -> None:
        while True:
            pause = TICK
            try:
                with borrowed():
                    pause = self._wake_if_due()
                    self._follow_deploys()
                pool.trim()
            except Exception as error:
                logger.warning("The sweep failed (%s), and will be tried again.", type(error).__name__)
            time.sleep(pause)

    def _wake_if_due(self) -> float:
        """Returns how long to sleep. It never trusts the broker to hold a message: a dead cluster may have it."""
        if self._queue in wake.local_shift:
            return TICK
        due, now = 0.0 if _fitting else claim.next_due(self._queue), time.time()
        if due is None or due > now:
            return TICK if due is None else min(TICK, due - now)
        if due != self._woke_for:
            self._patience = _REPEAT_WAKE_AFTER
        elif now - self._woke_at < self._patience:
            return TICK
        else:  # the workers are busy with the host's tasks, and more messages would only pile up
            self._patience = min(self._patience * 2, 30)
        self._woke_for, self._woke_at = due, now
        wake.send(self._queue)
        return TICK

    def _follow_deploys(self) -> None:
        if not self._has_checked_waiting:
            block_waiting()
            self._has_checked_waiting = True
        started = time.monotonic()
        if started < self._unblock_at:
            return
        found = list(_blocked_but_fitting(Run.objects.all(), self._misfits))
        _fitting.clear()
        for run in found:
            if run.queue == self._queue and not questions.open_on(run):
                _fitting.append(run)
                self._woke_for = None
            else:
                _free(run)
        self._unblock_at = time.monotonic() + max(_UNBLOCK_EVERY, 20 * (time.monotonic() - started))


def block_waiting() -> None:
    """Upgrades or blocks the waiting runs that a deploy has left behind, so that nobody answers a stale question."""
    for waiting in _waiting_under_other_code():
        _follow_deploy(waiting.filter(phase=ENTER))


def _waiting_under_other_code() -> Iterator[QuerySet[Run]]:
    """Hops along the status index, so that the runs which wait under this very code are never read."""
    waiting = Run.objects.filter(status="waiting")
    graphs, graph = waiting.order_by("graph").values_list("graph", flat=True), ""
    while graph := graphs.filter(graph__gt=graph).first() or "":
        digest = GRAPHS[graph]._plan.digest if graph in GRAPHS else ""
        yield waiting.filter(graph=graph, structure__lt=digest)
        yield waiting.filter(graph=graph, structure__gt=digest)


def _follow_deploy(waiting: QuerySet[Run]) -> None:
    for place in list(waiting.values("graph", "scope", "version", "role", "split", "join", "node").distinct()):
        try:
            plan = fit.plan_for(Run(phase=ENTER, **place))
        except _Misfit as error:
            for found in waiting.filter(**place):
                _block(found, str(error))
            continue
        for found in waiting.filter(**place) if place["version"] < plan.version else ():
            if reason := fit.misfit(found):
                _block(found, reason)
            else:
                fit.upgrade_if_old(found)


def _block(found: Run, reason: str) -> None:
    with locked(found) as (tree, run):
        if run.token == found.token:
            status.block(tree, run, reason)


def unblock(root: UUID | None = None) -> None:
    """Lets the blocked runs that fit this code go on."""
    for run in _blocked_but_fitting(Run.objects.filter(root=root) if root else Run.objects.all(), set()):
        _free(run)


def unblock_for_shift(count: int) -> None:
    with suppress(IndexError):
        for _ in range(count):
            _free(_fitting.popleft())


def _blocked_but_fitting(runs: QuerySet[Run], misfits: set[tuple[UUID, int]]) -> Iterator[Run]:
    """`misfits` holds those that need no second look until they change, and is kept up to date."""
    blocked = set(runs.filter(status="blocked").values_list("pk", "token"))
    misfits &= blocked
    for pk, token in sorted(blocked - misfits):
        for run in Run.objects.filter(pk=pk, token=token):
            if _is_blocked_by_child(run) or fit.misfit(run):
                misfits.add((pk, token))
            else:
                yield run


def _free(found: Run) -> None:
    with locked(found) as (tree, run):
        if run.token == found.token:
            tree.log(run, "resumed", {"reason": "The code fits again"})
            if pending := questions.open_on(run):
                questions.wait_for(tree, run, pending)
                fit.adopt(tree, fit.visit_of(run))
            else:
                status.wake(tree, run)


def _is_blocked_by_child(run: Run) -> bool:
    return run.phase in (JOIN, RETURN) and Run.objects.filter(parent=run.pk, status__in=UNFINISHED).exists()
