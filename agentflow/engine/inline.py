"""Does due work in the calling thread, with no worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from agentflow.engine import claim, db, sweep, wake
from agentflow.engine.context import current_step
from agentflow.engine.drive import drive
from agentflow.engine.lease import Lease, keeper
from agentflow.errors import Conflict
from agentflow.models import Run
from agentflow.models.event import read_events


class _ReportingLease(Lease):
    def __init__(self, run: Run, report: Callable[[], None], *, shared: bool) -> None:
        super().__init__(run, shared=shared)
        self._report = report

    def turn_is_over(self) -> bool:
        self._report()
        return False


def refuse_transaction(verb: str) -> None:
    """Inside one, no step would really commit. A test's own transaction is the exception."""
    blocks = db.connection().atomic_blocks
    if current_step.get() or not all(getattr(block, "_from_testcase", False) for block in blocks):
        raise Conflict(
            f"{verb}() cannot run inside a transaction or a step. Use runs.start(), and let a worker run it."
        )


def work(run: Run | None, on_event: Callable[[Any], object] | None = None, after: int = 0) -> None:
    """Moves one run's tree, or all runs, until nothing is due."""
    current: Any = db.connection()
    shared = not current.in_atomic_block and not (current.vendor == "sqlite" and current.is_in_memory_db())
    errors: list[Exception] = []

    def report() -> None:
        nonlocal after
        while run and on_event and not errors:
            events, position, _ = read_events(run, after)
            if position == after:
                return
            after = position
            try:
                for event in events:
                    on_event(event)
            except Exception as error:  # the caller's fault, which must not fail the run
                errors.append(error)

    if run is None or run.status == "blocked" or run.parent_id:
        sweep.unblock(root=run.root_id if run else None)
    while claimed := claim.claim(1, root=run.root_id if run else None):
        report()
        lease = _ReportingLease(claimed[0], report, shared=shared)
        if shared:
            keeper.keep(lease)
        try:
            drive(lease)
        finally:
            lease.abandon()
    report()
    if errors:
        raise errors[0]


@contextmanager
def quietly() -> Iterator[None]:
    """Sends no wakes, so that workers do not race the caller. Their sweepers find whatever it leaves."""
    token = wake.muted.set(True)
    try:
        yield
    finally:
        wake.muted.reset(token)
