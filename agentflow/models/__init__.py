"""The tables. Read them freely; change them only through `agentflow.runs` and `agentflow.reviews`."""

from agentflow.models import (  # noqa: F401
    assignee,
    data_key,
    decision,
    editor,
    effect,
    event,
    file_hold,
    keyring,
    limits,
    message,
    notice,
    once_result,
    receipt,
    schedule,
    stall,
    start_key,
    structure,
    subject,
)
from agentflow.models.checkpoint import Checkpoint
from agentflow.models.pending import PendingResponse
from agentflow.models.run import Run
from agentflow.models.tag import Tag

__all__ = ["Checkpoint", "PendingResponse", "Run", "Tag"]
