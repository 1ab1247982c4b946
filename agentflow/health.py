"""Whether workers are taking the work that is due."""

import time
from dataclasses import dataclass

from agentflow.conf import setting
from agentflow.engine.claim import earliest_due


@dataclass(frozen=True)
class Health:
    overdue: float
    """Seconds that the oldest due run has waited for a worker, or 0."""

    @property
    def ok(self) -> bool:
        return bool(self.overdue <= 2 * setting("LEASE"))


def health() -> Health:
    oldest = min(earliest_due().values(), default=None)
    return Health(0.0 if oldest is None else max(0.0, time.time() - oldest))
