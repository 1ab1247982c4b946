"""A review's options, evaluated when it is asked and stored with the question."""

from dataclasses import dataclass, field
from typing import Any

from agentflow.graph.plain import dumps_exact, loads


@dataclass
class Terms:
    """A process of format 1 fails on a key that it does not know, so a new term is a column of the question."""

    role: str = ""
    """How it was asked: "node", "gate", "ask" or "budget". Empty for a pause."""
    labels: dict[str, str] = field(default_factory=dict)
    """Every decision, in order, with its button's text, or "" where the review gives none."""
    routes: dict[str, str] = field(default_factory=dict)
    edit: list[str] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)
    """The keys that the review showed or read."""
    into: str | None = None
    quorum: int = 1
    changes: dict[str, Any] = field(default_factory=dict)
    """Changes by an earlier approver, which reach the state only when the question is settled."""
    escalations: list[dict[str, Any]] = field(default_factory=list)
    """Those still to come, each {"users": [key], "groups": [name], "deadline": seconds or None}, and any "guests"."""
    on_deadline: str = "reject"
    """The decision when time is up and no escalation is left."""
    handed: str = ""
    """How it last changed hands: "escalated", "reassigned", or "" if it has not."""
    handed_by: str = ""
    handed_at: str = ""

    def dumps(self) -> str:
        return dumps_exact(vars(self))

    @classmethod
    def loads(cls, text: str) -> "Terms":
        return cls(**loads(text))
