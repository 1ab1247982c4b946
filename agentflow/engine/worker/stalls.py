"""Says where a worker's threads are stuck: in its log, and in a row that `health` reads."""

import logging
import os
import socket
import sys
import time
import traceback
from concurrent.futures import Future
from functools import partial

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db.connections import aside
from agentflow.engine.execution.watch import Watch
from agentflow.models.stall import Stall

logger = logging.getLogger("agentflow")
_PLUMBING = {*sys.stdlib_module_names, "agentflow", "asgiref", "django", "psycopg"}


def whereabouts(watch: Watch) -> str:
    """Names code, and never a value."""
    run, frame = watch.run, sys._current_frames().get(watch.thread)
    place = f"{watch.call or 'a wait for the database'}, at {run._path(run.node)!r} of {run.graph!r}"
    for caller, line in traceback.walk_stack(frame) if frame else ():
        module = caller.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _PLUMBING:
            return f"{place} ({module}.{caller.f_code.co_name}, line {line})"
    return place


class Reporter:
    """Writes nothing while no thread has stayed in one place for twice LEASE."""

    def __init__(self) -> None:
        self._worker = f"{socket.gethostname()[:80]}, process {os.getpid()}"
        self._reported: Watch | None = None
        self._again_at = 0.0
        self._writing: Future[None] | None = None

    def report(self, watches: list[Watch], now: float) -> None:
        lease = setting("LEASE")
        slow = [watch for watch in watches if now - watch.since > 2 * lease]
        worst = min(slow, key=lambda watch: (_is_in_step(watch), watch.since), default=None)
        is_news = worst is not self._reported
        if not (is_news or (worst and now > self._again_at)) or (self._writing and not self._writing.done()):
            return
        stall = None
        if worst:
            since, until = time.time() - (now - worst.since), time.time() + lease
            stall = Stall(self._worker, db.clean(whereabouts(worst)), _is_in_step(worst), since, until)
            if is_news and not stall.is_step:
                logger.warning("Run %s is stuck in %s.", worst.run.pk, stall.place)
        self._reported, self._again_at = worst, now + lease / 3
        self._writing = aside(partial(self._write, stall))

    def _write(self, stall: Stall | None) -> None:
        if stall:
            stall.save()
        else:
            Stall.objects.filter(worker=self._worker).delete()
            Stall.objects.filter(until__lt=time.time()).delete()


def _is_in_step(watch: Watch) -> bool:
    return bool((call := watch.call) and call.is_step)
