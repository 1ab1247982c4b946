"""Questions for people, and their answers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Any

from agentflow.errors import InvalidGraph
from agentflow.graph.functions import Function, parameters, placeholders
from agentflow.graph.nodes import Target
from agentflow.graph.policies import Duration, count, seconds

APPROVE, REJECT = "approve", "reject"
_MOST_REMINDERS = 100


@dataclass(frozen=True)
class Answer:
    """How a review was settled. `changes` is plain JSON, so that an answer can be kept in state."""

    decision: str
    comment: str
    changes: dict[str, Any]
    username: str | None
    at: datetime


@dataclass(frozen=True)
class Escalate:
    """At a deadline, hands the question to others, with a new deadline and what happens `then`."""

    to: Any
    deadline: Duration | None = None
    then: "str | Escalate" = REJECT

    def __post_init__(self) -> None:
        if self.deadline is not None:
            seconds(self.deadline, "Escalate's deadline")


@dataclass(frozen=True)
class Review:
    """A question for a person: a node, a step's `approval`, or the argument of `ctx.ask`."""

    title: Any
    _: KW_ONLY
    description: Any = ""
    show: Sequence[str] = ()
    edit: Sequence[str] = ()
    form: Any = None
    routes: Mapping[str, Target] | None = None
    labels: Mapping[str, Any] | Function | None = None
    into: str | None = None
    when: Function | None = None
    assign: Any = None
    quorum: int | Function = 1
    allow_starter: bool = True
    check: Function | None = None
    deadline: Duration | None = None
    on_deadline: str | Escalate = REJECT
    remind: Sequence[Duration] = ()
    delegate: bool = False
    bulk: bool = False

    def __post_init__(self) -> None:
        for option in ("show", "edit"):
            if isinstance(getattr(self, option), str):
                raise InvalidGraph(f"Review's {option} takes a list of keys: write [{getattr(self, option)!r}].")
        if not callable(self.quorum):
            count(self.quorum, "Review's quorum")
        if self.deadline is not None:
            seconds(self.deadline, "Review's deadline")
        if not isinstance(self.remind, list | tuple) or len(self.remind) > _MOST_REMINDERS:
            raise InvalidGraph(
                f"Review's remind takes a list of up to {_MOST_REMINDERS} durations, such as [timedelta(days=1)]."
            )
        for after in self.remind:
            if not seconds(after, "Each of Review's remind"):
                raise InvalidGraph("A reminder comes after the asking, so each of Review's remind must be above 0.")
        for option in ("delegate", "bulk"):
            if not isinstance(getattr(self, option), bool):
                raise InvalidGraph(f"Review's {option} is True or False: got {getattr(self, option)!r:.100}.")


def decisions(review: Review) -> list[str]:
    return [APPROVE, *(decision for decision in review.routes or () if decision not in (APPROVE, REJECT)), REJECT]


def escalations(review: Review) -> Iterator[Escalate]:
    step = review.on_deadline
    while isinstance(step, Escalate):
        yield step
        step = step.then


def texts(review: Review) -> list[Any]:
    labels = review.labels or {}
    return [review.title, review.description, *([labels] if callable(labels) else labels.values())]


def functions(review: Review) -> list[Function]:
    audiences = [review.assign, *(step.to for step in escalations(review))]
    return [
        option for option in (*texts(review), *audiences, review.when, review.quorum, review.check) if callable(option)
    ]


def keys_read(review: Review) -> set[str]:
    """Every name that the review shows or reads. It includes "state" if a function takes all of it."""
    named = {name for text in texts(review) if not callable(text) for name in placeholders(text)}
    return {*review.show, *review.edit, *named, *(name for option in functions(review) for name in parameters(option))}
