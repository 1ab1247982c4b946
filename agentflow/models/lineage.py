"""Follows checkpoints' parent pointers, in one query however long the way."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from django.db import connections

from agentflow.graph.codec import loads
from agentflow.graph.state import Delta, fold
from agentflow.models.base import alias

_BATCH = 500
AT_SNAPSHOT, AT_INPUT = "line.snapshot IS NULL", "line.kind <> 'input'"


class Link(NamedTuple):
    """A checkpoint, as far as the engine needs it. Ids are text, since making UUIDs would be a fifth of a load."""

    id: str
    parent_id: str | None
    kind: str
    node: str
    path: str
    version: int
    restart_phase: str
    restart_node: str
    following: str
    delta: str
    snapshot: str | None


class _Change(NamedTuple):
    """As much of a link as its state needs."""

    id: str
    parent_id: str | None
    delta: str
    snapshot: str | None


class _Hop(NamedTuple):
    """As much of a link as its place needs."""

    id: str
    parent_id: str | None
    kind: str
    snapshot: None


Row = TypeVar("Row", Link, _Change, _Hop)


def lines(heads: Collection[UUID], stop: str, *, before: UUID | None = None) -> dict[UUID, list[Link]]:
    """The way to each head, oldest first. It begins at the latest `stop`, or just after the checkpoint `before`."""
    return _ways(Link, heads, stop, before)


def line(head: UUID, stop: str, *, before: UUID | None = None) -> list[Link]:
    return lines([head], stop, before=before)[head]


def state_at(head: UUID) -> dict[str, Any]:
    return replay(_ways(_Change, [head], AT_SNAPSHOT, None)[head], {})


def history_ids(run: UUID, head: UUID) -> Sequence[str]:
    """The ids on the way from the input to a run's head. Asking again reads only what the run has added since."""
    latest = _latest_ids(run)
    known = latest[0]
    last = UUID(known[-1]) if known else None
    if last != head:
        way = _ways(_Hop, [head], AT_INPUT, last)[head]
        follows = known and way and way[0].kind != "input" and way[0].parent_id == known[-1]
        latest[0] = known = (*(known if follows else ()), *(hop.id for hop in way))
    return known


@lru_cache(maxsize=64)
def _latest_ids(run: UUID) -> list[tuple[str, ...]]:
    """A slot for each run read lately. Parent pointers never change, so the way to a checkpoint cannot go stale."""
    return [()]


def _ways(shape: type[Row], heads: Collection[UUID], stop: str, before: UUID | None) -> dict[UUID, list[Row]]:
    connection = connections[alias()]
    native = connection.features.has_native_uuid_field
    ids = {str(head) if native else head.hex: head for head in heads}
    columns = ", ".join(shape._fields[2:-1])
    snapshot = "snapshot" if stop == AT_SNAPSHOT else "CAST(NULL AS text) AS snapshot"
    parent = f"SELECT id, parent_id, {columns}, {snapshot} FROM agentflow_checkpoint"
    # On PostgreSQL, LIMIT forces an index lookup for each hop where stale statistics would choose a table scan.
    hop = f"LATERAL ({parent} WHERE id = line.parent_id LIMIT 1)" if native else f"({parent})"
    fence, beyond = ("AND line.parent_id <> %s", [before if native else before.hex]) if before else ("", [])
    found: dict[str | None, Row] = {}
    keys = list(ids)
    with connection.cursor() as cursor:
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            cursor.execute(
                f"WITH RECURSIVE line AS ({parent} WHERE id IN ({', '.join(['%s'] * len(batch))}) UNION ALL "
                f"SELECT up.* FROM line, {hop} up WHERE up.id = line.parent_id AND {stop} {fence}) "
                f"SELECT CAST(id AS text), CAST(parent_id AS text), {columns}, snapshot FROM line",
                batch + beyond,
            )
            found.update((row[0], shape._make(row)) for row in cursor.fetchall())
    return {head: _trace(found, key) for key, head in ids.items()}


def _trace(found: dict[str | None, Row], key: str | None) -> list[Row]:
    way = []
    while key in found:
        way.append(found[key])
        key = found[key].parent_id
    return way[::-1]


def replay(way: Sequence[Link | _Change], values: dict[str, Any]) -> dict[str, Any]:
    """The plain state at the end of a way, given the state before it."""
    if way and way[0].snapshot is not None:
        values, way = loads(way[0].snapshot), way[1:]
    return fold(values, (Delta.loads(link.delta) for link in way))
