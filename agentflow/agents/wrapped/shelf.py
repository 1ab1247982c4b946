"""Keeps suspended routines from one step to the next. Losing one costs only a replay."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, Protocol, TypeVar

MOST_KEPT = 100
SECONDS_KEPT = 30.0


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=Closable)


class Shelf(Generic[T]):
    """Holds one for each run. It closes those that nobody comes back for, since each may hold an MCP server."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._kept: OrderedDict[Hashable, tuple[T, Any, float]] = OrderedDict()
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    def put(self, run: Hashable, head: Any, kept: T) -> None:
        with self._lock:
            if former := self._kept.pop(run, None):
                former[0].close()
            self._kept[run] = kept, head, time.monotonic() + SECONDS_KEPT
            self._trim()

    def take(self, run: Hashable, head: Any) -> T | None:
        """None if the run is not at the head that it was expected to reach: the commit failed, or someone edited it."""
        with self._lock:
            kept, expected, _ = self._kept.pop(run, (None, None, 0))
        if kept and expected != head:
            kept.close()
            return None
        return kept

    def _trim(self) -> None:
        while self._kept and (len(self._kept) > MOST_KEPT or next(iter(self._kept.values()))[2] <= time.monotonic()):
            self._kept.popitem(last=False)[1][0].close()
        if self._kept and self._timer is None:
            self._timer = threading.Timer(SECONDS_KEPT, self._ring)
            self._timer.daemon = True
            self._timer.start()

    def _ring(self) -> None:
        with self._lock:
            self._timer = None
            self._trim()
