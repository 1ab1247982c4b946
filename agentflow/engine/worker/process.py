"""This process as one of a django-q2 cluster's workers. django-q2 has no public way to learn or change any of this."""

import multiprocessing
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from queue import Empty
from typing import Any

from django_q.cluster import Sentinel

from agentflow.engine.queue import broker
from agentflow.engine.worker.doorbell import RETRY_AFTER, Doorbell


class _Cluster:
    sentinel: Any = None
    has_joined = is_stopping = False


def join() -> bool:
    """True once in each real worker. django-q2 also announces a worker for every task that is sent with `sync=True`."""
    if _Cluster.has_joined or not hasattr(multiprocessing.current_process(), "timer"):
        return False
    _Cluster.has_joined = True
    for frame, _ in traceback.walk_stack(sys._getframe()):  # a forked worker still has its sentinel's stack
        if isinstance(sentinel := frame.f_locals.get("self"), Sentinel):
            _Cluster.sentinel = sentinel
            _wait_without_the_lock(sentinel.task_queue)
            break
    return True


def is_stopping() -> bool:
    """Whether the cluster has been told to stop. django-q2 would tell the worker only after every prefetched task."""
    # Event.is_set() takes a lock that the sentinel needs, and which would stay taken if this process were killed.
    if _Cluster.sentinel and not _Cluster.sentinel.stop_event._flag._semlock._is_zero():
        _Cluster.is_stopping = True
    return _Cluster.is_stopping


def _without_the_timers_lock(task: Any) -> Any:
    """A worker that is killed while it holds that lock stops its sentinel for good. Our tasks set no timer."""
    timer = multiprocessing.current_process().timer  # type: ignore[attr-defined]
    shared = vars(timer).setdefault("_shared_lock", timer._lock)
    timer._lock = threading.RLock() if task != "STOP" and task["func"] == broker.TASK else shared
    timer.acquire, timer.release = timer._lock.acquire, timer._lock.release
    return task


def _wait_without_the_lock(tasks: Any) -> None:
    """An idle worker holds the queue's lock while it waits. If it is killed, no worker ever gets another task."""
    take, doorbell = tasks.get, Doorbell()

    def get() -> Any:
        while True:
            if tasks._reader.poll():
                with suppress(Empty):
                    return take(block=False)
                time.sleep(0.002)
            elif is_stopping():
                tasks._reader.poll(None)
            elif task := doorbell.answer():
                return task
            else:
                sockets = doorbell.sockets()
                wait([tasks._reader, *sockets], None if sockets else RETRY_AFTER)

    tasks.get = lambda: _without_the_timers_lock(get())
