"""Does due work in the calling thread, with no worker."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from django.db.models import F

from agentflow.engine import db
from agentflow.engine.commands import reconcile
from agentflow.engine.db import prepared
from agentflow.engine.db.connections import aside
from agentflow.engine.execution.context import current_step
from agentflow.engine.execution.driver import drive
from agentflow.engine.execution.lease import Lease
from agentflow.engine.execution.side_writes import outwait_writers
from agentflow.engine.queue import broker, claims, lines
from agentflow.engine.state import loading
from agentflow.engine.waits import questions
from agentflow.engine.worker import mail, notices
from agentflow.engine.worker.keeper import keeper
from agentflow.errors import Conflict
from agentflow.graph.registry import find_plan
from agentflow.models import PendingResponse, Run
from agentflow.models.effect import Effect
from agentflow.models.event import Event, read_events
from agentflow.models.notice import Notice

Listener = Callable[[Event], object]
_POLL = 0.02


class _ReportingLease(Lease):
    def __init__(self, run: Run, report: Callable[[bool], None], *, shared: bool) -> None:
        super().__init__(run, shared=shared, ended=keeper.drop)
        self._report = report

    def report(self) -> None:
        aside(lambda: self._report(False))  # never awaited, since the listener may want a row that the step holds

    def turn_is_over(self) -> bool:
        self._report(True)
        return False


def refuse_transaction(verb: str) -> None:
    """Inside one, no step would really commit. A test's own transaction is the exception."""
    blocks = db.connection().atomic_blocks
    if current_step.get() or not all(getattr(block, "_from_testcase", False) for block in blocks):
        raise Conflict(
            f"{verb}() cannot run inside a transaction or a step. Use runs.start(), and let a worker run it."
        )


def invoke(start: Callable[[], Run], on_event: Listener | None) -> Run:
    with _quietly():
        with db.writing():  # claimed as it is created, so that no worker takes it first
            run = start()
            claimed = claims.claim_in_tree(run.pk)
        driver = _Driver(run, on_event)
        driver.work(claimed)
        while driver.shared and Run.objects.filter(root=run.pk, due__isnull=False, leased=True).exists():
            time.sleep(_POLL)  # a worker has taken some of its branches
            driver.work()
    _send_notices(root=run.pk)
    return run


def advance(run: Run, on_event: Listener | None) -> None:
    with _quietly():
        driver = _Driver(run, on_event, after=run.root.seq)
        reconcile.unblock(run.root_id)
        if (plan := find_plan(run.graph)) and plan.limits:
            _serve_lines()
        driver.work()
    _send_notices(root=run.root_id)


def drain(earlier: float) -> None:
    _send_notices()  # what was due before the time passed
    if earlier:
        Notice.objects.exclude(due=None).update(due=F("due") - earlier, give_up_at=F("give_up_at") - earlier)
        Run.objects.exclude(due=None).update(due=F("due") - earlier)
        PendingResponse.objects.filter(status="open", claim_ends__gt=0).update(claim_ends=F("claim_ends") - earlier)
        lines.move_clocks(earlier)
        Effect.objects.exclude(busy_until=None).update(busy_until=F("busy_until") - earlier)
        for pending in PendingResponse.objects.filter(status="open"):
            if pending.due_at:
                questions.move_deadline(pending, pending.due_at, -earlier)
                pending.save(update_fields=["due_at", "due_fold"])
        for run in Run.objects.filter(options__contains='"start_at"'):
            if at := run._options.start_at:
                Run.objects.filter(pk=run.pk).update(options=replace(run._options, start_at=at - earlier).dumps())
        for run in Run.objects.filter(memo__contains='"until"'):
            if until := run._memo.until:
                Run.objects.filter(pk=run.pk).update(memo=replace(run._memo, until=until - earlier).dumps())
    with _quietly():
        reconcile.follow_deploy()
        reconcile.unblock()
        _serve_lines()
        while due := list(Run.objects.filter(due__lte=time.time()).order_by("-priority", "due")):
            for run in due:
                _Driver(run, None).work()
    _send_notices()


def _serve_lines() -> None:
    while not lines.serve_due():
        pass


def _send_notices(**only: Any) -> None:
    """A server that is slow costs the caller one timeout. Workers send the rest."""
    stop_at = time.monotonic() + mail.TIMEOUT
    while time.monotonic() < stop_at and (notice := notices.claim(**only)):
        notices.send(notice)


class _Driver:
    """Moves one tree until nothing in it is due."""

    def __init__(self, run: Run, on_event: Listener | None, after: int = 0) -> None:
        current: Any = db.connection()
        self.shared = not current.in_atomic_block and not (current.vendor == "sqlite" and current.is_in_memory_db())
        self._run, self._on_event, self._after = run, on_event, after
        self._error: Exception | None = None
        self._reporting, self._callers = threading.Lock(), copy_context()  # the listener keeps its caller's language

    def work(self, claimed: list[Run] | None = None) -> None:
        with prepared.wanted(self.shared):
            self._work(claimed)

    def _work(self, claimed: list[Run] | None) -> None:
        while claimed := claimed or claims.claim_in_tree(self._run.root_id):
            loading.warm(claimed)
            run, shared = claimed.pop(), self.shared
            lease = (
                _ReportingLease(run, self._report, shared=shared)
                if self._on_event
                else Lease(run, shared=shared, ended=keeper.drop)
            )
            if self.shared:
                keeper.keep(lease)
            try:
                self._report()
                drive(lease)
            finally:
                lease.abandon()
            outwait_writers(run.root_id)
        self._report()
        if self._error:
            raise self._error

    def _report(self, wait: bool = True) -> None:
        if self._on_event and self._reporting.acquire(blocking=wait):
            try:
                self._deliver()
            finally:
                self._reporting.release()

    def _deliver(self) -> None:
        while self._on_event and not self._error:
            events, position, _ = read_events(self._run, self._after)
            if position == self._after:
                return
            self._after = position
            try:
                for event in events:
                    self._callers.run(self._on_event, event)
            except Exception as error:  # the caller's fault, which must not fail the run
                self._error = error


@contextmanager
def _quietly() -> Iterator[None]:
    """Sends no wakes, so that workers do not race the caller. Their sweepers find whatever it leaves."""
    token = broker.muted.set(True)
    try:
        yield
    finally:
        broker.muted.reset(token)
