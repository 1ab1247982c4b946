"""What both protocols share: pieces become pydantic-ai's events, which its adapter turns into the protocol's."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import groupby
from typing import Any

from pydantic_ai import messages as native
from pydantic_ai.ui import UIEventStream

from agentflow.agents.chat.asking import Said, Verdict
from agentflow.agents.chat.conversation import Conversation, Turn
from agentflow.agents.chat.standing import Standing
from agentflow.agents.chat.transcript import Called, Output, Piece, Restart, Result, Step, Words
from agentflow.agents.messages import Call
from agentflow.models import Run

_OUTCOMES: dict[str, Any] = {"ok": "success", "rejected": "denied"}


class Protocol(ABC):
    """Reads one request and writes its response. The methods that write give the adapter's own objects."""

    adapter: UIEventStream[Any, Any, Any, Any]
    replays_for_a_repeated_answer = False
    """Otherwise the response is the rest of the reply, as it was the first time."""

    def __init__(self) -> None:
        self._open: native.TextPart | native.ThinkingPart | None = None

    @abstractmethod
    def read(self, body: Any) -> tuple[str, Said | list[Verdict]]:
        """The chat's id, and what is asked of it."""

    @abstractmethod
    def history(self, turns: list[Turn]) -> list[dict[str, Any]]: ...

    @abstractmethod
    def begin(self, chat_id: str, run: Run) -> Iterator[Any]: ...

    @abstractmethod
    def status(self, standing: Standing) -> Any: ...

    @abstractmethod
    def restart(self) -> Any: ...

    @abstractmethod
    def output(self, value: Any) -> Iterable[Any]:
        """Hands over a typed answer."""

    @abstractmethod
    def pause(self, standing: Standing) -> Iterator[Any]:
        """Ends the response with questions for the user."""

    def result(self, content: str) -> Any:
        """What the client is given of a call's result, which is stored as text."""
        return content

    def replay(self, conversation: Conversation, run: Run, pieces: list[Piece]) -> Iterator[Any]:
        """A reply from its beginning, for a client that may have some of it."""
        return self.tell(pieces)

    def tell(self, pieces: Iterable[Piece]) -> Iterator[Any]:
        for piece in joined(pieces):
            if isinstance(piece, Words):
                yield from self._say(piece)
                continue
            yield from self.end_words()
            match piece:
                case Step():
                    yield from at_once(self.adapter.before_response())
                case Restart():
                    yield self.restart()
                case Output(value):
                    yield from self.output(value)
                case Called(call):
                    part = call_part(call)
                    yield from self._handle(native.PartStartEvent(index=0, part=part))
                    yield from self._handle(native.PartEndEvent(index=0, part=part))
                    yield from self._handle(native.FunctionToolCallEvent(part, args_valid=True))
                case Result(call, status, content):
                    outcome = _OUTCOMES.get(status, "failed")
                    shown = self.result(content) if status == "ok" else content
                    returned = native.ToolReturnPart(call["name"], shown, call["id"], outcome=outcome)
                    yield from self._handle(native.FunctionToolResultEvent(returned))

    def end_words(self) -> Iterator[Any]:
        part, self._open = self._open, None
        if part:
            yield from self._handle(native.PartEndEvent(index=0, part=part))

    def end(self, standing: Standing) -> Iterator[Any]:
        yield from self.end_words()
        yield self.status(standing)
        if standing.questions:
            yield from self.pause(standing)
            return
        if standing.state == "failed":
            yield from at_once(self.adapter.on_error(Exception(standing.notice)))
        yield from at_once(self.adapter.after_stream())

    def encode(self, events: Iterable[Any]) -> bytes:
        return "".join(map(self.adapter.encode_event, events)).encode(errors="replace")

    def _say(self, words: Words) -> Iterator[Any]:
        is_text = words.kind == "text"
        if self._open and isinstance(self._open, native.TextPart) == is_text:
            delta = native.TextPartDelta(words.text) if is_text else native.ThinkingPartDelta(content_delta=words.text)
            yield from self._handle(native.PartDeltaEvent(index=0, delta=delta))
        else:
            yield from self.end_words()
            self._open = native.TextPart(words.text) if is_text else native.ThinkingPart(words.text)
            yield from self._handle(native.PartStartEvent(index=0, part=self._open))

    def _handle(self, event: Any) -> Iterator[Any]:
        return at_once(self.adapter.handle_event(event))


def call_part(call: Call) -> native.ToolCallPart:
    return native.ToolCallPart(call["name"], call["arguments"], call["id"])


def joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """With each run of words as one piece."""
    for kind, group in groupby(pieces, lambda piece: piece.kind if isinstance(piece, Words) else None):
        if kind is None:
            yield from group
        else:
            yield Words(kind, "".join(words.text for words in group if isinstance(words, Words)))


def at_once(events: AsyncIterator[Any]) -> Iterator[Any]:
    """The adapter's hooks are async but only compute, so one thread can use them under WSGI and ASGI alike."""
    while True:
        try:
            next(events.__anext__().__await__())
        except StopIteration as stop:
            yield stop.value
        except StopAsyncIteration:
            return
        else:
            raise RuntimeError("pydantic-ai's UI adapter waited for something. This version of it is not supported.")
