"""Tells workers that there is work. A message says no more than that, so it may be lost or repeated."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any

from django.conf import settings
from django.db import connections, transaction
from django.utils import timezone
from django_q.brokers.orm import ORM
from django_q.conf import Conf
from django_q.models import OrmQ
from django_q.tasks import async_task

logger = logging.getLogger("agentflow")
TASK = "agentflow.engine.shift.work"
CHANNEL = "agentflow"
WINDOW = 0.1
"""One message covers all work for this many seconds, because its shift keeps looking for longer than that."""

local_shift: dict[str, Callable[[], bool]] = {}
"""By queue: asks this process's own shift to look, and says whether it will."""
muted: ContextVar[bool] = ContextVar("agentflow_muted", default=False)
_sent: dict[str, float] = {}
_INSERT_AND_RING = f"""INSERT INTO django_q_ormq (key, payload, lock) VALUES (%(key)s, %(payload)s, %(lock)s)
RETURNING id, pg_notify('{CHANNEL}', id::text)"""


def _default_cluster() -> str:
    """From the settings, since django-q2 overwrites its own copy in a process that serves another queue."""
    given = getattr(settings, "Q_CLUSTER", {})
    return str(given.get("cluster_name", given.get("name", "default")))


def queue_of(cluster: str) -> str:
    """The default cluster's queue is "", so that renaming it strands no run."""
    return "" if not cluster or cluster == _default_cluster() else cluster


def own_queue() -> str:
    return queue_of(Conf.CLUSTER_NAME)


def request(queue: str) -> None:
    """Call it after commit, or a worker would look too early."""
    if muted.get() or ((nudge := local_shift.get(queue)) and nudge()):
        return
    if time.monotonic() - _sent.get(queue, -1) >= WINDOW:
        send(queue)


def is_orm() -> bool:
    return bool(Conf.ORM and not (Conf.BROKER_CLASS or Conf.IRON_MQ or isinstance(Conf.SQS, dict)))


def can_ring() -> bool:
    """Whether a message is announced on `CHANNEL` too."""
    return is_orm() and connections[Conf.ORM].vendor == "postgresql"


def send(queue: str, *, behind_others: bool = False) -> None:
    """Returns at once, and leaves the caller's connections and transactions as they are."""
    if Conf.SYNC:
        return
    _sent[queue] = time.monotonic()
    cluster = queue or _default_cluster()
    if not is_orm():
        _courier.send(cluster)
    elif connections[Conf.ORM].in_atomic_block:
        transaction.on_commit(partial(_enqueue, cluster), using=Conf.ORM)
    elif connections[Conf.ORM].connection is None or connections[Conf.ORM].get_autocommit():
        _enqueue(cluster, delay=WINDOW if behind_others else 0)


def _enqueue(cluster: str, delay: float = 0) -> None:
    try:
        options = {"broker": _ConsiderateOrm(cluster, delay)} if is_orm() else {}
        async_task(
            TASK, time.time(), cluster=cluster, save=False, ack_failure=True, cached=False, timeout=-1, **options
        )
    except Exception as error:
        logger.warning("Could not reach the broker (%s). A sweeper will find the work.", type(error).__name__)


class _ConsiderateOrm(ORM):  # type: ignore[misc]
    """django-q2's own closes every connection of the calling thread, with any transaction or cursor on it."""

    def __init__(self, cluster: str, delay: float) -> None:
        super().__init__(cluster)
        self._delay = timedelta(seconds=delay)

    def enqueue(self, task: str) -> Any:
        # It hands out messages in no order, so only a delay keeps ours from overtaking a task of the host's for ever.
        row = {"key": self.list_key, "payload": task, "lock": timezone.now() + self._delay}
        if self._delay or not can_ring():
            return self.get_connection().create(**row).pk
        with connections[Conf.ORM].cursor() as cursor:
            cursor.execute(_INSERT_AND_RING, row)
            return cursor.fetchone()[0]

    @staticmethod
    def get_connection(list_key: str | None = None) -> Any:
        return OrmQ.objects.using(Conf.ORM)


class _Courier:
    """Talks to a broker across the network from a thread, since its client may retry for a minute."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._clusters: set[str] = set()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def send(self, cluster: str) -> None:
        with self._lock:
            self._clusters.add(cluster)
            if self._thread is None:
                self._thread = threading.Thread(target=self._deliver, name="agentflow-broker", daemon=True)
                self._thread.start()

    def finish(self) -> None:
        """Gives a short script's last message a moment to leave."""
        if thread := self._thread:
            thread.join(0.5)

    def _deliver(self) -> None:
        while True:
            with self._lock:
                if not self._clusters:
                    self._thread = None
                    break
                cluster = self._clusters.pop()
            _enqueue(cluster)
        connections.close_all()  # this thread's own, if a custom broker opened any


_courier = _Courier()
os.register_at_fork(after_in_child=_courier.reset)
atexit.register(_courier.finish)
