"""Loads the state at a checkpoint. Checkpoints never change, so recent ones are kept in memory."""

import os
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from uuid import UUID

from agentflow.graph.codec import loads
from agentflow.graph.state import Delta, State
from agentflow.models import Checkpoint, Run, lineage
from agentflow.models.lineage import Link

ROW_WEIGHT = 300  # reading one more checkpoint costs about as much as reading this many more bytes
_MAX_FRAMES, _MAX_BYTES, _READ_BACK = 1024, 64 * 1024 * 1024, 64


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
    is_first = run is not None and run.visit == 1 and not (run.parent_id or run.ancestor_id)
    way = (lineage.first(head) if is_first else []) or lineage.line(head, lineage.AT_SNAPSHOT, before=origin)
    if not way:
        raise Checkpoint.DoesNotExist(f"Checkpoint {head} no longer exists.")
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
