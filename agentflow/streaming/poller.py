"""One thread in each process polls the database for all of that process's open streams."""

import logging
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import Q

from agentflow.models import Checkpoint, Run
from agentflow.models.event import AT_REST, Event, _step_event
from agentflow.models.run import ENDED

logger = logging.getLogger("agentflow")
INTERVAL = 0.1
HURRIED_INTERVAL = 0.015
BATCH = 100
_WATCHES_PER_QUERY = 250


class Batch(NamedTuple):
    events: list[Event]
    position: int
    at_rest: bool


@dataclass(eq=False)
class Watch:
    """A stream's wish for its next batch. It asks again only once it has sent that, so a slow client stores nothing."""

    run: Run
    after: int
    until_rest: bool = True
    """Whether the run's being at rest is news even with no event."""
    hurry_until: float = 0
    """Until this monotonic time it is polled more often, since a person is waiting for a first word."""
    batch: Future[Batch] = field(default_factory=Future)

    def hand_over(self, batch: Batch) -> None:
        with suppress(InvalidStateError):  # its client has just left
            self.batch.set_result(batch)


def poll(watches: list[Watch]) -> None:
    """Gives a batch to each watch that has news. It is `read_events` for many runs, in as many queries as for one."""
    rows = Run.objects.filter(pk__in={watch.run.pk for watch in watches}).values_list("pk", "root__seq", "status")
    standing = {pk: (last, status) for pk, last, status in rows}
    news = []
    for watch in watches:
        last, status = standing.get(watch.run.pk, (watch.after, "cancelled"))
        if last > watch.after or status in (AT_REST if watch.until_rest else ENDED):
            upto = max(watch.after, min(last, watch.after + BATCH))
            news.append((watch, upto, upto >= last and status in AT_REST))
    windows = {(watch.run.root_id, watch.after, upto) for watch, upto, _ in news if upto > watch.after}
    logs = _logs(windows, {watch.run.root_id: watch.run.graph for watch, _, _ in news})
    for watch, upto, at_rest in news:
        log, family = logs[watch.run.root_id], watch.run._family() if watch.run.parent_id else None
        found = (log[seq] for seq in range(watch.after + 1, upto + 1) if seq in log)
        watch.hand_over(Batch([event for event in found if family is None or event.run_id in family], upto, at_rest))


def _logs(windows: set[tuple[Any, int, int]], graphs: dict[Any, str]) -> dict[Any, dict[int, Event]]:
    """Events, by top-level run and then by number."""
    logs: dict[Any, dict[int, Event]] = defaultdict(dict)
    if windows:
        ranges = (Q(root_id=root, seq__range=(after + 1, upto)) for root, after, upto in windows)
        wanted = Q(*ranges, _connector=Q.OR)
        steps = (_step_event(one, graphs[one.root_id]) for one in Checkpoint.objects.filter(wanted).defer("snapshot"))
        for event in (*Event.objects.filter(wanted), *steps):
            logs[event.root_id][event.seq] = event
            if event._secrets:
                _ = event._revealed  # now, since it may query, and a stream on an event loop cannot
    return logs


def read(run: Run, after: int) -> Batch:
    """What there is now, on the caller's connection."""
    poll([watch := Watch(run, after)])
    return watch.batch.result() if watch.batch.done() else Batch([], after, at_rest=False)


class Poller:
    """Its thread lives while anyone watches, and holds no connection while it waits, unless a watch is in a hurry."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watches: list[Watch] = []
        self._hurry = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, watch: Watch) -> None:
        with self._lock:
            self._watches.append(watch)
            if watch.hurry_until > time.monotonic():
                self._hurry.set()
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._work, name="agentflow-streams", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        next_for_all = 0.0
        while watches := self._open_watches():
            now = time.monotonic()
            hurried = [watch for watch in watches if watch.hurry_until > now]
            if now >= next_for_all:
                next_for_all = now + INTERVAL
                self._poll(watches)
            else:
                self._poll(hurried)
            if hurried:
                time.sleep(HURRIED_INTERVAL)
            elif (pause := next_for_all - time.monotonic()) > 0:
                connections.close_all()
                self._hurry.wait(pause)
        connections.close_all()

    def _poll(self, watches: list[Watch]) -> None:
        try:
            for start in range(0, len(watches), _WATCHES_PER_QUERY):
                poll(watches[start : start + _WATCHES_PER_QUERY])
        except Exception as error:
            logger.warning("Could not poll for events (%s). Clients will reconnect.", type(error).__name__)
            connections.close_all()
            for watch in watches:
                watch.hand_over(Batch([], watch.after, at_rest=True))

    def _open_watches(self) -> list[Watch]:
        with self._lock:
            self._hurry.clear()
            self._watches = [watch for watch in self._watches if not watch.batch.done()]
            if not self._watches:
                self._thread = None
            return list(self._watches)


poller = Poller()
