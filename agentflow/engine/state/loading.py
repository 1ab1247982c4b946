"""Loads the state at a checkpoint. Checkpoints never change, so recent ones are kept in memory."""

import os
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from uuid import UUID

from agentflow.engine import db
from agentflow.graph.codec import loads
from agentflow.graph.state import Delta, State
from agentflow.models import Checkpoint, Run, lineage
from agentflow.models.lineage import Link

ROW_WEIGHT = 300  # reading one more checkpoint costs about as much as reading this many more bytes
_MAX_FRAMES, _MAX_BYTES, _READ_BACK, _WORTH_WARMING = 1024, 64 * 1024 * 1024, 64, 16 * 1024


@dataclass(frozen=True)
class Frame:
    """A checkpoint with its whole state."""

    id: UUID | None = None
    state: State = field(default_factory=State)
    weight: int = 0
    """What loading it costs, in bytes."""
    version: int = 0
    restart: tuple[str, str] = ("", "")
    following: tuple[str, ...] = ()


class _Cache:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._frames: OrderedDict[UUID, Frame] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, pk: UUID) -> Frame | None:
        with self._lock:
            if pk in self._frames:
                self._frames.move_to_end(pk)
            return self._frames.get(pk)

    def put(self, frame: Frame) -> Frame:
        with self._lock:
            if frame.id is not None and frame.id not in self._frames:
                self._frames[frame.id] = frame
                self._bytes += frame.state.size
            while len(self._frames) > _MAX_FRAMES or (self._bytes > _MAX_BYTES and len(self._frames) > 1):
                self._bytes -= self._frames.popitem(last=False)[1].state.size
        return frame


cache = _Cache()
os.register_at_fork(after_in_child=cache.clear)


def load(head: UUID | None, run: Run | None = None) -> Frame:
    """The frame at `head`. Given its child `run`, the state at the split is loaded once for all the siblings."""
    if head is None:
        return Frame()
    if frame := cache.get(head):
        return frame
    origin = run.origin_id if run else None
    way = lineage.line(head, lineage.AT_SNAPSHOT, before=origin)
    if not way:
        raise Checkpoint.DoesNotExist(f"Checkpoint {head} no longer exists.")
    return _replayed(way, origin)


def warm(claimed: list[Run]) -> None:
    """Caches the first checkpoints of runs that have no other, in one query, and a far simpler one than `load`'s."""
    origins = {run.head_id: run.origin_id for run in claimed if run.visit == 1 and run.head_id}
    wanted = [head for head, origin in origins.items() if not cache.get(head) and (not origin or cache.get(origin))]
    if not wanted:
        return
    sql = f"""SELECT CAST(id AS text), CAST(parent_id AS text), {", ".join(Link._fields[2:])} FROM agentflow_checkpoint
    WHERE id IN ({", ".join(["%s"] * len(wanted))}) AND snapshot IS NULL AND length(delta) < {_WORTH_WARMING}"""
    with suppress(Exception):  # the run's own thread then meets it
        for link in map(Link._make, db.query(sql, [db.table(Checkpoint).param("id", head) for head in wanted])):
            if (origin := origins[UUID(link.id)]) == (link.parent_id and UUID(link.parent_id)):
                cache.put(_replayed([link], origin))


def _replayed(way: list[Link], origin: UUID | None) -> Frame:
    if way[0].snapshot is None and way[0].parent_id is not None:
        state = cache.put(load(origin)).state
        for link in way:
            state = state.after(Delta.loads(link.delta))
    else:
        state = State.of(lineage.replay(way, {}))
    weight = 0
    for link in way:
        # A child does not pay for its parent's history, or each of 10,000 siblings might store a snapshot of it.
        restarts = origin is not None and link.kind == "input"
        weight = state.size if restarts else weight + ROW_WEIGHT + len(link.snapshot or link.delta)
    return _frame(way[-1], state, weight)


def _frame(link: Link, state: State, weight: int) -> Frame:
    restart, following = (link.restart_phase, link.restart_node), (*loads(link.following),)
    return Frame(UUID(link.id), state, weight, link.version, restart, following)


def load_going_back(head: UUID) -> Frame:
    """`load`, for one who will want the checkpoints before it next. One query serves many of them."""
    if frame := cache.get(head):
        return frame
    way = lineage.line(head, lineage.AT_SNAPSHOT)[-_READ_BACK:]
    frame = cache.put(load(UUID(way[0].id) if way else head))
    for link in way[1:]:
        weight = frame.weight + ROW_WEIGHT + len(link.delta)
        frame = cache.put(_frame(link, frame.state.after(Delta.loads(link.delta)), weight))
    return frame
