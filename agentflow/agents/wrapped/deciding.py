"""The agent's side of an approval and of a deferred call. `waits` is the graph's side."""

import logging
from collections.abc import Collection
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ApprovalRequired
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.tools import DeferredToolRequests, ToolApproved, ToolDefinition, ToolDenied
from pydantic_core import to_jsonable_python

from agentflow.agents import wire
from agentflow.agents.messages import Call, rejection, result_of
from agentflow.agents.wrapped.routine import Request, copied
from agentflow.agents.wrapped.turn import APPROVAL, DEFERRED, Turn
from agentflow.errors import InvalidGraph, _Diverged, _suggest

logger = logging.getLogger("agentflow.agents")


def plain(value: Any) -> Any:
    """As pydantic-ai writes a call's validated arguments."""
    return to_jsonable_python(value, serialize_unknown=True, bytes_mode="base64")


def call_of(part: ToolCallPart) -> Call:
    return Call(id=part.tool_call_id, name=part.tool_name, arguments=wire._arguments(part.args))


async def ask(
    turn: Turn, ctx: RunContext[Any], part: ToolCallPart, requests: DeferredToolRequests
) -> ToolApproved | ToolDenied:
    call, written = call_of(part), part.args_as_dict()
    tool = ctx.tool_manager.get_tool_def(part.tool_name) if ctx.tool_manager else None
    shown = _as_offered(requests.validated_args.get(call["id"], written), tool)
    key = f"the approval of {call['name']} ({call['id']})"
    decision = await turn.routine.call(Request(APPROVAL, key, about={"call": call, "arguments": shown}))
    if "arguments" not in decision:
        denial = rejection(decision["username"], decision["comment"])
        turn.messages.append(result_of(call, "rejected", denial))
        return ToolDenied(denial)
    turn.approved[part.tool_name, part.tool_call_id] = decision
    # The defaults that were shown are given too, so that one which is drawn afresh each time stays as approved.
    kept = decision["arguments"] if written.keys() <= shown.keys() else {}
    given = {name: value for name, value in written.items() if name in kept or not kept}
    return ToolApproved(override_args=copied({**kept, **given, **decision["changed"]}))


async def wait(turn: Turn, part: ToolCallPart) -> Any:
    call = call_of(part)
    key = f"the deferred result of {call['name']} ({call['id']})"
    return (await turn.routine.call(Request(DEFERRED, key, about={"call": call})))["result"]


async def require_approval(turn: Turn, part: ToolCallPart, tool: ToolDefinition, arguments: dict[str, Any]) -> None:
    """Lets a call through only if it needs no review, or is exactly what its review passed."""
    decision = turn.approved.get((part.tool_name, part.tool_call_id))
    if decision is None and part.tool_name in turn.spec.reviews:
        raise ApprovalRequired
    if decision and tool.durable is False:
        problem = f"Tool {part.tool_name!r} has durable=False, so each replay would repeat the call that was approved."
        await turn.routine.fail(InvalidGraph(f"{problem} Take that option off."))
    if decision is None or turn.routine.is_replaying:
        return
    approved, present = decision["arguments"], _as_offered(plain(arguments), tool)
    if differing := [name for name in {**approved, **present} if approved.get(name, ...) != present.get(name, ...)]:
        await turn.routine.fail(
            _Diverged(
                f"The call of {part.tool_name} would now run with another {', '.join(differing)} than was approved. "
                "Restore the code, or fork the run from before the review, so that it is asked again."
            )
        )


def warn_of_idle_gates(turn: Turn, offered: Collection[str]) -> None:
    """A server's tools are known only now. A tool may also be withheld on purpose, so this is no error."""
    for name in turn.spec.reviews.keys() - offered:
        message = "Agent %r: approval names %r, which is not among the tools of this run. %s"
        logger.warning(message, turn.spec.name, name, _suggest(name, offered))


def _as_offered(arguments: dict[str, Any], tool: ToolDefinition | None) -> dict[str, Any]:
    """A tool whose one parameter is an object is offered with that object's fields."""
    if tool and len(arguments) == 1:
        [(name, value)] = arguments.items()
        offered = tool.parameters_json_schema.get("properties", {})
        if isinstance(value, dict) and offered and name not in offered and value.keys() & offered.keys():
            return value
    return arguments
