"""What will repeat: the steps ahead of a run that it, or any run that shares its original, has run or attempted.

Every preview and warning asks here. Where the record leaves a doubt, a step is listed.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Count, Max, Q
from django.db.models.functions import Length

from agentflow.errors import _Misfit
from agentflow.graph.codec import loads
from agentflow.graph.nodes import END, START, Node
from agentflow.graph.plan import Plan
from agentflow.graph.registry import find_plan
from agentflow.models import map_items
from agentflow.models.checkpoint import Checkpoint
from agentflow.models.effect import Effect
from agentflow.models.map_items import Item
from agentflow.models.notes import Memo
from agentflow.models.pending import PendingResponse
from agentflow.models.run import BEGIN, ENTER, JOIN, UNDO, UNFINISHED, Run

_COLUMNS = (
    *("pk", "graph", "fork_label", "root", "parent", "depth", "scope", "role", "split", "origin", "position"),
    *("status", "phase", "node", "attempt", "leased", "memo"),
)


class Repeat(NamedTuple):
    path: str
    times: int
    """The visits that finished."""
    undone: int
    """How many of those have been undone."""
    in_doubt: bool
    """A visit began and never finished, so it may have acted outside the database."""
    forks: list[str]
    """The labels of the runs that did it."""


class _Deed(NamedTuple):
    run: UUID
    path: str
    times: int = 0
    """Neither this nor `undone`, for an attempt."""
    undone: int = 0


def kin(roots: Collection[Run]) -> dict[UUID, frozenset[UUID]]:
    """For each top-level run, itself and the others in its tree of forks. It makes one query."""
    near = Run.objects.filter(graph__in={one.graph for one in roots}, thread__in={one.thread for one in roots})
    forks = near.filter(parent=None).exclude(fork_label="a")
    originals: dict[UUID, UUID] = {}
    for pk, source in forks.order_by(Length("fork_label"), "fork_label").values_list("pk", "ancestor"):  # sources first
        originals[pk] = originals.setdefault(source, source) if source else pk
    return {
        root.pk: frozenset({root.pk, *(pk for pk, first in originals.items() if first == originals.get(root.pk))})
        for root in roots
    }


def family_of(root: Run) -> "Family":
    members = kin([root])[root.pk]
    return families([members])[members]


def families(wanted: Collection[frozenset[UUID]]) -> dict[frozenset[UUID], "Family"]:
    """Reads their records together."""
    roots = {pk for members in wanted for pk in members}
    runs = {run.pk: run for run in Run.objects.filter(root__in=roots).values_list(*_COLUMNS, named=True)}
    deeds = [deed for deed in _deeds(roots, runs.values()) if deed.run in runs]  # a worker may have split since
    return {
        members: Family(
            {pk: run for pk, run in runs.items() if run.root in members},
            [deed for deed in deeds if runs[deed.run].root in members],
        )
        for members in wanted
    }


class Family:
    """A run and all its forks, with their branches and subgraphs, as they stood when they were read."""

    def __init__(self, runs: dict[UUID, Any], deeds: list[_Deed]) -> None:
        self._runs, self._deeds = runs, deeds
        self.roots = {run.root for run in runs.values()}

    @cached_property
    def _items(self) -> dict[UUID, Item]:
        return map_items.identify(self._runs)

    def counterparts(self, run: UUID) -> list[UUID]:
        """The runs in the same subgraph that work on the same map items as this one, or like it on none."""
        return self._alike[self._runs[run].scope, self._items[run]]

    @cached_property
    def _alike(self) -> dict[tuple[str, Item], list[UUID]]:
        alike = defaultdict(list)
        for pk, item in self._items.items():
            alike[self._runs[pk].scope, item].append(pk)
        return alike

    def ahead(self, run: UUID, *, approving: bool = False) -> dict[str, Node]:
        """By path, the nodes that this run, those below it and then those above it can still reach."""
        return {path: node for nodes in self._ahead(run, approving).values() for path, node in nodes.items()}

    def repeats(self, run: UUID, *, approving: bool = False, resumes: str = "") -> list[Repeat]:
        """Those of the steps `ahead` that have been run or attempted for the same map items, earliest first.

        With `approving`, the run's review takes none of its other routes. `resumes` is the step whose attempted
        visit the run goes on with, under the same key.
        """
        ahead, found = self._ahead(run, approving), defaultdict(list)
        for deed in self._deeds:
            doer, item = self._runs[deed.run], self._items[deed.run]
            path = _todays_path(find_plan(doer.graph), deed.path)
            is_resumed = (deed.run, deed.path) == (run, resumes) and not (deed.times or deed.undone)
            # What lies ahead of a map's split lies ahead for all its items.
            if not is_resumed and any(path in ahead.get(item[:maps], ()) for maps in range(len(item) + 1)):
                found[path].append(deed)
        steps = {path for nodes in ahead.values() for path, node in nodes.items() if node.kind == "step"}
        return [self._sum(path, deeds) for path, deeds in found.items() if path in steps]

    def _sum(self, path: str, deeds: list[_Deed]) -> Repeat:
        labels = sorted({self._runs[deed.run].fork_label for deed in deeds}, key=lambda label: (len(label), label))
        in_doubt = any(not (deed.times or deed.undone) for deed in deeds)
        return Repeat(path, sum(deed.times for deed in deeds), sum(deed.undone for deed in deeds), in_doubt, labels)

    def _ahead(self, pk: UUID, approving: bool) -> dict[Item, dict[str, Node]]:
        ahead: dict[Item, dict[str, Node]] = defaultdict(dict)
        for run in self._with_relatives(pk):
            plan = find_plan(run.graph, run.scope)
            if plan and run.status in UNFINISHED and run.phase != UNDO:
                scope = _todays_path(find_plan(run.graph), run.scope)
                split = run.split if run.role in ("map", "parallel") else ""
                reached = _reach(plan, scope, split, run.phase, run.node, approving and run.pk == pk)
                ahead[self._items[run.pk]] |= reached
        return ahead

    def _with_relatives(self, pk: UUID) -> Iterator[Any]:
        """Its ancestors, itself and its descendants."""
        above = pk
        while above in self._runs:
            yield self._runs[above]
            above = self._runs[above].parent
        below = [pk]
        while below:
            children = self._children.get(below.pop(), ())
            yield from children
            below += (child.pk for child in children)

    @cached_property
    def _children(self) -> dict[UUID, list[Any]]:
        children = defaultdict(list)
        for run in self._runs.values():
            children[run.parent].append(run)
        return children


@lru_cache(maxsize=1024)
def _reach(plan: Plan, scope: str, split: str, phase: str, stored: str, approving: bool) -> dict[str, Node]:
    """What one run can itself reach or start. A branch ends at its join, from which its parent goes on."""
    try:
        node, stop = START if phase == BEGIN else plan.current_name(stored), plan.split(split).join if split else END
        way = plan.exits.get(node)
        if phase == JOIN:
            firsts = [plan.split(node).join]
        elif phase == ENTER and not approving:
            firsts = [node]
        else:
            firsts = [*way.targets.values(), *([way.join] if way.splits else [])] if way else []
        names = {name for first in firsts for name in plan.reachable(first, stop=stop)}
        if phase == ENTER and approving:
            names.add(node)
    except _Misfit:  # an edit may yet send it anywhere
        names = set(plan.nodes)
    return dict(_with_subgraphs(plan, scope, names))


def _with_subgraphs(plan: Plan, scope: str, names: Collection[str]) -> Iterator[tuple[str, Node]]:
    for name, node in plan.nodes.items():
        if name in names:
            yield (path := _joined(scope, name)), node
            if node.kind == "subgraph":
                yield from _with_subgraphs(node.action, path, node.action.nodes)


@lru_cache(maxsize=1024)
def _todays_path(plan: Plan | None, path: str) -> str:
    with suppress(_Misfit, AttributeError):  # the code has lost it, or what was a subgraph is now a step
        return plan.spellings(path)[0] if plan and path else path
    return path


def _joined(scope: str, node: str) -> str:
    return f"{scope}/{node}" if scope else node


def _deeds(roots: set[UUID], runs: Iterable[Any]) -> Iterator[_Deed]:
    steps = Checkpoint.objects.filter(root__in=roots, kind="step").values_list("run", "path")
    finished = {}
    for run, path, times, last in steps.annotate(times=Count("pk"), last=Max("created_at")).order_by("last"):
        finished[run, path] = last
        yield _Deed(run, path, times)
    undone = Effect.objects.filter(root__in=roots, status="undone", in_doubt=False)
    visits = undone.values_list("run", "scope", "node", "key").distinct()  # each fork that built on it has a row
    for (run, path), times in Counter((run, _joined(scope, node)) for run, scope, node, _key in visits).items():
        yield _Deed(run, path, undone=times)
    for run, path, when in _earlier_attempts(roots):
        if finished.get((run, path), when) <= when:
            yield _Deed(run, path)
    for one in runs:
        # A run that is being undone keeps its place in its memo.
        visit = Memo.loads(one.memo).ending if one.phase == UNDO else one._asdict()
        if visit["phase"] == ENTER and (visit["attempt"] or visit.get("leased")):
            yield _Deed(one.pk, _joined(one.scope, visit["node"]))


def _earlier_attempts(roots: set[UUID]) -> Iterator[tuple[UUID, str, Any]]:
    """Those that a run's own row no longer counts, or never did."""
    # An edit or a decision that ends an attempted visit has the number of the attempt that would have been next.
    ended = Checkpoint.objects.filter(root__in=roots, attempt__gt=1, kind__in=("edit", "review", "skip"))
    for run, scope, following, when in ended.values_list("run", "run__scope", "parent__following", "created_at"):
        yield from ((run, _joined(scope, node), when) for node in loads(following or "[]"))
    # A step that stopped to ask, or raised Interrupt, has failed no attempt. A breakpoint's pause comes before any.
    by_the_step = Q(kind="interrupt") & ~Q(title__regex=r"^Paused (before|after) \S+$") | Q(
        terms__contains='"role":"ask"'
    )
    yield from PendingResponse.objects.filter(by_the_step, root__in=roots).values_list("run", "path", "created_at")
