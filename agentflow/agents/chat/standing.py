"""Where a turn stands, in words for the user."""

from dataclasses import dataclass, field
from typing import Any, Literal

from django.utils.translation import gettext_lazy

from agentflow import access
from agentflow.agents.chat.asking import Ticket
from agentflow.agents.messages import Call
from agentflow.models import PendingResponse, Run, masking
from agentflow.models.run import MOVING

State = Literal["working", "asking", "waiting", "done", "failed"]

_FAILED = gettext_lazy("Something went wrong, and this reply could not be finished.")
_STOPPED = gettext_lazy("This reply was stopped before it was finished.")
_FOR_REVIEW = gettext_lazy("This is waiting for someone to review it. The answer will appear here.")
_FOR_NEWS = gettext_lazy("This is taking a while. The answer will appear here.")


@dataclass(frozen=True)
class Question:
    """A review of a call, put to the chatting user."""

    ticket: Ticket
    call: Call
    pending: PendingResponse
    values: dict[str, Any]

    def shown(self) -> dict[str, Any]:
        pending = self.pending
        asked = {"title": pending.title, "description": pending.description, "values": self.values}
        return {"id": str(self.ticket), "toolCallId": self.call["id"], **asked}


@dataclass(frozen=True)
class Standing:
    state: State
    notice: str = ""
    questions: list[Question] = field(default_factory=list)

    def shown(self) -> dict[str, Any]:
        return {"state": self.state, "questions": [question.shown() for question in self.questions]}


WORKING = Standing("working")


def standing_of(run: Run, user: Any, open_calls: dict[str, Call], position: int) -> Standing:
    """`run` is freshly read, and `open_calls` are as of `position` in its log."""
    if run.status in MOVING or run.seq > position:
        return WORKING
    if run.status == "completed":
        return Standing("done")
    if run.status not in ("waiting", "blocked"):
        return Standing("failed", str(_FAILED if run.error else _STOPPED))
    questions: dict[str, Question] = {}
    for pending in access.waiting(user).filter(root=run.pk, kind="review"):
        if call := _call_behind(pending.run, open_calls):  # a call shows one question at a time
            values = masking.opened(pending._plain_values())
            questions.setdefault(call["id"], Question(Ticket(pending.pk, position), call, pending, values))
    if questions:
        return Standing("asking", questions=list(questions.values()))
    return Standing("waiting", str(_FOR_REVIEW if run.pending.exclude(kind="interrupt").exists() else _FOR_NEWS))


def _call_behind(asker: Run, open_calls: dict[str, Call]) -> Call | None:
    """The agent's own call that led to a question, which a sub-agent's tool may have asked."""
    if asker.parent_id is None:  # An agent made by `from_pydantic` runs its tools in its own run.
        place, calls = _state(asker).get("_next", {}), list(open_calls.values())
        # After its reviews, `_next` names the last call that was reviewed, and the first is the one that runs.
        key = "" if "call" in place else place.get("key", "")
        return next((call for call in calls if key.endswith(f"({call['id']})")), calls[0] if calls else None)
    run, outermost = asker, None  # A sub-agent's calls may have the same ids as the agent's.
    while run.parent:
        run, outermost = run.parent, _state(run).get("_call") or outermost
    return open_calls.get(outermost["id"]) if outermost else None


def _state(run: Run) -> dict[str, Any]:
    return run.head._plain_state() if run.head else {}
