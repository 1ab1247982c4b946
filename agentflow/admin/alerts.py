"""Trouble that no single run reports: stuck workers, notices that never went, and questions that lack people."""

from typing import Any

from django.db.models import Q

from agentflow.display import words
from agentflow.health import health
from agentflow.models import Run
from agentflow.models.audience import in_scope
from agentflow.models.notice import Notice
from agentflow.models.shortage import still_short
from agentflow.models.unanswerable import unanswerable

_NAMED = 3


def alerts(user: Any, run: Run | None = None) -> dict[str, Any]:
    only = {"root": run.pk} if run else {}
    stuck = unanswerable(user, _NAMED + 1, **only)
    # While that list is cut short, the rest of it would only come up again here.
    short = [] if len(stuck) > _NAMED else still_short(user, [pk for pk, _title in stuck], _NAMED + 1, **only)
    found = health()
    matters = Q(pending=None) | Q(pending__status="open")
    unsent = Notice.objects.filter(in_scope(user, "root"), Q(due=None) | Q(attempts__gt=4), matters)
    return {
        "overdue": words.span(found.overdue) if found.is_overdue else "",
        "stall": found.stall if found.stuck else None,
        "unsent": (unsent.filter(root=run.root_id) if run else unsent).exists(),
        "overdue_queue": found.queue,
        "unanswerable": stuck[:_NAMED],
        "more_unanswerable": len(stuck) > _NAMED,
        "short": short[:_NAMED],
        "more_short": len(short) > _NAMED,
    }
