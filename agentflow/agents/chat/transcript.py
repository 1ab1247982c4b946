"""Reads a turn's log as the pieces of a reply. All that the user may see of a run passes through here."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from django.utils.translation import gettext as _
from pydantic_core import from_json, to_json

from agentflow.agents.messages import Call, Message
from agentflow.agents.recap import rounds_in
from agentflow.graph.codec import dumps
from agentflow.models import Run
from agentflow.models.event import Event

MODEL = "model"
"""The node of both kinds of agent whose events are the reply."""


@dataclass
class Step:
    """The model begins a response."""


@dataclass
class Words:
    kind: Literal["text", "reasoning"]
    text: str


@dataclass
class Restart:
    """The words of this step so far are void: the model is answering anew."""


@dataclass
class Called:
    call: Call


@dataclass
class Result:
    call: Call
    status: str
    content: str


@dataclass
class Output:
    """An answer that is not text, as JSON's values."""

    value: Any


Piece = Step | Words | Restart | Called | Result | Output


@dataclass
class _Draft:
    """What an attempt of the model has emitted, before its checkpoint."""

    attempt: int | None
    start: int
    """Where its pieces begin, among those not yet handed out."""
    text: list[str] = field(default_factory=list)
    was_sent: bool = False


class Transcript:
    def __init__(self) -> None:
        self.prompt: str | None = None
        self.open_calls: dict[str, Call] = {}
        self._draft: _Draft | None = None
        self._pieces: list[Piece] = []
        self._last_words: str | None = None
        """The text of the newest message, if that is a reply with no call."""

    def read(self, events: Iterable[Event]) -> list[Piece]:
        """The pieces that these events add. An attempt that fails within them leaves none."""
        for event in events:
            if "/" not in event.path:  # a tool's and a sub-agent's own doings are private
                self._read(event)
        pieces, self._pieces = self._pieces, []
        if self._draft:
            self._draft.start, self._draft.was_sent = 0, True
        return pieces

    def abandon_calls(self) -> list[Piece]:
        """For a turn that has stopped. Nobody here knows whether these acted."""
        calls, self.open_calls = self.open_calls, {}
        return [Result(call, "failed", _("This did not finish.")) for call in calls.values()]

    def _read(self, event: Event) -> None:
        data = event.data
        if event.kind in ("custom", "reasoning"):
            if event.path == MODEL and isinstance(data, str) and data:
                self._emitted(Words("text" if event.kind == "custom" else "reasoning", data), event.attempt)
        elif event.kind in ("retry", "resumed"):
            if self._draft:
                self._draft.attempt = None  # the next may have the same number
        elif event.kind == "started":
            self.prompt = self.prompt or data["update"].get("prompt")
        elif event.kind == "step" and "answer" in data["update"]:
            self._answered(data["update"], is_models=event.path == MODEL)
        elif isinstance(messages := data.get("update", {}).get("messages"), list):
            self._committed(messages, is_models=event.path == MODEL)

    def _emitted(self, words: Words, attempt: int) -> None:
        draft = self._drafting(attempt)
        if draft.attempt != attempt:
            draft = self._start_over(draft, attempt)
        if words.kind == "text":
            draft.text.append(words.text)
        self._pieces.append(words)

    def _drafting(self, attempt: int | None) -> _Draft:
        if self._draft is None:
            self._pieces.append(Step())
            self._draft = _Draft(attempt, len(self._pieces))
        return self._draft

    def _start_over(self, draft: _Draft, attempt: int | None) -> _Draft:
        self._pieces[draft.start :] = [Restart()] if draft.was_sent else []
        self._draft = _Draft(attempt, len(self._pieces))
        return self._draft

    def _committed(self, messages: list[Message], *, is_models: bool) -> None:
        # Ahead of its prompt, a turn may store what it remembers of unfinished ones.
        prompts = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if prompts and not is_models:
            self.prompt, messages = self.prompt or messages[prompts[-1]]["content"], messages[prompts[-1] :]
        for message in messages:
            is_plain = message["role"] == "assistant" and not message.get("tool_calls")
            self._last_words = message["content"] if is_plain else None
            if message["role"] == "assistant" and is_models:
                self._replied(message)
            elif message["role"] == "tool" and (call := self.open_calls.pop(message.get("call_id", ""), None)):
                self._pieces.append(_result(call, message))

    def _answered(self, update: dict[str, Any], *, is_models: bool) -> None:
        """The answer goes as text, which is all that a stock front end is sure to show, and a typed one as data too."""
        encoded, messages = to_json(update["answer"], inf_nan_mode="null"), update.get("messages", [])
        answer = from_json(encoded)  # without NaN, which a browser's parser refuses
        is_text = isinstance(answer, str)
        text = answer if is_text else encoded.decode()
        replies = [message for message in messages if message["role"] == "assistant"]
        if is_models and replies:  # Its calls ran no tool: they only carried the answer.
            words, has_calls = replies[-1]["content"], bool(replies[-1].get("tool_calls"))
            stands = bool(words.strip()) and (has_calls or not is_text)  # An output validator may have changed it.
            self._replied({"role": "assistant", "content": words if stands or answer is None else text})
            is_told = not (stands and has_calls)
        else:
            self._committed(messages, is_models=is_models)
            is_told = self._last_words is not None and (not is_text or _same_words(self._last_words, text))
        if answer is not None and not is_told:
            self._replied({"role": "assistant", "content": text})
        if answer is not None and not is_text:
            self._pieces.append(Output(answer))

    def _replied(self, message: Message) -> None:
        draft, content = self._drafting(None), message["content"]
        said = "".join(draft.text)
        if content.startswith(said):
            content = content[len(said) :]
        elif _same_words(content, said):
            content = ""
        else:  # another model took over within the attempt
            self._start_over(draft, None)
        if content:
            self._pieces.append(Words("text", content))
        for call in message.get("tool_calls", ()):
            self.open_calls[call["id"]] = call
            self._pieces.append(Called(call))
        self._draft = None


def _same_words(one: str, other: str) -> bool:
    """A reply's parts may have been joined with white space."""
    return "".join(one.split()) == "".join(other.split())


def inherited(run: Run) -> list[Event]:
    """What goes before a fork's log: the calls that were open where it began, whose questions and results follow."""
    first = None if run.fork_label == "a" else run.checkpoints.defer("snapshot").order_by("id").first()
    rounds = rounds_in(first._plain_state().get("messages", [])) if first else []
    if not rounds:
        return []
    reply, *results = rounds[-1]
    answered = {result.get("call_id") for result in results}
    calls = [call for call in reply["tool_calls"] if call["id"] not in answered]
    update = {"messages": [{"role": "assistant", "content": "", "tool_calls": calls}]}
    return [Event(seq=1, kind="step", path=MODEL, payload=dumps({"update": update}))] if calls else []


def _result(call: Call, message: Message) -> Result:
    """An error's text and a reviewer's comment are for the model alone."""
    status = message.get("status", "failed")
    if status == "ok":
        return Result(call, status, message["content"][: message.get("comment_at")])
    return Result(call, status, _("This was not approved.") if status == "rejected" else _("This did not work."))
