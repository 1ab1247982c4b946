"""The UI message stream of Vercel's AI SDK, version 6 and later. A turn's whole reply is one message."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field
from pydantic_ai.ui.vercel_ai import VercelAIEventStream
from pydantic_ai.ui.vercel_ai.response_types import (
    DataChunk,
    MessageMetadataChunk,
    StartChunk,
    ToolApprovalRequestChunk,
)
from pydantic_core import from_json

from agentflow.agents.chat.asking import Refusal, Said, Shape, Ticket, Verdict, only_text, shaped
from agentflow.agents.chat.conversation import Turn
from agentflow.agents.chat.protocol import Protocol, at_once, call_part
from agentflow.agents.chat.standing import Standing
from agentflow.agents.chat.transcript import Called, Output, Result, Step, Words
from agentflow.models import Run


class _Request(Shape):
    id: str
    messages: list[Any] = Field(min_length=1)


class _Message(Shape):
    id: str = Field(min_length=1, max_length=200)
    role: Literal["user", "assistant"]
    parts: list[Any] = Field(max_length=10_000)


class _Text(Shape):
    text: str


class _Approval(Shape):
    id: str
    approved: bool
    reason: str | None = None


class Vercel(Protocol):
    def __init__(self) -> None:
        super().__init__()
        self.adapter = VercelAIEventStream(sdk_version=6)

    def read(self, body: Any) -> tuple[str, Said | list[Verdict]]:
        request = shaped(_Request, body, "The request")
        newest = shaped(_Message, request.messages[-1], "The last message")
        parts = [part if isinstance(part, dict) else {} for part in newest.parts]
        if newest.role == "user":
            if any(part.get("type") != "text" for part in parts):
                raise only_text()
            return request.id, Said(newest.id, "\n\n".join(shaped(_Text, part, "A text part").text for part in parts))
        answered = [part.get("approval") for part in parts if part.get("state") == "approval-responded"]
        if not answered:
            raise Refusal(400, "The last message must be the user's, or hold the answer to an approval.")
        approvals = [shaped(_Approval, approval, "An approval") for approval in answered]
        return request.id, [Verdict(Ticket.read(one.id), one.approved, one.reason or "") for one in approvals]

    def history(self, turns: list[Turn]) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        for turn in turns:
            reply = {"role": "assistant", "parts": _parts(turn), "metadata": turn.standing.shown()}
            messages.append({"id": str(turn.run.pk), "role": "user", "parts": [{"type": "text", "text": turn.prompt}]})
            messages.append({"id": _reply_id(turn.run), **reply})
        return messages

    def begin(self, chat_id: str, run: Run) -> Iterator[Any]:
        yield StartChunk(message_id=_reply_id(run))

    def status(self, standing: Standing) -> Any:
        return MessageMetadataChunk(message_metadata=standing.shown())

    def restart(self) -> Any:
        return DataChunk(type="data-restart", data={})

    def result(self, content: str) -> Any:
        return _structured(content)

    def output(self, value: Any) -> Iterator[Any]:
        yield DataChunk(type="data-answer", data=value)

    def pause(self, standing: Standing) -> Iterator[Any]:
        for question in standing.questions:
            yield ToolApprovalRequestChunk(approval_id=str(question.ticket), tool_call_id=question.call["id"])
        yield from at_once(self.adapter.after_stream())


def _structured(content: str) -> Any:
    """Front ends draw a result from its fields. A bare "7" may have been text, so only objects and lists are read."""
    if content.startswith(("{", "[")):
        with suppress(ValueError):
            return from_json(content, allow_inf_nan=False)
    return content


def _reply_id(run: Run) -> str:
    return f"{run.pk}-reply"


def _parts(turn: Turn) -> list[dict[str, Any]]:
    """What a client would have built from the stream."""
    parts: list[dict[str, Any]] = []
    calls: dict[str, dict[str, Any]] = {}
    for piece in turn.pieces:
        match piece:
            case Step():
                parts.append({"type": "step-start"})
            case Words(kind, text):
                parts.append({"type": kind, "text": text, "state": "done"})
            case Output(value):
                parts.append({"type": "data-answer", "data": value})
            case Called(call):
                asked = {"toolCallId": call["id"], "input": call_part(call).args_as_dict()}
                calls[call["id"]] = {"type": f"tool-{call['name']}", "state": "input-available", **asked}
                parts.append(calls[call["id"]])
            case Result(call, "ok", content):
                calls[call["id"]].update(state="output-available", output=_structured(content))
            case Result(call, "rejected"):
                calls[call["id"]].update(state="output-denied", approval={"id": call["id"], "approved": False})
            case Result(call, _, content):
                calls[call["id"]].update(state="output-error", errorText=content)
    for question in turn.standing.questions:
        calls[question.call["id"]].update(state="approval-requested", approval={"id": str(question.ticket)})
    if turn.standing.notice:
        parts.append({"type": "text", "text": turn.standing.notice, "state": "done"})
    return parts
