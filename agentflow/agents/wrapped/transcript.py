"""Writes down what an agent says and does as `messages`, and turns those back into its history."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, CallToolsNode, ModelRequestNode, ModelRetry, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
)
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults

from agentflow.agents import wire
from agentflow.agents.messages import Call, Message, Status, as_text, feedback, remarks, result_of, storable
from agentflow.agents.window import Window
from agentflow.agents.wrapped import deciding
from agentflow.agents.wrapped.routine import Request
from agentflow.agents.wrapped.turn import PREPARING, Turn

Patch = dict[str, Any]
"""How a turn changed pydantic-ai's history: it `kept` so many messages and `added` these. The result stands for the
first `covers` of our `messages`, for as long as those have this `digest`."""

_STATUSES: dict[str, Status] = {"success": "ok", "denied": "rejected", "retried": "invalid"}
_CUTS: dict[str | None, str] = {"length": "at the length limit", "content_filter": "by a filter"}


class Transcript(AbstractCapability[Any]):
    """The outermost capability, so it sees replies and results as the agent's own hooks leave them."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._reply: ModelResponse | None = None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, CallToolsNode):
            if self._reply is None and ctx.tool_manager:
                deciding.warn_of_idle_gates(self._turn, ctx.tool_manager.tools or {})
            self._note_reply(node.model_response)
        elif isinstance(node, ModelRequestNode) and self._reply:
            self.note_request(node.request)
            about = {"history": [*ctx.messages, node.request]}
            await self._turn.routine.call(Request(PREPARING, "the end of a reply's calls", about=about))
        return node

    async def before_tool_validate(self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any) -> Any:
        self._require_whole_reply()
        return args

    async def before_output_process(self, ctx: RunContext[Any], *, output_context: Any, output: Any) -> Any:
        if output_context.has_function or output_context.tool_call:
            self._require_whole_reply()
        return output

    def _require_whole_reply(self) -> None:
        """Arguments that never arrived would be defaults, and "Pay 100" may be the start of "Pay 1000"."""
        if cause := self._reply and _CUTS.get(self._reply.finish_reason):
            raise ModelRetry(f"Your reply was cut off {cause}, so this call did not run. Give a shorter one.")

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        deciding.require_the_changes(self._turn, call, tool_def, args)
        try:
            result = await handler(args)
        except ApprovalRequired:
            raise
        except Exception as error:
            self._turn.begun.add(call.tool_call_id)
            await deciding.pass_spent_retries(self._turn, ctx, call, error)
            if not (isinstance(error, CallDeferred) and ctx.tool_call_approved):
                raise
            result = await deciding.wait(self._turn, call)  # pydantic-ai asks its handlers only once about a call.
        returned = result if isinstance(result, ToolReturn) else ToolReturn(result)
        if self._reply and any(call.tool_call_id == made.tool_call_id for made in self._reply.tool_calls):
            part = ToolReturnPart(call.tool_name, returned.return_value, call.tool_call_id)
            self._turn.messages.append(result_of(deciding.call_of(call), "ok", _text(part)))
        decision = self._turn.approved.pop((call.tool_name, call.tool_call_id), None)
        if notes := decision and remarks(decision["changed"], decision["comment"]):
            notes = f"From the review of {call.tool_name} ({call.tool_call_id}): {notes}"  # It follows all the results.
            more = [returned.content] if isinstance(returned.content, str) else returned.content or []
            return replace(returned, content=[*more, notes] if more else notes)
        return result

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """A tool that `approval` names goes to its review, whatever handler the agent has."""
        self._turn.begun.update(call.tool_call_id for call in requests.calls)
        gated = [call for call in requests.approvals if call.tool_name in self._turn.spec.reviews]
        approvals = {call.tool_call_id: await deciding.ask(self._turn, ctx, call, requests) for call in gated}
        return requests.build_results(approvals=approvals, metadata=requests.metadata) if gated else None

    def _note_reply(self, reply: ModelResponse) -> None:
        turn, self._reply = self._turn, reply
        cost, turn.unreported_cost = turn.unreported_cost, None
        message: Message = {**wire.to_message(reply), "cost": None if cost is None else f"{cost.normalize():f}"}
        turn.messages.append(message if turn.window == Window() else {**message, "window": asdict(turn.window)})
        turn.approved.clear()
        turn.begun.clear()

    def note_request(self, request: ModelRequest) -> None:
        """What else the model is about to hear: results that no tool returned, and corrections."""
        messages, told = self._turn.messages, set()
        for message in reversed(messages):
            if message["role"] == "assistant":
                break
            told.add(message.get("call_id"))
        parts: Sequence[Any] = request.parts
        for part in parts:
            if not getattr(part, "tool_name", None):
                if content := getattr(part, "content", None):
                    messages.append(feedback(_words(content)))
            elif part.tool_call_id not in told:
                status = _STATUSES.get(getattr(part, "outcome", "retried"), "failed")
                status = "failed" if status == "invalid" and part.tool_call_id in self._turn.begun else status
                call = Call(id=part.tool_call_id, name=part.tool_name, arguments="")
                messages.append(result_of(call, status, _text(part)))


def _text(part: Any) -> str:
    if not isinstance(part, ToolReturnPart):
        return _words(part.content)
    files = [f"({file.media_type})" if hasattr(file, "data") else "(a file)" for file in part.files]
    return " ".join(filter(None, [part.model_response_str(wrap_if_error=False), *files])) or "Done."


def _words(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    return storable("\n".join(as_text(part) if isinstance(part, str | dict) else "(a file)" for part in parts))


def stored_history(patches: Sequence[Patch], earlier: Sequence[Message]) -> tuple[list[Any], int]:
    """pydantic-ai's history as JSON, and how many of these messages it stands for. None, if they were edited."""
    if not patches or patches[-1]["digest"] != digest(earlier[: patches[-1]["covers"]]):
        return [], 0
    history: list[Any] = []
    for patch in patches:
        history[patch["kept"] :] = _unpacked(patch["added"])
    return history, patches[-1]["covers"]


def history(stored: list[Any], rest: Sequence[Message], system: Sequence[SystemPromptPart]) -> list[ModelMessage]:
    opening = [ModelRequest(list(system))] if system else []
    return [*opening, *ModelMessagesTypeAdapter.validate_python(stored), *wire.to_history("", rest)]


def patch(stored: list[Any], final: list[ModelMessage], messages: Sequence[Message]) -> Patch:
    new = ModelMessagesTypeAdapter.dump_python(final, mode="json")
    kept = next((at for at, (old, now) in enumerate(zip(stored, new, strict=False)) if old != now), None)
    kept = min(len(stored), len(new)) if kept is None else kept
    return {"kept": kept, "added": list(_packed(new[kept:])), "covers": len(messages), "digest": digest(messages)}


def _packed(messages: list[Any]) -> Iterator[Any]:
    """Each request holds all the instructions. `True` stands for the same ones again."""
    last = None
    for message in messages:
        instructions = message.get("instructions")
        yield {**message, "instructions": True} if instructions and instructions == last else message
        last = instructions or last


def _unpacked(messages: list[Any]) -> Iterator[Any]:
    last = None
    for message in messages:
        message = {**message, "instructions": last} if message.get("instructions") is True else message
        last = message.get("instructions") or last
        yield message


def digest(plain: Any) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:32]
