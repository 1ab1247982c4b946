"""The tables. Read them freely; change them only through `agentflow.runs` and `agentflow.reviews`."""

from agentflow.models import assignee, decision, editor, event, notice, once_result, stall, start_key, structure  # noqa: F401
from agentflow.models.checkpoint import Checkpoint
from agentflow.models.pending import PendingResponse
from agentflow.models.run import Run
from agentflow.models.tag import Tag

__all__ = ["Checkpoint", "PendingResponse", "Run", "Tag"]
