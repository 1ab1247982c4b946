"""The stored form of a conversation: the items of an agent's `messages` key.

Messages are plain JSON, so history opens without pydantic-ai and outlives its changes. By `role`:

    {"role": "user", "content": "Refund order 7.",
     "attachments": [{"id": "...", "name": "coat.png", "size": 9, "content_type": "image/png"}]}    # only with files

    {"role": "assistant", "content": "Let me look.",     # "" when the model only called tools
     "tool_calls": [{"id": "c1", "name": "refund", "arguments": "{\\"order\\": 7}"}],
     "model": "...", "input_tokens": 412, "output_tokens": 18,    # None when the provider did not count
     "cost": "0.000695",                                 # a decimal as text; None when the price is unknown
     "cut_off": True,                                    # only when the reply hit the model's length limit
     "window": {"turns": 9, "characters": None},         # only when the request left something out: see window.py
     "replay": {...}}                                    # sometimes: reasoning and signatures, for the provider only

    {"role": "tool", "call_id": "c1", "name": "refund", "content": "Refunded.",
     "status": "ok",                                     # or "invalid", "rejected" or "failed"
     "comment_at": 9}                                    # only when an approver's comment follows the result

    {"role": "feedback", "content": "Your reply was empty."}    # our own correction, sent in the user's voice

`content` and `arguments` are always text. `arguments` is what the model wrote, so it may not be valid JSON.
Instructions are not stored. A sub-agent, skill or retriever keeps its own `messages`, in its child run.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Required

from django.db.models import QuerySet
from pydantic_core import to_json
from typing_extensions import TypedDict

MAX_ERROR_CHARACTERS = 2000

Status = Literal["ok", "invalid", "rejected", "failed"]


class Call(TypedDict):
    id: str
    name: str
    arguments: str


class Attachment(TypedDict):
    id: str
    name: str
    size: int
    content_type: str


class Message(TypedDict, total=False):
    role: Required[Literal["user", "assistant", "tool", "feedback"]]
    content: Required[str]
    attachments: list[Attachment]
    tool_calls: list[Call]
    model: str
    input_tokens: int | None
    output_tokens: int | None
    cost: str | None
    cut_off: bool
    window: dict[str, int | None]
    replay: dict[str, Any]
    call_id: str
    name: str
    status: Status
    comment_at: int


class Outcome(TypedDict):
    """How a tool call ended."""

    status: Status
    content: str


def storable(text: str) -> str:
    """Replaces lone surrogates, which state refuses."""
    return text.encode(errors="replace").decode()


def failed(error: BaseException, note: str = "") -> Outcome:
    return {"status": "failed", "content": storable(f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS]) + note}


def as_text(value: Any) -> str:
    """A tool's or a sub-agent's result, as the model reads it."""
    if isinstance(value, str):
        return storable(value)
    return to_json(value, fallback=lambda part: list(part) if isinstance(part, QuerySet) else str(part)).decode()


def feedback(content: str) -> Message:
    return {"role": "feedback", "content": content}


def result_of(call: Call, status: Status, content: str) -> Message:
    return {"role": "tool", "call_id": call["id"], "name": call["name"], "status": status, "content": storable(content)}


def rejection(username: str | None, comment: str) -> str:
    who = "A reviewer rejected this call" if username else "This call was not approved"
    return f"{who}, so it did not run. {remarks({}, comment)}".strip()


def remarks(changed: Mapping[str, Any], comment: str) -> str:
    """What a reviewer did to a call. The model must not go on to tell the user of the amount that it asked for."""
    changes = f"The call ran with these arguments changed: {as_text(changed)}." if changed else ""
    return f"{changes} The reviewer's comment: {comment}".strip() if comment else changes


def with_outcome(update: Mapping[str, Any]) -> dict[str, Any]:
    """The last update of an agent that serves as a tool."""
    return {**update, "_outcome": {"status": "ok", "content": as_text(update.get("answer"))}}


def turns_taken(messages: Sequence[Message]) -> int:
    """How many times the model has replied since the user last spoke."""
    turns = 0
    for message in reversed(messages):
        if message["role"] == "user":
            break
        turns += message["role"] == "assistant"
    return turns


def paired(messages: Sequence[Message]) -> list[Message]:
    """The history as providers demand it: each call followed by exactly one result, in the order of the calls.

    An edit, or a parent graph that shares `messages`, can leave a call with no result or a result with no call.
    """
    turns: list[tuple[Message, dict[str | None, Message]]] = []
    for message in messages:
        if message["role"] != "tool":
            turns.append((message, {}))
        elif turns:
            turns[-1][1][message.get("call_id")] = message
    history = []
    for message, results in turns:
        history.append(message)
        for call in message.get("tool_calls", ()):
            history.append(
                results.get(call["id"]) or result_of(call, "failed", "No result was recorded for this call.")
            )
    return history
