"""Tells workers that there is work. A message says no more than that, so it may be lost or repeated."""

import logging
import os
import time
from collections.abc import Callable
from contextvars import ContextVar

from django_q.conf import Conf
from django_q.tasks import async_task

logger = logging.getLogger("agentflow")
TASK = "agentflow.engine.shift.work"
WINDOW = 0.1
"""One message covers all work for this many seconds, because its shift keeps looking for longer than that."""

local_shift: dict[str, Callable[[], bool]] = {}
"""By queue: asks this process's own shift to look, and says whether it will."""
muted: ContextVar[bool] = ContextVar("agentflow_muted", default=False)
_sent: dict[str, float] = {}


def _is_alternative_cluster() -> bool:
    return bool(os.getenv("Q_CLUSTER_NAME")) and Conf.CLUSTER_NAME != Conf.PREFIX


def _default_cluster() -> str:
    return str(Conf.PREFIX if _is_alternative_cluster() else Conf.CLUSTER_NAME)


def queue_of(cluster: str) -> str:
    """The default cluster's queue is "", so that renaming it strands no run."""
    return "" if not cluster or cluster == _default_cluster() else cluster


def own_queue() -> str:
    return queue_of(Conf.CLUSTER_NAME)


def request(queue: str) -> None:
    """Call it after commit: django-q2 can lose a caller's open transaction."""
    if muted.get() or ((nudge := local_shift.get(queue)) and nudge()):
        return
    if time.monotonic() - _sent.get(queue, -1) >= WINDOW:
        send(queue)


def send(queue: str) -> None:
    if Conf.SYNC:
        return
    _sent[queue] = time.monotonic()
    try:
        cluster = queue or _default_cluster()
        async_task(TASK, time.time(), cluster=cluster, save=False, ack_failure=True, cached=False, timeout=-1)
    except Exception as error:
        logger.warning("Could not reach the broker (%s). A sweeper will find the work.", type(error).__name__)
