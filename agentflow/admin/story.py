"""A top-level run's past: its own checkpoints, those that it inherits as a fork, and the forks beside it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import UUID

from django.db.models import Case, Count, Max, Q, QuerySet, Value, When
from django.utils.safestring import SafeString

from agentflow import access
from agentflow.display import svg
from agentflow.display.trace import Atlas, Move
from agentflow.graph import export
from agentflow.graph.codec import loads
from agentflow.graph.registry import find_plan
from agentflow.models import Checkpoint, Run
from agentflow.models.effect import Effect
from agentflow.models.event import Event
from agentflow.models.run import ENTER, LEAVE, RETURN, UNDO
from agentflow.models.structure import Structure

MOST_FORKS = 200


@dataclass
class Twig:
    """A run in the tree of forks. `point` is where it left its source, and `by` who forked it."""

    run: Run
    point: Checkpoint | None
    by: str
    forks: list["Twig"]


class Story:
    """It holds only what this user may see."""

    def __init__(self, user: Any, run: Run) -> None:
        self.run = run
        self.thread = access.runs(user).filter(parent=None, graph=run.graph, thread=run.thread)
        forks = list(self.thread.exclude(fork_label="a").filter(ancestor__isnull=False).order_by("-pk")[:MOST_FORKS])
        self._runs = {one.pk: one for one in (*forks, run)}
        logged = Event.objects.filter(root__in=list(self._runs), kind="forked").values_list("root", "payload")
        forked = {root: loads(payload) for root, payload in logged} if forks else {}
        pks = {root: UUID(data["checkpoint"]) for root, data in forked.items()}
        self.forkers: dict[UUID, str] = {root: data.get("by", "") for root, data in forked.items()}
        points = access.checkpoints(user).select_related("run", "root").defer("delta", "snapshot")
        found = points.in_bulk(set(pks.values()))
        self._points = {root: found[pk] for root, pk in pks.items() if pk in found}
        self._runs |= {point.root_id: point.root for point in found.values() if point.root_id not in self._runs}

    @property
    def point(self) -> Checkpoint | None:
        """Where this run was forked."""
        return self._points.get(self.run.pk)

    @property
    def forked_by(self) -> str:
        return self.forkers.get(self.run.pk, "")

    @cached_property
    def _line(self) -> list[UUID]:
        """This run, its source, that one's source, and so on."""
        line = [self.run.pk]
        while point := self._points.get(line[-1]):
            line.append(point.root_id)
        return line

    @cached_property
    def tree(self) -> Twig:
        twigs = {
            pk: Twig(self._runs[pk], self._points.get(pk), self.forkers.get(pk, ""), []) for pk in sorted(self._runs)
        }
        for twig in twigs.values():
            if twig.point:
                twigs[twig.point.root_id].forks.append(twig)
        return twigs[self._line[-1]]

    @cached_property
    def family(self) -> list[tuple[int, Twig]]:
        """The tree in reading order, with each run's depth."""
        listed, pending = [], [(0, self.tree)]
        while pending:
            depth, twig = pending.pop()
            listed.append((depth, twig))
            pending += [(depth + 1, fork) for fork in reversed(twig.forks)]
        return listed

    @cached_property
    def checkpoints(self) -> QuerySet[Checkpoint]:
        """Ids rise with time, so they order these."""
        wanted = Q(root=self.run.pk)
        for fork in self._line[:-1]:
            point = self._points[fork]
            wanted |= Q(root=point.root_id, pk__lte=point.pk)
            if point.run.parent_id:  # its siblings were copied as they stood when the fork was made
                wanted |= Q(run__in=_beside(point.run).values("pk"), pk__lt=fork)
        return Checkpoint.objects.filter(wanted)

    @cached_property
    def atlas(self) -> Atlas | None:
        """The graph as it was when the run last moved."""
        if content := Structure.objects.filter(pk=self.run.structure_id).values_list("content", flat=True).first():
            return Atlas(loads(content))
        plan = find_plan(self.run.graph)
        return Atlas(export.to_json(plan)) if plan else None

    def is_missed_deadline(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.kind == "skip" and self.atlas is not None and self.atlas.is_wait(checkpoint.path)

    def drawing(self, chosen: Checkpoint | None = None, *, fit: bool = True) -> SafeString | None:
        if self.atlas is None:
            return None
        columns = ("kind", "node", "path", "restart_phase", "restart_node", "following")
        moves = [
            Move(kind, node, path, restart if phase == LEAVE else "", loads(following), times)
            for kind, node, path, phase, restart, following, times in self.checkpoints.values_list(*columns)
            .annotate(Count("pk"))
            .order_by()
        ]
        at_a_node = Run.objects.filter(root=self.run.pk, phase__in=(ENTER, LEAVE, RETURN, UNDO))
        stopped = at_a_node.exclude(status="completed")
        is_untried = Q(status="failed", attempt=0, head__kind="edit")  # it failed before an edit brought it here
        colour = Case(When(is_untried, then=Value("waiting")), default="status")
        places = stopped.annotate(colour=colour).values_list("scope", "node", "colour").order_by().distinct()
        marks = self.atlas.marks(moves, places, completed=self.run.status == "completed")
        if marks.undone:
            standing = Effect.objects.filter(root=self.run.pk).exclude(status="undone").values_list("scope", "node")
            marks.in_force = {self.atlas.path(*place) for place in standing.order_by().distinct()}
        marks.chosen = self.atlas.path(chosen.path) if chosen and chosen.node else ""
        return svg.draw(self.atlas.structure, marks, fit=fit)


def _beside(child: Run) -> QuerySet[Run]:
    """The siblings of a child run and of its ancestors, with all their descendants."""
    tree, alongside, above = Run.objects.filter(root=child.root_id), Q(), child
    while above.parent is not None:
        alongside |= Q(parent=above.parent_id, batch=above.batch) & ~Q(pk=above.pk)
        above = above.parent
    siblings, within = tree.filter(alongside).values("pk"), Q()
    for generations in range(tree.aggregate(deepest=Max("depth"))["deepest"]):
        within |= Q(**{f"{'parent__' * generations}pk__in": siblings})
    return tree.filter(within)
