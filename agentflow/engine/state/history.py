"""Says which of a tree's records lie behind a checkpoint, and so belong to a fork that starts there."""

from functools import cached_property
from uuid import UUID

from agentflow.models import Checkpoint, Run, lineage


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
    def _ways(self) -> dict[UUID, set[UUID]]:
        """The checkpoints of the checkpoint's own run, and of each of its ancestors up to the split."""
        ways, pk, head = {}, self.checkpoint.run_id, self.checkpoint.pk
        while True:
            ways[pk] = {UUID(link.id) for link in lineage.line(head, lineage.AT_INPUT)}
            run = self._runs[pk]
            if run.parent_id is None or run.origin_id is None:
                return ways
            pk, head = run.parent_id, run.origin_id

    def holds(self, run_id: UUID, checkpoint_id: UUID, *, after: bool = False) -> bool:
        """For something that a run did at that checkpoint or, with `after`, attempted just after it."""
        run = self._runs.get(run_id)
        if run is None or self.checkpoint.kind == "undo":  # the tree inherited it, or had stopped
            return True
        if run_id in self._ways:
            return checkpoint_id in self._ways[run_id] and not (after and checkpoint_id == self.checkpoint.pk)
        if after and checkpoint_id == run.head_id:
            return False
        while run.parent_id and run.parent_id not in self._ways:
            run = self._runs[run.parent_id]
        return run.origin_id != self.checkpoint.pk and any(run.origin_id in way for way in self._ways.values())
