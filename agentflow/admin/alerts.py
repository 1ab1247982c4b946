"""Trouble that no single run reports: work that is not being taken, and questions that nobody can answer."""

from typing import Any

from agentflow.display import words
from agentflow.health import health
from agentflow.models import Run
from agentflow.models.unanswerable import unanswerable

_NAMED = 3


def alerts(user: Any, run: Run | None = None) -> dict[str, Any]:
    stuck = unanswerable(user, _NAMED + 1, root=run.pk) if run else unanswerable(user, _NAMED + 1)
    found = health()
    return {
        "overdue": "" if found.ok else words.span(found.overdue),
        "overdue_queue": found.queue,
        "unanswerable": stuck[:_NAMED],
        "more_unanswerable": len(stuck) > _NAMED,
    }
