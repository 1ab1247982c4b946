"""One thread in each process polls the database for all of that process's open streams."""

import logging
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db import connections

from agentflow.api import outputs, wire
from agentflow.models import Run
from agentflow.models.event import AT_REST, read_events
from agentflow.models.run import ENDED

logger = logging.getLogger("agentflow")
INTERVAL = 0.1
BATCH = 100
_IDS_PER_QUERY = 500


class Batch(NamedTuple):
    frames: bytes
    position: int
    at_rest: bool


@dataclass(eq=False)
class Watch:
    """A stream's wish for its next batch. It asks again only once it has sent that, so a slow client stores nothing."""

    run: Run
    after: int
    until_rest: bool
    """Whether the run's coming to rest is news even with no event."""
    batch: Future[Batch] = field(default_factory=Future)

    def has_news(self, last: int, status: str) -> bool:
        return last > self.after or status in (AT_REST if self.until_rest else ENDED)


def read(run: Run, after: int, shape: outputs.Event | None = None) -> Batch:
    events, position, at_rest = read_events(run, after, BATCH)
    show = (shape or outputs.Event()).to_representation
    frames = (
        b"id: %d\nevent: %s\ndata: %s\n\n" % (one.seq, one.kind.encode(), wire.encode(show(one))) for one in events
    )
    return Batch(b"".join(frames), position, at_rest)


class Poller:
    """Its thread lives while anyone watches, and connects only for the length of a poll."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watches: list[Watch] = []
        self._thread: threading.Thread | None = None

    def add(self, watch: Watch) -> None:
        with self._lock:
            self._watches.append(watch)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._work, name="agentflow-streams", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while watches := self._open_watches():
            began = time.monotonic()
            try:
                _poll(watches)
            except Exception as error:
                logger.warning("Could not poll for events (%s). The streams' clients will reconnect.", type(error))
                for watch in watches:
                    _hand_over(watch, Batch(b"", watch.after, at_rest=True))
            finally:
                connections.close_all()
            time.sleep(max(INTERVAL - (time.monotonic() - began), INTERVAL / 10))

    def _open_watches(self) -> list[Watch]:
        with self._lock:
            self._watches = [watch for watch in self._watches if not watch.batch.done()]
            if not self._watches:
                self._thread = None
            return list(self._watches)


def _poll(watches: list[Watch]) -> None:
    ids = list({watch.run.pk for watch in watches})
    standing = {}
    for start in range(0, len(ids), _IDS_PER_QUERY):
        rows = Run.objects.filter(pk__in=ids[start : start + _IDS_PER_QUERY]).values_list("pk", "root__seq", "status")
        standing.update({pk: (last, status) for pk, last, status in rows})
    batches: dict[Any, Batch] = {}
    shape = outputs.Event()
    for watch in watches:
        if watch.run.pk not in standing or watch.has_news(*standing[watch.run.pk]):
            if (place := (watch.run.pk, watch.after)) not in batches:
                batches[place] = read(watch.run, watch.after, shape)
            _hand_over(watch, batches[place])


def _hand_over(watch: Watch, batch: Batch) -> None:
    with suppress(InvalidStateError):  # its client has just left
        watch.batch.set_result(batch)


poller = Poller()
