"""What would be undone, for the pages on which someone ends a run."""

from typing import NamedTuple

from django.db.models import Count, Max

from agentflow.display import words
from agentflow.models import Run
from agentflow.models.effect import to_undo
from agentflow.models.run import ENDED


class Step(NamedTuple):
    name: str
    times: int
    in_doubt: bool


def steps(root: Run) -> list[Step]:
    """In order. A step that was visited again and again comes once, in the place of its latest visit."""
    if root.status in ENDED or root.released:
        return []
    grouped = to_undo(root).values_list("scope", "node", "in_doubt").annotate(times=Count("pk"), latest=Max("pk"))
    return [
        Step(words.place(f"{scope}/{node}"), times, in_doubt)
        for scope, node, in_doubt, times, _latest in grouped.order_by("-latest")
    ]
