"""The agent's side of what others decide: an approval, a deferred call, a retry. `waits` is the graph's side."""

import logging
from collections.abc import Collection
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ApprovalRequired, ModelRetry, ToolFailed, ToolRetriesExceeded
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.tools import DeferredToolRequests, ToolApproved, ToolDefinition, ToolDenied
from pydantic_core import to_jsonable_python

from agentflow.agents import wire
from agentflow.agents.messages import Call, as_text, rejection, result_of
from agentflow.agents.wrapped.routine import Request, copied
from agentflow.agents.wrapped.turn import APPROVAL, DEFERRED, LOOKUP, Turn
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
    about = {"call": call, "arguments": shown, **({"deps": turn.deps_digest} if turn.deps_digest else {})}
    decision = await turn.routine.call(Request(APPROVAL, key, about=about))
    if "arguments" not in decision:
        denial = rejection(decision["username"], decision["comment"])
        turn.messages.append(result_of(call, "rejected", denial))
        return ToolDenied(denial)
    turn.approved[part.tool_name, part.tool_call_id] = decision
    # A default that is no longer the one shown, as when it is drawn afresh, is given. Others must stay unvalidated.
    kept = decision["arguments"] if written.keys() <= shown.keys() else {}
    given = {name: value for name, value in written.items() if name in kept or not kept}
    moved = {name: value for name, value in kept.items() if shown.get(name, ...) != value}
    changed = {name: _as_sparse(new, shown.get(name), written.get(name)) for name, new in decision["changed"].items()}
    return ToolApproved(override_args=copied({**moved, **given, **changed}))


def _as_sparse(changed: Any, shown: Any, written: Any) -> Any:
    """Less the empty defaults that neither the model nor the reviewer set, which a partial update would write."""
    kinds = {type(changed), type(shown), type(written)}
    if kinds == {list} and len(changed) == len(shown) == len(written):
        return list(map(_as_sparse, changed, shown, written))
    if kinds != {dict} or not written.keys() <= shown.keys():
        return changed
    return {
        name: _as_sparse(value, shown.get(name), written.get(name))
        for name, value in changed.items()
        if name in written or value or value != shown.get(name, ...)
    }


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
    if turn.deps_digest and decision.get("deps") not in (None, turn.deps_digest):
        problem = f"What deps reads has changed since the call of {part.tool_name} was asked."
        await turn.routine.fail(_Diverged(f"{problem} Fork the run from before the review, so that it is asked again."))
    if differing := [name for name in {**approved, **present} if approved.get(name, ...) != present.get(name, ...)]:
        await turn.routine.fail(
            _Diverged(
                f"The call of {part.tool_name} would now run with another {', '.join(differing)} than was approved. "
                "Restore the code, or fork the run from before the review, so that it is asked again."
            )
        )


def require_the_changes(turn: Turn, part: ToolCallPart, tool: ToolDefinition, arguments: dict[str, Any]) -> None:
    """A reviewer's value goes through the tool's validators. If they turn it into another, nobody has approved that."""
    changed = turn.approved.get((part.tool_name, part.tool_call_id), {}).get("changed")
    present = _as_offered(plain(arguments), tool) if changed else {}
    if changed and (
        turned := {name: present[name] for name in changed if present.get(name, ...) not in (..., changed[name])}
    ):
        raise ToolFailed(
            f"This call did not run. Its reviewer changed it to {as_text(changed)}, which the tool would read as "
            f"{as_text(turned)}. Call it again, so that it gets what the reviewer chose."
        )


async def pass_spent_retries(turn: Turn, ctx: RunContext[Any], part: ToolCallPart, error: Exception) -> None:
    """Once a run has failed on a tool's last retry and been retried, the model is told, and goes on."""
    is_spent = isinstance(error, ToolRetriesExceeded) and error.tool_name == part.tool_name
    refusal = error.__cause__ if is_spent else error if ctx.retry >= ctx.max_retries else None
    if not isinstance(refusal, ModelRetry):
        return

    async def was_retried() -> dict[str, bool]:
        step: Any = turn.routine.ctx
        run = step._visit.run
        return {"result": step.attempt > 1 and not run._memo.failures and not run.crashes}  # as `runs.retry` leaves it

    key = f"one more try after {part.tool_name} ({part.tool_call_id})"
    if (await turn.routine.call(Request(LOOKUP, key, was_retried)))["result"]:
        raise ToolFailed(refusal.message)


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
