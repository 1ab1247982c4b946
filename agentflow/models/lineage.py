"""Follows checkpoints' parent pointers, in one query however long the way."""

from collections.abc import Collection
from typing import Any, NamedTuple
from uuid import UUID

from django.db import connections

from agentflow.graph.codec import loads
from agentflow.graph.state import Delta, fold
from agentflow.models.base import alias

_COLUMNS = "id, parent_id, kind, node, path, version, restart_phase, restart_node, following, delta"
_BATCH = 500
AT_SNAPSHOT, AT_INPUT, AT_BEGINNING = "line.snapshot IS NULL", "line.kind <> 'input'", "1 = 1"


class Link(NamedTuple):
    """A checkpoint, as far as the engine needs it. Ids are in the database's own form."""

    id: Any
    parent_id: Any
    kind: str
    node: str
    path: str
    version: int
    restart_phase: str
    restart_node: str
    following: str
    delta: str
    snapshot: str | None


def lines(heads: Collection[UUID], stop: str, *, before: UUID | None = None) -> dict[UUID, list[Link]]:
    """The way to each head, oldest first. It begins at the latest `stop`, or just after the checkpoint `before`."""
    connection = connections[alias()]
    native = connection.features.has_native_uuid_field
    ids = {head if native else head.hex: head for head in heads}
    columns = f"{_COLUMNS}, {'snapshot' if stop == AT_SNAPSHOT else 'CAST(NULL AS text) AS snapshot'}"
    parent = f"SELECT {columns} FROM agentflow_checkpoint"
    # On PostgreSQL, LIMIT forces an index lookup for each hop where stale statistics would choose a table scan.
    hop = f"LATERAL ({parent} WHERE id = line.parent_id LIMIT 1)" if native else f"({parent})"
    fence, beyond = ("AND line.parent_id <> %s", [before if native else before.hex]) if before else ("", [])
    found: dict[Any, Link] = {}
    keys = list(ids)
    with connection.cursor() as cursor:
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            cursor.execute(
                f"WITH RECURSIVE line AS ({parent} WHERE id IN ({', '.join(['%s'] * len(batch))}) UNION ALL "
                f"SELECT up.* FROM line, {hop} up WHERE up.id = line.parent_id AND {stop} {fence}) SELECT * FROM line",
                batch + beyond,
            )
            found.update((row[0], Link._make(row)) for row in cursor.fetchall())
    return {head: _trace(found, key) for key, head in ids.items()}


def line(head: UUID, stop: str, *, before: UUID | None = None) -> list[Link]:
    return lines([head], stop, before=before)[head]


def _trace(found: dict[Any, Link], key: Any) -> list[Link]:
    way = []
    while key in found:
        way.append(found[key])
        key = found[key].parent_id
    return way[::-1]


def replay(way: list[Link], values: dict[str, Any]) -> dict[str, Any]:
    """The plain state at the end of a way, given the state before it."""
    if way and way[0].snapshot is not None:
        values, way = loads(way[0].snapshot), way[1:]
    return fold(values, (Delta.loads(link.delta) for link in way))
