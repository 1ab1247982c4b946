"""A claim on a run, as the code that moves the run sees it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db.connections import close
from agentflow.models import Run


class Watched(Protocol):
    """What the keeper needs of the attempt in flight."""

    deadline: float

    def flush_soon(self) -> None: ...

    def time_out(self) -> None: ...


class Lease:
    """A claim that is worked on the caller's own connection, as `advance` does it."""

    def __init__(self, run: Run, *, shared: bool, ended: Callable[["Lease"], object] = bool) -> None:
        self.run, self._ended = run, ended
        self.shared = shared
        """Whether other connections can see the run. Under a test's transaction they cannot."""
        self.attempt: Watched | None = None
        self.renew_at = time.monotonic() + setting("LEASE") / 3
        self.was_renewed = False

    def serves(self, queue: str) -> bool:
        return True

    def turn_is_over(self) -> bool:
        return False

    def report(self) -> None:
        """Called when there may be new events."""

    def keep_connection(self) -> None:
        """Called before an atomic step."""

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """Surrounds an `atomic=False` step."""
        yield

    def reconnect(self) -> bool:
        """Replaces a dead connection after an error, and says whether there was one."""
        current = db.connection()
        if current.in_atomic_block:
            return False
        lost = current.errors_occurred and (current.connection is None or not current.is_usable())
        if lost or (current.errors_occurred and current.vendor == "sqlite" and self.shared):
            close(current)  # on SQLite, a half-read cursor would pin the old snapshot
        current.errors_occurred = False
        return lost

    def enforce_timeout(self, now: float) -> None:
        """Here a timeout is noticed only when the step returns."""

    def abandon(self) -> None:
        self._ended(self)
