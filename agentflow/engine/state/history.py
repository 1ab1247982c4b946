"""Says which of a tree's records lie behind a checkpoint, and so belong to a fork that starts there."""

from functools import cached_property
from itertools import islice
from uuid import UUID

from agentflow.models import Checkpoint, Run, lineage
from agentflow.models.run import ENTER


class History:
    """The way to the checkpoint, the splits that were joined on it, and the branches beside it as they stand."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # A fork's first checkpoint may have been given branches that its own history does not hold.
        while checkpoint.kind == "fork" and checkpoint.run.parent_id is None and checkpoint.parent:
            checkpoint = checkpoint.parent
        self.checkpoint, self.root_id = checkpoint, checkpoint.root_id

    @cached_property
    def _runs(self) -> dict[UUID, Run]:
        return Run.objects.filter(root=self.root_id).only("parent", "origin", "head").in_bulk()

    @cached_property
    def _ways(self) -> dict[UUID, "_Way"]:
        """Of the checkpoint's own run, and of each of its ancestors up to the split."""
        ways, pk, head = {}, self.checkpoint.run_id, self.checkpoint.pk
        while True:
            ways[pk], run = _Way(head), self._runs[pk]
            if run.parent_id is None or run.origin_id is None:
                return ways
            pk, head = run.parent_id, run.origin_id

    def holds(self, run_id: UUID, checkpoint_id: UUID, *, attempted: str = "") -> bool:
        """For what a run did at that checkpoint, or for the node that it `attempted` after it and never committed."""
        run = self._runs.get(run_id)
        if run is None or self.checkpoint.kind == "undo":  # the tree inherited it, or had stopped
            return True
        if way := self._ways.get(run_id):
            return way.has_left(checkpoint_id, attempted) if attempted else checkpoint_id in way.places
        if attempted and run.head_id and not _Way(run.head_id).has_left(checkpoint_id, attempted):
            return False
        while run.parent_id not in self._ways:
            run = self._runs[run.parent_id]  # type: ignore[index]  # the top-level run has a way
        way = self._ways[run.parent_id]
        is_beside = any(self._runs[pk].origin_id == run.origin_id for pk in self._ways)
        return is_beside or way.places.get(run.origin_id, way.last_join) < way.last_join


class _Way:
    """One run's checkpoints, up to a head."""

    def __init__(self, head: UUID) -> None:
        self._links = lineage.line(head, lineage.AT_INPUT)
        self.places: dict[UUID | None, int] = {UUID(link.id): place for place, link in enumerate(self._links)}
        self.last_join = max((place for place, link in enumerate(self._links) if link.kind == "join"), default=-1)

    def has_left(self, checkpoint: UUID, node: str) -> bool:
        """If not, a fork attempts the node again under a key of its own, and so does not build on the old attempt."""
        later = islice(self._links, self.places.get(checkpoint, len(self._links)) + 1, None)
        return any(
            link.kind not in ("edit", "review", "fork") or (link.restart_phase == ENTER and link.restart_node != node)
            for link in later
        )
