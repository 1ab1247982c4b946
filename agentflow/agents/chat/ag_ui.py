"""The AG-UI protocol. Its clients only POST, so they resume by sending their last request again."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal
from uuid import uuid4

from ag_ui import core
from pydantic import Field
from pydantic_ai.ui.ag_ui import AGUIEventStream

from agentflow.agents.chat.asking import MOST_VERDICTS, Refusal, Said, Shape, Ticket, Verdict, only_text, shaped
from agentflow.agents.chat.conversation import Conversation, Turn
from agentflow.agents.chat.protocol import Protocol, at_once
from agentflow.agents.chat.standing import Question, Standing
from agentflow.agents.chat.transcript import Called, Piece, Result, Step, Words
from agentflow.models import Run

_ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class _Request(Shape):
    thread_id: str
    run_id: str = Field(max_length=200)
    messages: list[Any]
    resume: list[Any] | None = Field(default=None, max_length=MOST_VERDICTS)


class _Message(Shape):
    id: str = Field(min_length=1, max_length=200)
    content: Any


class _Text(Shape):
    text: str


class _Resume(Shape):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Answer(Shape):
    approved: bool
    reason: str | None = None
    edited_args: Any = None


class AgUi(Protocol):
    adapter: AGUIEventStream[Any, Any]
    replays_for_a_repeated_answer = True

    def __init__(self) -> None:
        super().__init__()
        self.adapter = AGUIEventStream(run_id=str(uuid4()))
        self._result: Any = None

    def read(self, body: Any) -> tuple[str, Said | list[Verdict]]:
        request = shaped(_Request, body, "The request")
        self.adapter.run_id = request.run_id
        if request.resume:
            return request.thread_id, [_verdict(shaped(_Resume, one, "A resume entry")) for one in request.resume]
        for message in reversed(request.messages):
            if isinstance(message, dict) and message.get("role") == "user":
                newest = shaped(_Message, message, "The newest user message")
                return request.thread_id, Said(newest.id, _text(newest.content))
        raise Refusal(400, "The request must hold a user message, or a resume entry.")

    def history(self, turns: list[Turn]) -> list[dict[str, Any]]:
        return [message for turn in turns for message in (_prompt(turn), *_reply(turn))]

    def begin(self, chat_id: str, run: Run) -> Iterator[Any]:
        self.adapter.thread_id = chat_id
        return at_once(self.adapter.before_stream())

    def replay(self, conversation: Conversation, run: Run, pieces: list[Piece]) -> Iterator[Any]:
        """A snapshot first takes away what the client has of this reply."""
        events = list(self.tell(pieces))
        turns = conversation.history(until=run)
        messages = [*self.history(turns[:-1]), *map(_prompt, turns[-1:])]
        # A client keeps its own reasoning messages unless the snapshot has one, so the first is begun here.
        if first := next((one for one in events if isinstance(one, core.ReasoningMessageStartEvent)), None):
            messages.append({"id": first.message_id, "role": "reasoning", "content": ""})
        yield core.MessagesSnapshotEvent.model_validate({"messages": messages})
        yield from events

    def status(self, standing: Standing) -> Any:
        return core.CustomEvent(name="status", value=standing.shown())

    def restart(self) -> Any:
        return core.CustomEvent(name="restart", value={})

    def output(self, value: Any) -> Iterable[Any]:
        self._result = value
        return ()

    def end(self, standing: Standing) -> Iterator[Any]:
        for event in super().end(standing):
            is_last = isinstance(event, core.RunFinishedEvent)
            yield event.model_copy(update={"result": self._result}) if is_last else event

    def pause(self, standing: Standing) -> Iterator[Any]:
        outcome = core.RunFinishedInterruptOutcome(interrupts=list(map(_interrupt, standing.questions)))
        yield core.RunFinishedEvent(thread_id=self.adapter.thread_id, run_id=self.adapter.run_id, outcome=outcome)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(one, dict) and one.get("type") == "text" for one in content):
        raise only_text()
    return "\n\n".join(shaped(_Text, part, "A text part").text for part in content)


def _verdict(entry: _Resume) -> Verdict:
    ticket = Ticket.read(entry.interrupt_id)
    if entry.status == "cancelled":
        return Verdict(ticket, False, "")
    answer = shaped(_Answer, entry.payload, "A resume entry's payload")
    if answer.edited_args is not None:
        raise Refusal(400, "A call's arguments cannot be changed in the chat. Approve it as it is, or reject it.")
    return Verdict(ticket, answer.approved, answer.reason or "")


def _interrupt(question: Question) -> core.Interrupt:
    return core.Interrupt(
        id=str(question.ticket),
        reason="tool_call",
        tool_call_id=question.call["id"],
        message=question.pending.title,
        response_schema=_ANSWER_SCHEMA,
    )


def _prompt(turn: Turn) -> dict[str, Any]:
    return {"id": str(turn.run.pk), "role": "user", "content": turn.prompt}


def _reply(turn: Turn) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for piece in turn.pieces:
        match piece:
            case Step():
                messages.append({"role": "assistant", "content": ""})
            case Words(_, text):
                messages[-1]["content"] += text
            case Called(call):
                function = {"name": call["name"], "arguments": call["arguments"]}
                made = messages[-1].setdefault("toolCalls", [])
                made.append({"id": call["id"], "type": "function", "function": function})
            case Result(call, _, content):
                messages.append({"role": "tool", "toolCallId": call["id"], "content": content})
    if turn.standing.notice:
        messages.append({"role": "assistant", "content": turn.standing.notice})
    return [{"id": f"{turn.run.pk}-{place}", **message} for place, message in enumerate(messages)]
