"""A claim on a run, as the code that moves the run sees it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db.connections import Loan, close
from agentflow.engine.db.errors import Fenced
from agentflow.engine.execution.side_writes import Journal
from agentflow.engine.execution.watch import Call, Watch
from agentflow.engine.queue import broker, claims
from agentflow.engine.queue.places import Places
from agentflow.graph.nodes import Node
from agentflow.models import Run


class InFlight(Protocol):
    """What the keeper needs of an attempt."""

    journal: Journal
    effect: int | None

    def time_out(self, call: Call) -> Run: ...


class Lease:
    """A claim that is worked on the caller's own connection, as `advance` does it. A worker's overrides the rest."""

    loan: Loan | None = None

    def __init__(self, run: Run, *, shared: bool, ended: Callable[["Lease"], object] = bool) -> None:
        self.run, self._ended = run, ended
        self.shared = shared
        """Whether other connections can see the run. Under a test's transaction they cannot."""
        self.watch = Watch(run)
        self.attempt: InFlight | None = None
        self.places: Places | None = None
        self.called_by = run.wait_key if run.in_line_since else ""
        """The line that keeps a place for the run, until the run has asked for it."""
        self.renew_at = time.monotonic() + setting("LEASE") / 3
        self.was_renewed = False

    def serves(self, queue: str) -> bool:
        return True

    def turn_is_over(self) -> bool:
        return False

    def report(self) -> None:
        """Called when there may be new events."""

    def begin_step(self) -> bool:
        """Waits for room for one more step. If it returns False, none may start."""
        return True

    def end_step(self) -> None:
        """Gives that room back."""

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
        if lost:
            close(current)
        current.errors_occurred = False
        return lost

    def supervise(self, now: float) -> None:
        """Called by the keeper. Here a timeout is noticed only when the step returns."""

    def abandon(self) -> None:
        self._ended(self)


def go_to_its_queue(run: Run, node: Node, lease: Lease) -> None:
    """Returns only if this worker may attempt the node."""
    if not lease.serves(queue := broker.queue_of(node.queue)):
        claims.hand_back(run, queue=queue)
        raise Fenced
