"""Sends notices on threads of its own, so that a slow server holds up no run."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.util import Finalize

from django.db import connections

from agentflow.engine.db.connections import borrowed
from agentflow.engine.worker import notices, process
from agentflow.models.notice import Notice

logger = logging.getLogger("agentflow")
_AT_ONCE, _MOST_THREADS = 4, 64
_POLL, _GRACE = 1.0, 5.0


class Postman:
    def __init__(self) -> None:
        self._until: dict[threading.Thread, float] = {}
        """Each sender, and until when it counts towards `_AT_ONCE`."""
        Finalize(None, self._finish, exitpriority=0)  # a worker's exit skips `atexit`

    def make_round(self) -> float:
        """Starts one more sender if there is a notice for it. Returns how long to sleep."""
        sending = sum(time.monotonic() < until for until in [*self._until.values()])
        if sending >= _AT_ONCE or len(self._until) >= _MOST_THREADS or not (notice := _next()):
            return _POLL
        thread = threading.Thread(target=self._send_all, args=[notice], name="agentflow-mail", daemon=True)
        self._until[thread] = _counts_until(notice)
        thread.start()
        return 0.05

    def _send_all(self, notice: Notice | None) -> None:
        try:
            while notice:
                self._until[threading.current_thread()] = _counts_until(notice)
                notices.send(notice, _connected)
                with _connected():
                    notice = _next()
        except Exception as error:
            logger.warning("Could not record a notice (%s). It may be sent again.", type(error).__name__)
        finally:
            connections.close_all()
            del self._until[threading.current_thread()]

    def _finish(self) -> None:
        """A notice that is cut off between its sending and its record goes twice."""
        deadline = time.monotonic() + _GRACE
        for thread in [*self._until]:
            thread.join(max(deadline - time.monotonic(), 0))


def _counts_until(notice: Notice) -> float:
    """A slow function of NOTIFY soon makes room, so that it holds up neither mail nor the other functions."""
    return time.monotonic() + (_POLL if notice.function else notices.CLAIMED_FOR)


@contextmanager
def _connected() -> Iterator[None]:
    connections.close_all()  # those that the host's backend opened
    with borrowed():
        yield


def _next() -> Notice | None:
    return None if process.is_stopping() else notices.claim()
