"""What a claim's thread is doing, and until when it may. The keeper reads it from another thread."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from agentflow.engine.db.errors import Fenced
from agentflow.errors import StepTimeout
from agentflow.models import Run

DEFAULT_TIMEOUT = 300.0  # until the run's graph is known


@dataclass(frozen=True)
class Call:
    """A call into the host's code."""

    what: Any
    timeout: float
    deadline: float
    is_step: bool

    def __str__(self) -> str:
        if isinstance(self.what, str):
            return self.what
        return f"the function {getattr(self.what, '__qualname__', type(self.what).__name__)!r}"

    def timed_out(self) -> StepTimeout:
        text = f"{self} ran past its timeout of {self.timeout:g} seconds."
        return StepTimeout(text[0].upper() + text[1:])


class Watch:
    def __init__(self, run: Run) -> None:
        self.call: Call | None = None
        self.thread = 0
        self.has_expired = False
        self._lock = threading.Lock()
        self.begin_move(run, DEFAULT_TIMEOUT)

    def begin_move(self, run: Run, timeout: float) -> None:
        if self.has_expired:
            raise Fenced
        self.run, self.timeout, self.since = run, timeout, time.monotonic()

    @contextmanager
    def timing(self, what: Any, *, is_step: bool = False, grace: float = 0) -> Iterator[None]:
        """Only the host's code is timed, so that no run fails for waiting on a lock. A nested call shares the clock."""
        if self.call:
            yield
            return
        self.since = time.monotonic()
        self.call = Call(what, self.timeout, self.since + self.timeout + grace, is_step)
        try:
            yield
        finally:
            with self._lock:
                self.call, self.since = None, time.monotonic()
            if self.has_expired:
                raise Fenced

    def expire(self, now: float) -> Call | None:
        """The call that has just run out of time, if one has. Its thread may then do nothing more for the run."""
        with self._lock:
            if self.has_expired or self.call is None or now <= self.call.deadline:
                return None
            self.has_expired = True
            return self.call
