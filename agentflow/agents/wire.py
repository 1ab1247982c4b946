"""Translates between our stored messages and pydantic-ai's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

from pydantic import ValidationError
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_core import to_json

from agentflow.agents.messages import Call, Message, paired, storable
from agentflow.agents.window import Turn, Window

_REPLAYED = {"kind", "parts", "model_name", "provider_name", "provider_url", "canonical_system", "provider_response_id"}


def to_history(instructions: str, messages: Sequence[Message]) -> list[ModelMessage]:
    return Window().over(to_turns(instructions, messages))


def to_turns(instructions: str, messages: Sequence[Message]) -> list[Turn]:
    turns: list[Turn] = []
    for message in paired(messages):
        if message["role"] == "user" or not turns:
            turns.append([])
        if message["role"] == "assistant":
            turns[-1].append(_response(message))
        else:
            turns[-1].append(ModelRequest([_request_part(message)], instructions=instructions or None))
    return turns


def window_after(messages: Sequence[Message]) -> Window:
    """What the last request left out stays out, which saves a refusal on every call and keeps prompt caches warm."""
    prompts = 0
    for message in reversed(messages):
        if message["role"] == "assistant":
            last = message.get("window", {})
            turns = last.get("turns")
            return Window(turns + prompts if turns else None, None if prompts else last.get("characters"))
        prompts += message["role"] == "user"
    return Window()


def texts_to_send(messages: Sequence[Message]) -> Iterator[str]:
    """Newest first. It tells the next request's size for far less work than building it."""
    window, prompts = window_after(messages), 0
    for message in reversed(messages):
        is_cut = message["role"] == "tool" and not prompts
        yield message["content"][: window.characters if is_cut else None]
        yield from (call["arguments"] for call in message.get("tool_calls", ()))
        prompts += message["role"] == "user"
        if prompts == window.turns:
            return


def to_message(response: ModelResponse) -> Message:
    response = replace(response, parts=_with_distinct_ids(response.parts))
    counted = response.usage.has_values() and not response.usage.unmeasured_requests
    content, calls = _plain(response)
    message: Message = {
        "role": "assistant",
        "content": content,
        "tool_calls": calls,
        "model": storable(response.model_name or ""),
        "input_tokens": response.usage.input_tokens if counted else None,
        "output_tokens": response.usage.output_tokens if counted else None,
    }
    if response.finish_reason == "length":
        message["cut_off"] = True
    if any(
        not isinstance(part, TextPart | ToolCallPart) or part.id or part.provider_details for part in response.parts
    ):
        dumped = ModelMessagesTypeAdapter.dump_python([response], mode="json", exclude_none=True)[0]
        with suppress(ValueError):  # A lone surrogate cannot be stored, and the cleaned text will do.
            to_json(dumped)
            message["replay"] = {name: value for name, value in dumped.items() if name in _REPLAYED}
    return message


def _plain(response: ModelResponse) -> tuple[str, list[Call]]:
    text = "".join(part.content for part in response.parts if isinstance(part, TextPart))
    calls = [
        Call(id=storable(part.tool_call_id), name=storable(part.tool_name), arguments=_arguments(part.args))
        for part in response.parts
        if isinstance(part, ToolCallPart)
    ]
    return storable(text), calls


def _arguments(given: Any) -> str:
    return storable(given.strip() or "{}") if isinstance(given, str) else to_json(given or {}).decode()


def _with_distinct_ids(parts: Sequence[ModelResponsePart]) -> list[ModelResponsePart]:
    """Some servers give every call of a turn the same id, and results are matched to calls by id."""
    seen, distinct = {""}, []
    for part in parts:
        if isinstance(part, ToolCallPart):
            part = replace(part, tool_call_id=f"call_{uuid4().hex}") if part.tool_call_id in seen else part
            seen.add(part.tool_call_id)
        distinct.append(part)
    return distinct


def _response(message: Message) -> ModelResponse:
    calls = message.get("tool_calls", [])
    # What pydantic-ai no longer reads, or what an edit has overtaken, gives way to the plain message.
    if "replay" in message:
        with suppress(ValidationError):
            (replayed,) = ModelMessagesTypeAdapter.validate_json(to_json([message["replay"]]))
            if isinstance(replayed, ModelResponse) and _plain(replayed) == (message["content"], calls):
                return replayed
    parts: list[ModelResponsePart] = [TextPart(message["content"])] if message["content"] else []
    parts += (ToolCallPart(call["name"], call["arguments"], call["id"]) for call in calls)
    return ModelResponse(parts, model_name=message.get("model"))


def _request_part(message: Message) -> ModelRequestPart:
    if message["role"] == "tool":
        return ToolReturnPart(message.get("name", ""), message["content"], message["call_id"])
    return UserPromptPart(message["content"])
