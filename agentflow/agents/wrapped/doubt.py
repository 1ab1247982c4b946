"""Calls that may have acted, and that pydantic-ai would have the model make again as new calls.

It keeps only the words of such a failure, so they are known by those.
"""

import re
from collections.abc import Mapping
from typing import Any

from agentflow import AgentflowError
from agentflow.agents.wrapped.routine import Request

_TOOL_TIMED_OUT = re.compile(r"Timed out after \S+ seconds\.$")
_SERVER_DID_NOT_ANSWER = re.compile(
    r"Connection closed|Request '\S+' timed out|SSE stream (failed|ended)|HTTP request failed|Failed to send a response"
)


def is_repeatable(params: Any) -> bool:
    """Whether its tool is marked so, as by an MCP server."""
    tool = getattr(getattr(params, "tool", None) or params, "tool_def", None)
    return bool(tool and tool.annotations and (tool.annotations.read_only or tool.annotations.idempotent))


def refuse_to_ask_again(request: Request, result: Mapping[str, Any], *, used_its_key: bool) -> None:
    """Fails the step, so that a person decides, and a retry keeps the idempotency key."""
    words = result["message"] if result["kind"] == "model_retry" else ""
    if used_its_key and result["kind"] == "validation_error":
        cause = "It raised a ValidationError."
    elif (used_its_key and _TOOL_TIMED_OUT.match(words)) or _SERVER_DID_NOT_ANSWER.match(words):
        cause = f"{words.rstrip('.')}."
    else:
        return
    if not request.about.get("is_repeatable"):
        raise AgentflowError(f"It is not known whether {request.key} acted. {cause} Find out, then retry or cancel.")
