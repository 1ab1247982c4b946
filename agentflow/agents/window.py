"""Which part of a conversation a request holds. The stored history is never changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_core import to_json

Turn = list[ModelMessage]
"""A prompt, and all that follows it up to the next."""

BYTES_A_TOKEN = 4
TOKENS_A_PAGE, BYTES_A_PAGE = 1600, 100_000
"""Providers count an image, or a document's page, by what it shows, and not by its bytes."""
SHARE_KEPT = 0.75
SHORTEST_RESULT = 200
NO_TEXT = "(no text)"
_SHORTENED = "\n\n[The rest of this result is left out, since the conversation is too long.]"


@dataclass(frozen=True)
class Window:
    """The newest `turns` of a conversation, with the last one's tool results cut to `characters`. None is no limit."""

    turns: int | None = None
    characters: int | None = None

    def over(self, turns: Sequence[Turn]) -> list[ModelMessage]:
        """The history to send."""
        kept = self._kept(turns)
        dropped = (message for turn in turns[: len(turns) - len(kept)] for message in turn)
        system = [part for message in dropped for part in message.parts if isinstance(part, SystemPromptPart)]
        return sendable([ModelRequest(system), *(message for turn in kept for message in turn)])

    def narrower(self, turns: Sequence[Turn]) -> Self | None:
        """What to try after an overflow. None if nothing more can go.

        The last turn keeps every call, since a model that forgot one would make it again.
        """
        kept = self._kept(turns)
        sizes = [tokens_in(turn) for turn in kept]
        longest = max((len(part.model_response_str()) for part in _results(turns[-1] if turns else [])), default=0)
        longest = min(longest, self.characters or longest)
        if longest >= 2 * SHORTEST_RESULT and (len(kept) == 1 or longest / BYTES_A_TOKEN > sum(sizes) / 2):
            return replace(self, characters=longest // 2)
        size, goal, count = sum(sizes), sum(sizes) * SHARE_KEPT, len(kept)
        while count > 1 and size > goal:
            size, count = size - sizes[-count], count - 1
        return replace(self, turns=count) if count < len(kept) else None

    def _kept(self, turns: Sequence[Turn]) -> list[Turn]:
        kept = list(turns[-self.turns :] if self.turns else turns)
        if self.characters and kept:
            kept[-1] = [_with_parts(one, [self._shortened(part) for part in one.parts]) for one in kept[-1]]
        return kept

    def _shortened(self, part: Any) -> Any:
        if isinstance(part, ToolReturnPart) and (text := part.model_response_str())[self.characters :]:
            return replace(part, content=text[: self.characters] + _SHORTENED)
        return part


def turns_of(history: Sequence[ModelMessage]) -> list[Turn]:
    """A prompt begins a turn, unless it comes with tool results, which cannot be parted from their calls."""
    turns: list[Turn] = []
    for message in history:
        is_prompt = any(isinstance(part, UserPromptPart) for part in message.parts)
        if not turns or (is_prompt and not any(getattr(part, "tool_name", None) for part in message.parts)):
            turns.append([])
        turns[-1].append(message)
    return turns


def sendable(history: Sequence[ModelMessage]) -> list[ModelMessage]:
    """Without blank text or empty messages. Anthropic refuses those, on every later turn too."""
    sent: list[ModelMessage] = []
    for message in history:
        if isinstance(message, ModelResponse):
            said = [part for part in message.parts if not (isinstance(part, TextPart) and _is_blank(part))]
            if message.state == "suspended" and said and isinstance(said[-1], TextPart):
                said[-1] = replace(said[-1], content=said[-1].content.rstrip())
            if message.state == "suspended" or not all(isinstance(part, ThinkingPart) for part in said):
                sent.append(_with_parts(message, said))
            continue
        parts = [_filled(part) for part in message.parts]
        if sent and isinstance(sent[-1], ModelRequest):
            parts = [*sent.pop().parts, *parts]
        if parts:
            sent.append(_with_parts(message, parts))
    return sent


def tokens_in(history: Sequence[ModelMessage], *more: Any) -> int:
    """A guess at the size of messages, and of `more`, such as instructions and tools."""
    parts = (part for message in history for part in message.parts)
    contents = [*(getattr(part, "content", None) or getattr(part, "args", None) for part in parts), *more]
    return sum(map(_bytes, contents)) // BYTES_A_TOKEN + 1


def _bytes(content: Any) -> int:
    if isinstance(content, str):
        return len(content.encode(errors="replace"))
    if isinstance(content, BinaryContent):
        pages = 1 if content.is_image else len(content.data) // BYTES_A_PAGE + 1
        return len(content.data) if content.media_type.startswith("text/") else pages * TOKENS_A_PAGE * BYTES_A_TOKEN
    if isinstance(content, list) and any(isinstance(one, BinaryContent) for one in content):
        return sum(map(_bytes, content))
    return len(to_json(content, fallback=str, bytes_mode="base64")) if content else 0


def _results(turn: Turn) -> Iterator[ToolReturnPart]:
    return (part for message in turn for part in message.parts if isinstance(part, ToolReturnPart))


def _is_blank(part: Any) -> bool:
    return isinstance(part.content, str) and not part.content.strip()


def _filled(part: Any) -> Any:
    is_blank = isinstance(part, UserPromptPart | ToolReturnPart) and _is_blank(part)
    return replace(part, content=NO_TEXT) if is_blank else part


def _with_parts(message: Any, parts: list[Any]) -> Any:
    return message if parts == message.parts else replace(message, parts=parts)
