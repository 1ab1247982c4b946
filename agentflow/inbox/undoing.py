"""What would be undone, for the pages on which someone ends a run."""

from collections.abc import Sequence
from typing import NamedTuple

from django.db.models import Count, Exists, Max, OuterRef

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
    if root.status in ENDED or root.released:
        return []
    found = to_undo(root)
    if after and root._options.undoable:
        holders = Effect.objects.filter(key=OuterRef("key"), status__in=("held", "kept"))
        staying = holders.exclude(root__in=[root, *after], status="held")
        found |= Effect.objects.filter(~Exists(staying), root=root.pk, status="held")
    grouped = found.values_list("scope", "node", "in_doubt").annotate(times=Count("pk"), latest=Max("pk"))
    return [
        Step(words.place(f"{scope}/{node}"), times, in_doubt)
        for scope, node, in_doubt, times, _latest in grouped.order_by("-latest")
    ]
