"""The warning that no worker is taking work, for the pages on which someone is about to make some."""

from typing import Any

from agentflow.display import words
from agentflow.health import health


def warning() -> dict[str, Any]:
    found = health()
    return {"overdue": words.span(found.overdue), "overdue_queue": found.queue} if found.is_overdue else {}
