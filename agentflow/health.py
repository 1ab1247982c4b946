"""Whether workers are taking the work that is due."""

import time
from dataclasses import dataclass

from agentflow.conf import setting
from agentflow.engine.queue.claims import earliest_due
from agentflow.graph.registry import known_limits
from agentflow.models.stall import Stall
from agentflow.models.usage import unserved


@dataclass(frozen=True)
class Health:
    overdue: float
    """Seconds that the oldest due run has waited for a worker, or 0. A limit's waiter counts once it has room."""
    queue: str = ""
    """That run's, or "" for the default cluster."""
    stall: Stall | None = None
    """Where a worker has been for twice LEASE: outside a step, if any has."""

    @property
    def is_overdue(self) -> bool:
        return bool(self.overdue > 2 * setting("LEASE"))

    @property
    def ok(self) -> bool:
        return not self.is_overdue and (self.stall is None or self.stall.is_step)

    @property
    def stuck(self) -> str:
        """A slow step is named only when work waits behind it."""
        return "" if self.ok or self.stall is None else f"{self.stall}, for {time.time() - self.stall.since:,.0f} s."


def health() -> Health:
    now = time.time()
    waits = [(due, queue) for queue, due in earliest_due().items()]
    if known_limits() and (line := unserved().first()):
        waits.append((line.due, ""))
    oldest, queue = min(waits, default=(now, ""))
    stall = Stall.objects.filter(until__gt=now).order_by("is_step", "since").first()
    return Health(max(0.0, now - oldest), queue, stall)
