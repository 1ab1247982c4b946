"""Whether workers are taking the work that is due."""

import time
from dataclasses import dataclass

from agentflow.conf import setting
from agentflow.engine.queue.claims import earliest_due


@dataclass(frozen=True)
class Health:
    overdue: float
    """Seconds that the oldest due run has waited for a worker, or 0."""
    queue: str = ""
    """That run's, or "" for the default cluster."""

    @property
    def ok(self) -> bool:
        return bool(self.overdue <= 2 * setting("LEASE"))


def health() -> Health:
    now = time.time()
    oldest, queue = min(((due, queue) for queue, due in earliest_due().items()), default=(now, ""))
    return Health(max(0.0, now - oldest), queue)
