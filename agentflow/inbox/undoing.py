"""What would be undone, for the pages on which someone ends a run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from uuid import UUID

from django.db.models import Count, Exists, Max, OuterRef, QuerySet

from agentflow.display import words
from agentflow.models import Run
from agentflow.models.effect import Effect, to_undo
from agentflow.models.run import ENDED


class Step(NamedTuple):
    name: str
    times: int
    in_doubt: bool


def steps(root: Run, after: Sequence[Run] = ()) -> list[Step]:
    """In order. A step that was visited again and again comes once, in the place of its latest visit.

    The runs in `after` are cancelled first, so what they share with this one falls to it.
    """
    if not _can_give_up(root):
        return []
    found = to_undo(root)
    if after and root._options.undoable:
        holders = Effect.objects.filter(key=OuterRef("key"), status__in=("held", "kept"))
        staying = holders.exclude(root__in=[root, *after], status="held")
        found |= Effect.objects.filter(~Exists(staying), root=root.pk, status="held")
    return _by_root(found)[root.pk]


def steps_of_each(roots: Iterable[Run]) -> dict[UUID, list[Step]]:
    """`steps`, for any number of runs in one query."""
    return _by_root(to_undo(*filter(_can_give_up, roots)))


def _can_give_up(root: Run) -> bool:
    return root.status not in ENDED and not root.released


def _by_root(effects: QuerySet[Effect]) -> dict[UUID, list[Step]]:
    grouped = effects.values_list("root", "scope", "node", "in_doubt").annotate(times=Count("pk"), latest=Max("pk"))
    found: dict[UUID, list[Step]] = defaultdict(list)
    for root, scope, node, in_doubt, times, _latest in grouped.order_by("-latest"):
        found[root].append(Step(words.place(f"{scope}/{node}"), times, in_doubt))
    return found
